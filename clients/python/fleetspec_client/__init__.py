"""Clients for fleetspec's API, and for the agents behind it.

    with Client("https://host-1:8443", "shop", token) as fleet:
        ann = fleet.create("assistant", "ann")
        fleet.call(ann, "/chat", json={"text": "Hello"})

Each change carries an idempotency key, so it is repeated safely after a failure. A request for an
agent is repeated only if the agent surely did not get it.
"""

from fleetspec_client.async_workspace import AsyncWorkspace
from fleetspec_client.asynchronous import AsyncClient
from fleetspec_client.errors import ApiError, MissingHostsError
from fleetspec_client.records import (
    Action,
    Checkpoint,
    Event,
    Instance,
    InstanceUsage,
    Log,
    MissingHost,
    Restored,
    TenantUsage,
    Token,
)
from fleetspec_client.synchronous import Client
from fleetspec_client.workspace import Workspace
from fleetspec_client.workspace_records import (
    Change,
    Changes,
    Chunk,
    Entry,
    Exit,
    Link,
    Output,
    Process,
    Result,
)

__all__ = [
    "Action",
    "ApiError",
    "AsyncClient",
    "AsyncWorkspace",
    "Change",
    "Changes",
    "Checkpoint",
    "Chunk",
    "Client",
    "Entry",
    "Event",
    "Exit",
    "Instance",
    "InstanceUsage",
    "Link",
    "Log",
    "MissingHost",
    "MissingHostsError",
    "Output",
    "Process",
    "Restored",
    "Result",
    "TenantUsage",
    "Token",
    "Workspace",
]
