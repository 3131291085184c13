"""Limits the number of callers' connections, and how long each may stay silent."""

import asyncio
import asyncio.sslproto
import contextlib
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import cast

from aiohttp import web

from fleetspec.contract.host import KEEP_ALIVE_SECONDS
from fleetspec.relay.forwarding import BUFFER_BYTES, STALL_SECONDS
from fleetspec.relay.rejections import Rejection

# In each worker, twice the requests that may be open, so one can be closed for a newcomer.
MOST = 4096
FIRST_REQUEST_SECONDS = 15.0

_ARRIVING_SECONDS = 5.0
_BUSY_SECONDS = 1.0
_FLUSH_SECONDS = 0.5
_LINE_BYTES = 8190
_HEADERS = 100
_FIRST_HEAD_BYTES = 2**15

# asyncio would allocate and zero 256 KiB for each TLS connection.
asyncio.sslproto.SSLProtocol.max_size = 2**15


class Connection(web.RequestHandler):
    def __init__(
        self,
        server: web.Server,
        accepted: socket.socket,
        keep_alive: float,
        on_malformed: Callable[[Rejection, str], None],
    ) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=keep_alive,
            lingering_time=5,
            max_line_size=_LINE_BYTES,
            max_field_size=_LINE_BYTES,
            max_headers=_HEADERS,
            read_bufsize=BUFFER_BYTES,
        )
        self.ended = asyncio.Event()
        self._accepted, self._on_malformed = accepted, on_malformed
        self._first_head_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).set_write_buffer_limits(BUFFER_BYTES)
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.ended.set()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # Whoever has shown no token yet gets less memory than the parser's limits add up to.
        if not self._request_count:
            self._first_head_bytes += len(data)
            if self._first_head_bytes > _FIRST_HEAD_BYTES:
                self.dismiss(Rejection("invalid"))

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """Answer a malformed request. aiohttp would log its line, which may hold a token."""
        self._on_malformed(rejection := Rejection("invalid"), request.remote or "")
        response = rejection.response()
        response.force_close()
        return response

    def dismiss(self, rejection: Rejection) -> None:
        """Close with an answer, which a request that is on its way will take as its own."""
        if self.transport is None:
            self.cut()
        elif not self.transport.is_closing():
            response = rejection.response()
            body = cast(bytes, response.body)
            headers = {**response.headers, "Content-Length": len(body), "Connection": "close"}
            lines = [f"HTTP/1.1 {response.status} {response.reason}"]
            lines += [f"{name}: {value}" for name, value in headers.items()]
            self.transport.write("\r\n".join([*lines, "", ""]).encode() + body)
            self.force_close()

    def cut(self) -> None:
        """This works at any stage, even in the middle of a TLS handshake."""
        with contextlib.suppress(OSError):
            self._accepted.shutdown(socket.SHUT_RDWR)


class Connections:
    def __init__(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        on_malformed: Callable[[Rejection, str], None],
    ) -> None:
        self._on_malformed = on_malformed
        self.keep_alive: float = KEEP_ALIVE_SECONDS
        self._server = web.Server(handler, handler_cancellation=True)
        self._serving: dict[Connection, asyncio.Task[None]] = {}
        # Each maps to its start time, oldest first. A stranger has shown no valid token.
        self._strangers: dict[Connection, float] = {}
        self._idle: dict[Connection, float] = {}

    @property
    def count(self) -> int:
        return len(self._serving)

    def welcome(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        if len(self._serving) >= MOST and not self._make_room():
            accepted.close()
            return
        connection = Connection(self._server, accepted, self.keep_alive, self._on_malformed)
        self._strangers[connection] = time.monotonic()
        self._serving[connection] = asyncio.create_task(self._serve(connection, accepted, tls))

    def begin_use(self, request: web.BaseRequest) -> None:
        connection = cast(Connection, request.protocol)
        self._strangers.pop(connection, None)
        self._idle.pop(connection, None)
        if not request.content.is_eof() and request.get_extra_info("sslcontext"):
            # In small pieces, a long body would interrupt the guest for each.
            request.transport._ssl_protocol.max_size = BUFFER_BYTES  # type: ignore[union-attr]

    def end_use(self, request: web.BaseRequest) -> None:
        if (connection := cast(Connection, request.protocol)) in self._serving:
            self._idle[connection] = time.monotonic()

    def may_soon_ask(self) -> bool:
        """Whether any caller has only just connected, or only just had a reply."""
        now = time.monotonic()
        is_arriving = any(now - since < _ARRIVING_SECONDS for since in self._strangers.values())
        return is_arriving or any(now - since < _BUSY_SECONDS for since in self._idle.values())

    async def dismiss_all(self) -> None:
        for connection in (*self._strangers, *self._idle):
            connection.dismiss(Rejection("unavailable"))
        if self._serving:
            await asyncio.wait(self._serving.values(), timeout=_FLUSH_SECONDS)

    def _make_room(self) -> bool:
        """A flood of strangers pushes out strangers, not the applications' connections."""
        waiting = self._strangers if len(self._strangers) > MOST // 4 else self._idle
        if not waiting:
            return False
        oldest = next(iter(waiting))
        del waiting[oldest]
        oldest.dismiss(Rejection("unavailable"))
        oldest.cut()
        return True

    async def _serve(
        self, connection: Connection, accepted: socket.socket, tls: ssl.SSLContext | None
    ) -> None:
        def cut_if_stranger() -> None:
            if connection in self._strangers:
                connection.cut()

        loop = asyncio.get_running_loop()
        patience = loop.call_later(FIRST_REQUEST_SECONDS, cut_if_stranger)
        try:
            # The kernel ends a caller that has vanished, or that stops reading.
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, STALL_SECONDS // 2)
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, STALL_SECONDS // 6)
            await loop.connect_accepted_socket(lambda: connection, accepted, ssl=tls)
            await connection.ended.wait()
        except OSError:
            pass  # a failed handshake, as every port scan makes
        finally:
            patience.cancel()
            for known in (self._serving, self._strangers, self._idle):
                known.pop(connection, None)
