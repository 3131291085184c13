"""The host's connection to a guest's supervisor. Nothing that arrives on it is trusted."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable
from pathlib import Path

import msgspec

from fleetspec.contract import guest, write_log
from fleetspec.contract.control import Call, Reply, Request
from fleetspec.scheduler.system.errors import OperationError, SilentGuestError, harmless

# Pauses after a new connection or an unasked message, so that a flood costs the host little.
_THROTTLE = 0.02
# Long answers are read no faster than this.
_BYTES_EACH_SECOND = 16 * 2**20
_PIECE = 2**16


def listen(path: Path, uid: int, backlog: int) -> socket.socket:
    """Listen for the connections that a guest makes to one vsock port."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    os.lchown(path, uid, -1)
    listener.listen(backlog)
    listener.setblocking(False)
    return listener


class SupervisorLink:
    def __init__(self, path: Path, uid: int, generation: int) -> None:
        self._generation = generation
        self._pending: dict[str, tuple[bytes, asyncio.Future[guest.Answer | None]]] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._reading: asyncio.Task[None] | None = None
        self._connected = asyncio.Event()
        self._closed = False
        self.why_ended: Callable[[], str] = lambda: "no cause is known"
        self.on_attention: Callable[[], None] = lambda: None
        self.on_log_request: Callable[[bytes], None] = lambda _: None
        self._accepting = asyncio.create_task(self._accept(listen(path, uid, 8)))

    async def connected(self) -> None:
        await self._connected.wait()

    async def call(
        self, call: Call[Request, Reply], args: Request, timeout: float, call_id: str = ""
    ) -> Reply:
        """Ask, and ask again on each new connection. The guest carries a call out only once.

        A call with the id of a recent one gets that one's answer.
        """
        call_id = call_id or os.urandom(8).hex()
        request = {"id": call_id, "generation": self._generation, "op": call.name, "args": args}
        line = msgspec.json.encode(request) + b"\n"
        answered: asyncio.Future[guest.Answer | None] = asyncio.get_running_loop().create_future()
        self._pending[call_id] = (line, answered)
        try:
            if self._writer is not None:
                self._writer.write(line)
            async with asyncio.timeout(timeout):
                answer = None if self._closed else await answered
        except TimeoutError:
            self.disconnect()  # in case it is the connection that is stuck
            message = f"the guest did not answer `{call.name}` in {timeout:.0f} s"
            raise SilentGuestError("unavailable", message) from None
        finally:
            del self._pending[call_id]
        if answer is None:
            message = f"the VM ended during `{call.name}`: {self.why_ended()}"
            raise SilentGuestError("unavailable", message)
        if answer.error is not None:
            message = f"`{call.name}` failed in the guest: {harmless(answer.error)}"
            raise OperationError("failed", message)
        try:
            return msgspec.json.decode(answer.result, type=call.reply)
        except (ValueError, RecursionError):
            message = f"the guest's answer to `{call.name}` is malformed"
            raise OperationError("failed", message) from None

    def disconnect(self) -> None:
        """Drop the connection. The guest opens another, on which pending calls are repeated."""
        self._connected.clear()
        if self._reading is not None:
            self._reading.cancel()
        if self._writer is not None:
            self._writer.transport.abort()
            self._writer = None

    def close(self) -> None:
        self._closed = True
        self._accepting.cancel()
        self.disconnect()
        self._connected.set()
        for _, answered in self._pending.values():
            if not answered.done():
                answered.set_result(None)

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with listener:
            while True:
                with contextlib.suppress(OSError):
                    connection, _ = await loop.sock_accept(listener)
                    reader, writer = await asyncio.open_unix_connection(
                        sock=connection, limit=_PIECE
                    )
                    self.disconnect()
                    self._writer = writer
                    self._reading = asyncio.create_task(self._read(reader))
                    for line, _ in self._pending.values():
                        writer.write(line)
                    self._connected.set()
                await asyncio.sleep(_THROTTLE)

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            while line := await _read_line(reader):
                answer = msgspec.json.decode(line, type=guest.Answer)
                if answer.id == guest.ATTENTION:
                    self.on_attention()
                if answer.id == write_log.MESSAGE and answer.generation == self._generation:
                    self.on_log_request(bytes(answer.result))
                _, answered = self._pending.get(answer.id, (None, None))
                if answered is None or answered.done() or answer.generation != self._generation:
                    await asyncio.sleep(_THROTTLE)
                else:
                    answered.set_result(answer)
        self.disconnect()


async def _read_line(reader: asyncio.StreamReader) -> bytearray:
    line = bytearray()
    while len(line) < guest.MAX_ANSWER_BYTES:
        try:
            return line + await reader.readuntil()
        except asyncio.IncompleteReadError:
            break
        except asyncio.LimitOverrunError as long:
            line += await reader.readexactly(long.consumed)
            await asyncio.sleep(long.consumed / _BYTES_EACH_SECOND)
    return bytearray()
