"""A connection to a guest's workspace. contract/workspace.py describes its frames."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import msgspec

from fleetspec.contract import layout, workspace
from fleetspec.contract.workspace import HEADER, PIECE_BYTES, Purpose
from fleetspec.relay.rejections import Rejection

_CONNECT_SECONDS = 30
_MOST_CHARACTERS = 1000

_Result = TypeVar("_Result")


class Lost(Rejection):
    """The connection has ended, as it does when the instance sleeps."""

    def __init__(self, message: str = "") -> None:
        usual = "the instance slept, stopped or was restored, and may have carried this out"
        super().__init__("interrupted", message or usual)


class Line:
    def __init__(self) -> None:
        self.is_cut = False
        self._reader = asyncio.StreamReader(PIECE_BYTES)
        self._writer: asyncio.StreamWriter | None = None
        self._connecting: asyncio.Timeout | None = None

    async def connect(self, own: socket.socket, port: int) -> None:
        """`own` is a socket in the VM's namespace, which stays the caller's."""
        loop, line = asyncio.get_running_loop(), own.dup()
        try:
            line.setblocking(False)
            async with asyncio.timeout(0 if self.is_cut else _CONNECT_SECONDS) as self._connecting:
                await loop.sock_connect(line, (layout.GUEST_ADDRESS, port))
            self._connecting = None
            self._reader, self._writer = await asyncio.open_connection(sock=line, limit=PIECE_BYTES)
            self._writer.transport.set_write_buffer_limits(PIECE_BYTES)
        except BaseException as error:
            self._connecting = None
            line.close()
            if isinstance(error, OSError):
                raise Lost("the instance's workspace does not answer") from None
            raise
        if self.is_cut:
            self.abort()

    def abort(self, _: object = None) -> None:
        self.is_cut = True
        if self._connecting and not self._connecting.expired():
            self._connecting.reschedule(0)
        if self._writer:
            self._writer.transport.abort()

    async def write(self, data: bytes) -> None:
        assert self._writer is not None
        try:
            if self._writer.is_closing():
                raise ConnectionResetError
            self._writer.write(data)
            await self._writer.drain()
        except OSError:
            raise Lost from None

    def end_writing(self) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write_eof()

    async def read(self, most: int = PIECE_BYTES) -> bytes:
        """Return nothing once the guest has hung up."""
        try:
            data = await self._reader.read(most)
        except OSError:
            raise Lost from None
        if not data and self.is_cut:
            raise Lost
        return data

    async def send(self, message: dict[str, Any] | None, data: bytes = b"") -> None:
        text = msgspec.json.encode(message) if message else b""
        await self.write(HEADER.pack(len(text), len(data)) + text + data)

    async def receive(self, kind: type[_Result]) -> tuple[_Result, int]:
        """Return a result and the length of its data, which the caller must read next."""
        size, length = HEADER.unpack(await self.exactly(HEADER.size))
        try:
            text = (await self.exactly(size)).decode(errors="replace")
            answer = msgspec.json.decode(text, type=workspace.Answer)
            if answer.error:
                raise Rejection(answer.error.code, answer.error.message[:_MOST_CHARACTERS])
            return msgspec.convert(answer.result, kind), length
        except (ValueError, RecursionError):
            raise malformed() from None

    async def exactly(self, length: int) -> bytes:
        if length > workspace.MAX_MESSAGE_BYTES:
            raise malformed()
        return b"".join([piece async for piece in self.pieces(length)])

    async def pieces(self, length: int) -> AsyncIterator[bytes]:
        while length:
            if not (piece := await self.read(min(length, PIECE_BYTES))):
                raise Lost
            length -= len(piece)
            yield piece


# It wakes the instance unless the purpose is passive, and yields a line that the lease's end cuts.
Lease = Callable[[Purpose], AbstractAsyncContextManager[Line]]


def malformed() -> Rejection:
    return Rejection("interrupted", "the instance's answer is malformed, or too large")
