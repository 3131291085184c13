"""What the day-to-day commands need of a host, whether SSH or the ingress leads to it."""

import re
from collections.abc import Iterator, Mapping
from email.message import Message
from typing import Protocol, Self

from fleetspec.contract import control
from fleetspec.errors import UsageError

_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Named(Protocol):
    @property
    def name(self) -> str: ...


class AgentReply(Protocol):
    status: int

    @property
    def headers(self) -> Message: ...

    def chunks(self) -> Iterator[bytes]: ...


class Pipe(Protocol):
    def to_workspace(
        self, instance: str, frames: bytes | Iterator[bytes], *, passive: bool
    ) -> AgentReply: ...

    def channel(self) -> "Pipe":
        """Return one for another thread."""


class Scheduler(Pipe, Protocol):
    @property
    def host(self) -> Named: ...

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    def call(
        self,
        call: control.Call[control.Request, control.Reply],
        request: control.Request | None = None,
        *,
        timeout: float = 120,
    ) -> control.Reply: ...

    def request(
        self,
        instance: str,
        method: str,
        target: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        *,
        timeout: float = 300,
    ) -> AgentReply: ...


def checked_headers(method: str, headers: Mapping[str, str]) -> dict[str, str]:
    """Return a request's headers as http.client takes them, or raise if it cannot be sent."""
    if not _TOKEN.fullmatch(method):
        raise UsageError(f"{method!r} is no HTTP method; use one such as GET or POST")
    for name, value in headers.items():
        if not _TOKEN.fullmatch(name) or re.search(r"[\r\n\0]", value):
            raise UsageError(f"the header {name!r} cannot be sent; write `Name: one line`")
    return {
        n: value.encode(errors="surrogateescape").decode("latin-1") for n, value in headers.items()
    }
