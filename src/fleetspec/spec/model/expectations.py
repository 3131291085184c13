"""What a fleet's `tests` expect of its policies."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import PlainValidator, WithJsonSchema, model_validator

from fleetspec.contract.risk import TierName
from fleetspec.spec.model.base import REQUIRED, Section, Table, scalar, setting
from fleetspec.spec.model.quantities import Flag
from fleetspec.spec.model.words import Header, Name, Text, matching, parse_destination

_LITERAL = re.compile(r"true|false|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?")

AgentId = Annotated[str, matching(r"[a-z0-9_-]+/[a-z0-9_-]+", "agent", "write TENANT/AGENT")]


def _json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {_json(v)}" for key, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_json, value))}]"
    return value if value and _LITERAL.fullmatch(value) else json.dumps(value)


Body = Annotated[
    str,
    PlainValidator(lambda value: value if isinstance(value, str) else _json(value)),
    WithJsonSchema({"title": "text or JSON", "type": ["string", "object", "array"]}),
]


class Call(Section):
    """A call to a service or to a tool that the agent runs itself, or a step in its workspace."""

    command: Text | None = setting(None, "A shell's command line in its workspace, alone.")
    writes: Text | None = setting(None, "An absolute path that its workspace writes, alone.")
    service: Name | None = setting(None, "The service. Leave it out for the agent's own tool.")
    method: Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"] | None = setting(
        None, "By default POST with a body or a tool, and otherwise GET."
    )
    path: Text = setting("", "The path below the service's `url`, with any query.")
    tool: Text | None = setting(None, "The tool of an MCP service, or of the agent.")
    body: Body | None = setting(
        None,
        "The body, or the tool's arguments. Text is sent as it is. A mapping becomes JSON, in "
        "which whatever looks like a number or a boolean is one.",
    )
    headers: Table[Header, Text] = setting(
        {}, "By default, the `Content-Type` is JSON if the body starts like it, or else a form."
    )

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if (self.command or self.writes) and sum(bool(value) for _, value in self) > 1:
            raise ValueError("has other keys beside `command` or `writes`; remove them")
        if not (self.service or self.tool or self.command or self.writes):
            raise ValueError("names nothing to call; give `service`, `tool`, `command` or `writes`")
        if not self.service and (self.method or self.path or self.headers):
            raise ValueError("has a `method`, `path` or `headers` but no `service`; add that")
        return self


class Test(Section):
    """An expectation that `validate`, `plan` and `apply` check offline, as `explain` would."""

    agent: AgentId = setting(REQUIRED, "The agent that calls or connects, as TENANT/AGENT.")
    call: Call | None = setting(None, "A call. It needs `tier`.")
    tier: TierName | None = setting(None, "The tier that the rules must give it.")
    egress: Annotated[str, scalar(parse_destination, "host:port")] | None = setting(
        None, "A destination. It needs `allowed`."
    )
    allowed: Flag | None = setting(None, "Whether the agent may connect to it.")

    @model_validator(mode="after")
    def _has_one_expectation(self) -> Self:
        given = {key for key, value in self if value is not None} - {"agent"}
        if given not in ({"call", "tier"}, {"egress", "allowed"}):
            raise ValueError("is no test; give `call` and `tier`, or `egress` and `allowed`")
        return self
