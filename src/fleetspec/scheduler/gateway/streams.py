"""The event stream that answers an MCP request, which may take several connections."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass

import aiohttp

from fleetspec.scheduler.actions.errand import Denied, Interrupted
from fleetspec.scheduler.gateway import mcp

CONTENT_TYPE = "text/event-stream"

_MOST_FAILURES = 3
_BLANK_LINE = re.compile(rb"(?>\r\n|\n|\r){2}")
_BROKEN = (aiohttp.ClientError, OSError, Denied)

_Resume = Callable[[str], mcp.Exchange]


@dataclass(frozen=True)
class Event:
    lines: list[bytes]

    def values(self, field: bytes) -> list[bytes]:
        parts = (line.partition(b":") for line in self.lines)
        return [value.removeprefix(b" ") for name, _, value in parts if name == field]

    @property
    def message(self) -> bytes:
        """It is empty for a keep-alive, and for an event that only gives an id."""
        is_message = self.values(b"event")[-1:] in ([], [b""], [b"message"])
        return b"\n".join(self.values(b"data")).strip() if is_message else b""

    @property
    def is_result(self) -> bool:
        return bool(self.message) and not mcp.has_method(self.message)

    def encoded(self, *, with_id: bool) -> bytes:
        kept = (line for line in self.lines if with_id or not line.startswith(b"id:"))
        return b"".join(line + b"\n" for line in kept) + b"\n"


async def until_result(
    first: aiohttp.ClientResponse, resume: _Resume, most_bytes: int, silent_seconds: float
) -> AsyncGenerator[Event]:
    """A server may close the stream at any event, and go on when it is given that event's id."""
    exchange: mcp.Exchange = contextlib.nullcontext(first)
    last_id, pause, failures, heard = b"", 1.0, 0, time.monotonic()
    while True:
        try:
            async with exchange as response:
                failures += not (response.ok and response.content_type == CONTENT_TYPE)
                async for event in _events(response, most_bytes):
                    yield event
                    if event.is_result:
                        return
                    if event.message or response is first:
                        heard = time.monotonic()
                    failures, last_id = 0, [last_id, *event.values(b"id")][-1]
                    for milliseconds in filter(bytes.isdigit, event.values(b"retry")):
                        pause = min(max(float(milliseconds) / 1000, 0.1), 60)
        except _BROKEN:
            failures += 1
        if not last_id or failures >= _MOST_FAILURES or time.monotonic() - heard > silent_seconds:
            raise Interrupted("the server's stream ended before its result, and did not resume")
        await asyncio.sleep(pause)
        exchange = resume(last_id.decode(errors="replace"))


async def _events(response: aiohttp.ClientResponse, most_bytes: int) -> AsyncIterator[Event]:
    if not response.ok or response.content_type != CONTENT_TYPE:
        return
    held = bytearray()
    async for piece in response.content.iter_any():
        start = max(0, len(held) - 3)  # a blank line may span two pieces
        held += piece
        while end := _BLANK_LINE.search(held, start):
            content, start = bytes(held[: end.start()]), 0
            del held[: end.end()]
            yield Event(content.removeprefix(b"\xef\xbb\xbf").lstrip(b"\n").splitlines())
        if len(held) > most_bytes:
            raise ValueError(f"its reply is over {most_bytes >> 20} MiB")
