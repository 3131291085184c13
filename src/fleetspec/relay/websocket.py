"""A WebSocket passes as bytes, so both ends agree on subprotocols, extensions and close codes
between themselves, and no message is held whole."""

import asyncio
import contextlib
import struct
from collections.abc import Callable
from typing import Any

import aiohttp
from aiohttp import hdrs, web
from aiohttp.base_protocol import BaseProtocol
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import StreamWriter

UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}

_BUFFER_BYTES = 2**16
_BOUNDARY_SECONDS = 0.01
_CLOSE, _PING, _PONG = 0x88, 0x89, 0x8A
_MASKED, _MOST_CONTROL_BYTES = 0x80, 125
_GOING_AWAY = struct.pack("!BBH", _CLOSE, 2, aiohttp.WSCloseCode.GOING_AWAY)


class Frames:
    """Follows a stream of frames just enough to know where one more may be put."""

    def __init__(self) -> None:
        self._header = bytearray()
        self._payload_left = 0
        self._closed = False

    @property
    def is_within_frame(self) -> bool:
        return bool(self._header or self._payload_left)

    @property
    def may_close(self) -> bool:
        return not (self.is_within_frame or self._closed)

    def follow(self, data: bytes) -> None:
        at = 0
        while at < len(data):
            if self._payload_left:
                skipped = min(self._payload_left, len(data) - at)
                self._payload_left -= skipped
                at += skipped
            else:
                self._header.append(data[at])
                at += 1
                self._end_header()

    def _end_header(self) -> None:
        header = self._header
        if len(header) < 2:
            return
        length = header[1] & 0x7F  # a server's frames have no mask
        extended = {126: 2, 127: 8}.get(length, 0)
        if len(header) == 2 + extended:
            self._payload_left = int.from_bytes(header[2:]) if extended else length
            self._closed |= header[0] == _CLOSE
            header.clear()


class CallerFrames:
    """Takes the pings out of a caller's frames. They would keep an idle instance awake."""

    def __init__(self) -> None:
        self._head = bytearray()  # of a frame: its header, and the payload of a ping
        self._payload_left = 0
        self._is_message = False

    def split(self, data: bytes) -> tuple[bytes, bytes, bool]:
        """Return what is to be passed on, the last pong owed, and whether any was a message."""
        kept, pong, has_message, at = bytearray(), b"", False, 0
        while at < len(data):
            if self._payload_left:
                piece = data[at : at + self._payload_left]
                kept += piece
                self._payload_left -= len(piece)
                at, has_message = at + len(piece), has_message or self._is_message
                continue
            head = self._head
            head.append(data[at])
            at += 1
            if len(head) < 2:
                continue
            length, mask = head[1] & 0x7F, 4 if head[1] & _MASKED else 0
            extended = {126: 2, 127: 8}.get(length, 0)
            if head[0] == _PING and length <= _MOST_CONTROL_BYTES:
                if len(head) == 2 + mask + length:
                    key, payload = head[2 : 2 + mask] or bytes(4), head[2 + mask :]
                    pong = bytes([_PONG, length, *(b ^ key[i % 4] for i, b in enumerate(payload))])
                    head.clear()
            elif len(head) == 2 + extended + mask:
                self._payload_left = int.from_bytes(head[2 : 2 + extended]) if extended else length
                self._is_message = head[0] != _PONG
                has_message |= self._is_message
                kept += head
                head.clear()
        return bytes(kept), pong, has_message


class _Side:
    """Takes the place of aiohttp's frame parser on one connection."""

    def __init__(self, protocol: BaseProtocol) -> None:
        loop = asyncio.get_running_loop()
        self.reader = aiohttp.StreamReader(protocol, _BUFFER_BYTES, loop=loop)
        self.writer = StreamWriter(protocol, loop)

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.reader.feed_data(data)
        return False, b""

    def feed_eof(self) -> None:
        self.reader.feed_eof()


def is_asked_for(request: web.BaseRequest) -> bool:
    return (
        request.method == hdrs.METH_GET
        and not request.body_exists
        and request.headers.get(hdrs.UPGRADE, "").lower() == "websocket"
        and "upgrade" in request.headers.get(hdrs.CONNECTION, "").lower()
    )


async def tunnel(
    request: web.BaseRequest,
    response: web.StreamResponse,
    upstream: ResponseHandler,
    on_message: Callable[[], None] | None,
) -> None:
    """Return when either side hangs up. If it is cancelled, the caller is told `going away`."""
    caller: Any = _Side(request.protocol)
    agent, frames = _Side(upstream), Frames()
    upstream.read_timeout = None
    upstream.set_parser(agent, agent.reader)
    if not upstream.is_connected():
        agent.feed_eof()
    response.headers.update(UPGRADE)
    response.force_close()
    await response.prepare(request)
    request.writer.send_headers()
    request.protocol.set_parser(caller)
    pumps = [
        asyncio.create_task(_pump(agent, caller, frames)),
        asyncio.create_task(
            _pump_messages(caller, agent, frames, on_message)
            if on_message
            else _pump(caller, agent, None)
        ),
    ]
    try:
        await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:
        if frames.may_close and request.transport is not None:
            request.transport.write(_GOING_AWAY)
        raise
    finally:
        for pump in pumps:
            pump.cancel()


async def _pump(source: _Side, sink: _Side, frames: Frames | None) -> None:
    async for piece in source.reader.iter_any():
        if frames:
            frames.follow(piece)
        # What is left for a side that has gone is dropped, and its last words are still read.
        with contextlib.suppress(OSError):
            await sink.writer.write(piece)


async def _pump_messages(
    caller: _Side, agent: _Side, frames: Frames, on_message: Callable[[], None]
) -> None:
    own = CallerFrames()
    async for piece in caller.reader.iter_any():
        kept, pong, has_message = own.split(piece)
        if has_message:
            on_message()
        with contextlib.suppress(OSError):
            while pong and frames.is_within_frame:
                await asyncio.sleep(_BOUNDARY_SECONDS)
            if pong and frames.may_close:
                await caller.writer.write(pong)
            await agent.writer.write(kept)
