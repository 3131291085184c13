"""Relays an HTTP request or a WebSocket to any port of a guest.

The guest's workspace holds the connection to that port, and its bytes pass as a session's input
and output. So a server on loopback is reached, and a WebSocket outlasts a sleep.
"""

import asyncio
import contextlib
import socket
from typing import Any, NoReturn

from aiohttp import web

from fleetspec.api.workspace.guest import Channel, Workspace
from fleetspec.contract.workspace import PIECE_BYTES, Done, new_id
from fleetspec.relay import forwarding
from fleetspec.relay.forwarding import Exchange, Failure, Way
from fleetspec.relay.rejections import Rejection

# After a WebSocket's message, the instance is held awake this long for it to be delivered.
_DELIVERY_SECONDS = 1.0


async def relay(exchange: Exchange, place: Workspace, port: int, target: str) -> web.StreamResponse:
    if not 1 <= port <= 65535:
        raise Rejection("invalid", "a port is a number from 1 to 65535")
    try:
        return await _Relay(place).run(exchange, port, target)
    except* Rejection as errors:
        failure = errors.exceptions[0]
    except* Failure as errors:
        failure = Rejection("interrupted", f"port {port} gave no reply: {errors.exceptions[0]}")
    if exchange.response is None:
        raise Rejection("stalled") if exchange.stalled else failure
    return exchange.response


class _Relay:
    def __init__(self, place: Workspace) -> None:
        self._place, self._id = place, new_id()
        self._awake = Channel(place, is_passive=False)
        self._is_upgraded, self._has_message = asyncio.Event(), asyncio.Event()

    async def run(self, exchange: Exchange, port: int, target: str) -> web.StreamResponse:
        way = Way(target, forwarding.SILENT_SECONDS, on_message=self._has_message.set)
        way.on_reply = lambda status, _: self._is_upgraded.set() if status == 101 else None
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._awake)
            await self._awake.insist("connect", Done, id=self._id, port=port)
            stack.callback(self._place.tidy, "forget", kind="connection", id=self._id)
            ours, theirs = map(stack.enter_context, socket.socketpair())
            stack.callback((upstream := await forwarding.connect(sock=theirs.dup())).abort)
            reader, writer = await asyncio.open_connection(sock=ours.dup(), limit=PIECE_BYTES)
            stack.callback(writer.transport.abort)
            # A failure of any part cancels the exchange, which breaks the caller's connection.
            async with asyncio.TaskGroup() as tasks:
                parts = (self._send(reader), self._receive(writer), self._wake_for_messages())
                running = [tasks.create_task(part) for part in parts]
                response = await forwarding.carry(exchange, upstream, way)
                for task in running:
                    task.cancel()
        return response

    async def _send(self, reader: asyncio.StreamReader) -> None:
        offset = 0
        async with Channel(self._place, is_passive=True) as channel:
            try:
                while data := await reader.read(PIECE_BYTES):
                    fields: dict[str, Any] = {"kind": "connection", "id": self._id, "close": False}
                    await channel.insist("input", Done, data, offset=offset, **fields)
                    offset += len(data)
            except ConnectionError:
                pass
            except Rejection as error:
                if error.error != "conflict":  # The server may have replied before it hung up.
                    raise

    async def _receive(self, writer: asyncio.StreamWriter) -> None:
        output = self._place.follow("connection", self._id, "")
        with contextlib.suppress(ConnectionError):
            async with contextlib.aclosing(output):
                async for batch, data in output:
                    if batch.dropped:
                        raise Rejection("interrupted", "the caller read too slowly")
                    writer.write(data)
                    await writer.drain()
            writer.write_eof()

    async def _wake_for_messages(self) -> NoReturn:
        """A request keeps the instance awake until its end, and a WebSocket only while in use."""
        await self._is_upgraded.wait()
        while True:
            if not self._has_message.is_set():
                await self._awake.close()
                await self._has_message.wait()
            self._has_message.clear()
            await self._awake.open()
            await asyncio.sleep(_DELIVERY_SECONDS)
