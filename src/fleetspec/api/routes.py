"""The API's routes. The server and the OpenAPI document both read this table."""

import functools
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from fleetspec.api import instances, owners
from fleetspec.contract import api, workspace
from fleetspec.contract.api import Answer, Operation

OPENAPI_PATH = "/v1/openapi.json"
# These serve the command line, the console and other hosts, and change with fleetspec's version.
HOSTS_PATH = "/v1/hosts"
CONTROL_PATH = "/v1/hosts/{host}/control/{call}"
ORDER_PATH = "/v1/hosts/orders"

PORT_PATH = re.compile(
    r"/v1/tenants/([\w.-]+)/instances/(\w+)/ports/([0-9]{1,5})(?=[/?]|\Z)/?", re.ASCII
)

_TENANT = "/v1/tenants/{tenant}"
_INSTANCES = f"{_TENANT}/instances"
_INSTANCE = f"{_INSTANCES}/{{id}}"
_PROCESS, _WATCH = f"{_INSTANCE}/processes/{{session}}", f"{_INSTANCE}/watches/{{session}}"

ERASE = Operation("erase", "erase", api.Input, api.Instance)
MINT = Operation("mint_token", "mint", api.NewToken, api.Token)
EVENTS = Operation("stream_events", "read", api.Input, api.Event)


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    operation: Operation[Any, Any]
    summary: str
    statuses: tuple[int, ...] = (200,)  # 202 answers `Prefer: respond-async`
    handler: Callable[[owners.Session, Any], Awaitable[Answer]] | None = None  # or else the owner
    content: Literal["bytes in", "bytes out", "events"] | None = None  # what is not JSON

    @functools.cached_property
    def pattern(self) -> re.Pattern[str]:
        return pattern_of(self.path)

    @property
    def takes_body(self) -> bool:
        """Otherwise its input comes from the path and the query."""
        return self.method in ("POST", "PATCH") and self.content != "bytes in"

    @property
    def is_in_workspace(self) -> bool:
        return self.operation.permission == "workspace"

    @property
    def takes_receipt(self) -> bool:
        if self.is_in_workspace:
            return self.operation in (workspace.START, workspace.WATCH)
        return self.method != "GET"


def pattern_of(path: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[\\w.-]{1,253})", path), re.ASCII)


ROUTES = (
    Route(
        *("GET", _INSTANCES, api.LIST),
        "List the instances on all hosts, by agent and key",
        handler=instances.list_instances,
    ),
    Route(
        *("POST", _INSTANCES, api.CREATE),
        "Create and start an instance. One that exists with the same settings is woken, with 200",
        (200, 201, 202),
        instances.create,
    ),
    Route("GET", _INSTANCE, api.READ, "Read an instance, without waking it"),
    Route("PATCH", _INSTANCE, api.UPDATE, "Change an instance's labels or lifetime"),
    Route(
        *("DELETE", _INSTANCE, ERASE),
        "Erase an instance for good, with its checkpoints, forks, stores and backup",
        (204,),
        instances.erase,
    ),
    Route("POST", f"{_INSTANCE}/sleep", api.SLEEP, "Put an instance to sleep", (200, 202)),
    Route("POST", f"{_INSTANCE}/wake", api.WAKE, "Wake an instance", (200, 202)),
    Route("POST", f"{_INSTANCE}/fork", api.FORK, "Copy an instance, with its memory", (201, 202)),
    Route("GET", f"{_INSTANCE}/checkpoints", api.CHECKPOINTS, "List an instance's checkpoints"),
    Route("POST", f"{_INSTANCE}/checkpoints", api.CHECKPOINT, "Take a checkpoint", (201, 202)),
    Route(
        *("DELETE", f"{_INSTANCE}/checkpoints/{{checkpoint}}", api.DELETE_CHECKPOINT),
        "Delete a checkpoint that a caller or the agent asked for",
    ),
    Route("POST", f"{_INSTANCE}/restore", api.RESTORE, "Go back to a checkpoint", (200, 202)),
    Route("GET", f"{_INSTANCE}/logs", api.LOGS, "Read the agent's output, without waking it"),
    Route("GET", f"{_INSTANCE}/usage", api.USAGE, "Read what an instance has used"),
    Route("GET", f"{_INSTANCE}/actions", api.ACTIONS, "List an instance's risky actions"),
    Route(
        *("POST", f"{_INSTANCE}/tokens", MINT),
        "Mint a short-lived token with which a browser calls this instance alone",
        (201,),
        instances.mint,
    ),
    Route(
        *("GET", f"{_TENANT}/usage", api.TENANT_USAGE),
        "Read the tenant's usage",
        handler=instances.tenant_usage,
    ),
    Route(
        *("GET", f"{_TENANT}/events", EVENTS),
        "Stream events. `Last-Event-ID` resumes, and the event `host` says if a host is missing",
        content="events",
    ),
    Route("POST", f"{_INSTANCE}/processes", workspace.START, "Start a command", (201,)),
    Route("GET", f"{_INSTANCE}/processes", workspace.PROCESSES, "List the commands started here"),
    Route("GET", _PROCESS, workspace.PROCESS, "Read a process"),
    Route(
        *("GET", f"{_PROCESS}/output", workspace.OUTPUT),
        "Stream the output that is kept, and all that follows. `Last-Event-ID` resumes",
        content="events",
    ),
    Route(
        *("POST", f"{_PROCESS}/input", workspace.INPUT),
        *("Write to its input or its terminal", (204,)),
        content="bytes in",
    ),
    Route(
        *("POST", f"{_PROCESS}/signal", workspace.SIGNAL),
        *("Send a signal. This withdraws a process that still waits for approval", (204,)),
    ),
    Route("POST", f"{_PROCESS}/resize", workspace.RESIZE, "Resize its terminal", (204,)),
    Route("GET", f"{_INSTANCE}/files", workspace.DOWNLOAD, "Read a file", content="bytes out"),
    Route(
        *("PUT", f"{_INSTANCE}/files", workspace.UPLOAD),
        "Write a file. It gets its name only once all of it is on the disk",
        content="bytes in",
    ),
    Route("DELETE", f"{_INSTANCE}/files", workspace.REMOVE, "Remove a file or a tree", (204,)),
    Route("GET", f"{_INSTANCE}/files/entry", workspace.STAT, "Describe a file"),
    Route("GET", f"{_INSTANCE}/files/entries", workspace.LIST, "List a directory"),
    Route(
        *("POST", f"{_INSTANCE}/files/directories", workspace.MAKE_DIRECTORY),
        *("Make a directory", (201,)),
    ),
    Route("POST", f"{_INSTANCE}/files/moves", workspace.MOVE, "Move a file or a directory"),
    Route("POST", f"{_INSTANCE}/watches", workspace.WATCH, "Begin to watch a directory", (201,)),
    Route(
        *("GET", f"{_WATCH}/changes", workspace.CHANGES),
        "Stream its changes. `Last-Event-ID` resumes",
        content="events",
    ),
    Route("DELETE", _WATCH, workspace.UNWATCH, "End a watch", (204,)),
)
