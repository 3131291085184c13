"""The Connect protocol with its JSON codec, as far as E2B's SDKs use it."""

import asyncio
import contextlib
import struct
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TypeVar

import msgspec
from aiohttp import web

from fleetspec.api import inputs
from fleetspec.api.workspace import streams
from fleetspec.e2b import bodies, errors
from fleetspec.relay.forwarding import Exchange
from fleetspec.relay.rejections import Rejection

MAX_MESSAGE_BYTES = 2**22

_STREAM_TYPE = "application/connect+json"
_ENVELOPE = struct.Struct(">BI")
_END = 2
_KEEP_ALIVE_SECONDS = 50

_Message = TypeVar("_Message")
Events = AsyncGenerator[object, None]


class Rpc:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self._request = exchange, exchange.request
        if self._request.content_type not in ("application/json", _STREAM_TYPE):
            raise errors.unsupported("that codec", "use JSON")

    @property
    def timeout(self) -> float | None:
        return self._number("Connect-Timeout-Ms") / 1000 or None

    async def message(self, kind: type[_Message]) -> _Message:
        if self._request.content_type != _STREAM_TYPE:
            content = await inputs.read_body(self._request, MAX_MESSAGE_BYTES)
            return bodies.decode(content or b"{}", kind)
        found = [each async for each in self.messages(kind, most=1)]
        if len(found) != 1:
            raise Rejection("invalid", "this call takes one message")
        return found[0]

    async def messages(self, kind: type[_Message], most: int = -1) -> AsyncIterator[_Message]:
        content = self._request.content
        try:
            with streams.reading():
                while first := await content.read(1):
                    flags, size = _ENVELOPE.unpack(first + await content.readexactly(4))
                    if flags or size > MAX_MESSAGE_BYTES or (most := most - 1) == -1:
                        message = "a message is compressed, over 4 MiB, or one too many"
                        raise Rejection("invalid", message)
                    yield bodies.decode(await content.readexactly(size), kind)
        except asyncio.IncompleteReadError:
            raise Rejection("invalid", "the request's body broke off") from None

    def reply(self, message: object) -> web.Response:
        response = web.Response(body=msgspec.json.encode(message), content_type="application/json")
        self.exchange.answering(response)
        return response

    async def stream(self, events: Events, keep_alive: object = None) -> web.StreamResponse:
        """Send the events. A sandbox that is gone breaks the stream, as the SDKs expect."""
        pause = min(self._number("Keepalive-Ping-Interval") or _KEEP_ALIVE_SECONDS, 600)
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(contextlib.aclosing(events))

            async def begin() -> web.StreamResponse:
                return await stack.enter_async_context(
                    streams.replying(self.exchange, _STREAM_TYPE)
                )

            response, ending = None, {}
            try:
                async with asyncio.timeout(self.timeout):
                    first = await anext(events)
                    await (response := await begin()).write(_frame(0, first))
                    with streams.keeping_alive(response, _frame(0, keep_alive), pause):
                        async for event in events:
                            await response.write(_frame(0, event))
            except TimeoutError:
                ending = {"error": {"code": "deadline_exceeded", "message": "the timeout passed"}}
            except Rejection as error:
                if error.error == "unknown":
                    raise
                ending = {"error": errors.as_rpc(error)}
            await (response := await begin() if response is None else response).write(
                _frame(_END, ending)
            )
        assert self.exchange.response is not None
        return self.exchange.response

    def _number(self, header: str) -> int:
        text = self._request.headers.get(header, "0")
        if not (text.isascii() and text.isdecimal() and len(text) <= 10):
            raise Rejection("invalid", f"{header} is not a number")
        return int(text)


def _frame(flags: int, message: object) -> bytes:
    content = msgspec.json.encode(message)
    return _ENVELOPE.pack(flags, len(content)) + content
