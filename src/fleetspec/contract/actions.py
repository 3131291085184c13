"""What an agent asks to do, and what became of it."""

from typing import Literal

from fleetspec.contract.record import Record


class Intent(Record, frozen=True, kw_only=True, omit_defaults=True):
    """Exactly what a service will receive, less its credentials; or a tool inside the guest."""

    service: str | None = None  # None: a tool that the guest declares, and runs itself
    method: str | None = None
    path: str | None = None  # below the service's URL, in its one spelling
    query: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes = b""  # for a tool in the guest, its arguments as JSON
    tool: str | None = None  # of the guest, or of an MCP `tools/call`
    kind: Literal["http", "model", "mcp", "guest"] = "http"
    unreadable: str | None = None  # why no rule can be applied to it
