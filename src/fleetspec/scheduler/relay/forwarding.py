"""One HTTP exchange with a guest. Bodies pass piece by piece, at the pace of the slower side."""

import asyncio
import contextlib
import re
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import aiohttp
from aiohttp import hdrs, web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from fleetspec.contract import layout
from fleetspec.contract.control import NOTICE_HEADER, REFUSED_HEADER
from fleetspec.scheduler.lifecycle.callers import Callers
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.relay import websocket
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.errors import OperationError, describe, harmless
from fleetspec.scheduler.telemetry.tallies import Tally

BUFFER_BYTES = 2**16
STALL_SECONDS = 60

_HOP_BY_HOP = frozenset(
    {"connection", "expect", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
)
# With these, an agent could have a proxy fetch another user's reply or a file, or cache its own.
_COMMANDS_A_PROXY = re.compile(
    r"x-accel-(?!buffering\Z).*|x-(sendfile|lighttpd-|litespeed-|reproxy-|envoy-).*|fly-replay.*"
    r"|(surrogate|edge|(.*-)?cdn-cache)-control"
)
_FIELD = re.compile(r"[\w!#$%&'*+.^`|~-]+\n[^\0-\x08\n-\x1f\x7f]*", re.ASCII)
_SILENT_SECONDS = 3600


class Interrupted(OperationError):
    """No reply came, but the agent may have acted on the request."""


class Exchange:
    """One request, and how far it has got."""

    def __init__(self, request: web.BaseRequest) -> None:
        self.request = request
        self.headers = _passed_on(request.headers)
        self.sent = False
        self.stalled = False  # the caller stopped sending its body
        self.response: web.StreamResponse | None = None  # once set, it is too late for a refusal
        self.answered_at = 0.0

    def answering(self, response: web.StreamResponse) -> None:
        """This is called just before the reply's headers go out."""
        self.response, self.answered_at = response, time.monotonic()


@dataclass(frozen=True)
class Way:
    """Where an exchange goes: to a guest, or to the host that has it."""

    session: aiohttp.ClientSession
    url: URL
    timeout: aiohttp.ClientTimeout
    options: dict[str, Any] = field(default_factory=dict)
    sending: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    is_peer: bool = False  # it may refuse, and give a notice, as the scheduler
    notice: str | None = None  # for the caller, percent-encoded


# Every guest has the same address, so the socket's namespace decides which one is reached.
_line: ContextVar[socket.socket] = ContextVar("line")


def new_session(**connecting: Any) -> aiohttp.ClientSession:
    """No connection and no cookie outlives its request."""
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True, **connecting),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        read_bufsize=BUFFER_BYTES,
    )
    # aiohttp would send a GET, PUT or DELETE again if the agent hung up on it.
    session._retry_connection = False
    return session


class Relay:
    def __init__(self) -> None:
        self._session = new_session(socket_factory=lambda _: _line.get())

    async def close(self) -> None:
        await self._session.close()

    async def forward(
        self, exchange: Exchange, row: InstanceRow, vm: RunningVm, target: str, tally: Tally
    ) -> web.StreamResponse:
        """`target` is the path and query, which are sent as they stand."""
        began = time.monotonic()
        try:
            return await self._forward(exchange, row, vm, target)
        except OperationError:
            if not exchange.stalled:
                tally.note_request(None)
            raise
        finally:
            if exchange.response is not None:
                tally.note_request(exchange.response.status, exchange.answered_at - began)

    async def _forward(
        self, exchange: Exchange, row: InstanceRow, vm: RunningVm, target: str
    ) -> web.StreamResponse:
        assert row.boot is not None
        host, port, callers = layout.GUEST_ADDRESS, vm.port or row.boot.port, vm.callers
        url = URL.build(scheme="http", host=host, port=port, path=target, encoded=True)
        silence = _SILENT_SECONDS + callers.patience
        timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=silence)
        way = Way(self._session, url, timeout, sending=callers.still_sending, notice=_notice(row))
        try:
            async with _until_cut(vm.callers):
                with _line_to(vm.callers):
                    await carry(exchange, way)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if exchange.response is None:
                unsent = isinstance(error, aiohttp.ClientConnectorError) or not exchange.sent
                cause = "its VM ended" if vm.callers.cut.done() else describe(error)
                raise (OperationError if unsent else Interrupted)(
                    "unavailable",
                    f"{row.name} did not answer on port {port}: {harmless(cause)}; "
                    f"see `fleetspec agent logs {row.name}`",
                ) from None
        assert exchange.response is not None
        if way.notice:
            vm.callers.told = row.notice
        return exchange.response


async def carry(exchange: Exchange, way: Way) -> None:
    request = exchange.request
    if upgrading := websocket.is_asked_for(request):
        exchange.headers.update(websocket.UPGRADE)
    exchange.sent = True
    async with way.session.request(
        request.method,
        way.url,
        headers=exchange.headers,
        data=_body(exchange, way) if request.body_exists else None,
        allow_redirects=False,
        timeout=way.timeout,
        **way.options,
    ) as reply:
        if reply.status == 101 and not (upgrading and reply.connection):
            raise ValueError("it switched to a protocol that was not asked for")
        response = _head(reply)
        if notice := reply.headers.get(NOTICE_HEADER) if way.is_peer else way.notice:
            response.headers[NOTICE_HEADER] = notice
        if way.is_peer and REFUSED_HEADER in reply.headers:
            response.headers[REFUSED_HEADER] = reply.headers[REFUSED_HEADER]
            response.force_close()  # it may not have read the body
        if request.version < aiohttp.HttpVersion11:
            response.force_close()  # which may be all that marks the body's end
        exchange.answering(response)
        if reply.status == 101:
            with way.sending():
                await websocket.tunnel(request, response, reply)
        else:
            await _stream(request, response, reply)


def _notice(row: InstanceRow) -> str | None:
    """Every caller of the generation that lost memory or went back in time is told."""
    notice = row.notice
    return quote(notice.text) if notice and notice.generation == row.generation else None


def _head(reply: aiohttp.ClientResponse) -> web.StreamResponse:
    """The caller's connection may next carry another user's reply, so a guest must not be able
    to blur where its own ends. aiohttp's parser is lenient with replies."""
    headers = CIMultiDict(
        (name, value)
        for name, value in _passed_on(reply.headers).items()
        if not _COMMANDS_A_PROXY.fullmatch(name.lower().replace("_", "-"))
    )
    lengths = headers.getall(hdrs.CONTENT_LENGTH, [])
    if (
        not (reply.status == 101 or 200 <= reply.status <= 599)
        or not all(_FIELD.fullmatch(f"{name}\n{value}") for name, value in headers.items())
        or len(lengths) + (hdrs.TRANSFER_ENCODING in reply.headers) > 1
    ):
        raise ValueError("its reply is not valid HTTP")
    headers.setdefault(hdrs.SERVER, "fleetspec")
    return web.StreamResponse(status=reply.status, headers=headers)


async def _body(exchange: Exchange, way: Way) -> AsyncIterator[bytes]:
    while True:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                with way.sending():
                    piece = await exchange.request.content.readany()
        except TimeoutError:
            exchange.stalled = True
            raise
        if not piece:
            return
        yield piece


async def _stream(
    request: web.BaseRequest, response: web.StreamResponse, reply: aiohttp.ClientResponse
) -> None:
    try:
        await response.prepare(request)
        async for piece in reply.content.iter_any():
            await response.write(piece)
        await response.write_eof()
    except BaseException:
        # A broken connection tells the caller that the body is cut.
        if request.transport is not None:
            request.transport.abort()
        raise


@contextlib.contextmanager
def _line_to(callers: Callers) -> Iterator[None]:
    line = callers.namespace.socket()
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENT_SECONDS * 1000)
    _line.set(line)
    try:
        yield
    finally:
        # Closing alone would wait for ever to flush to a guest that does not read.
        with contextlib.suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)


@contextlib.asynccontextmanager
async def _until_cut(callers: Callers) -> AsyncIterator[None]:
    ended, inside = callers.cut, True

    def expire(_: object) -> None:
        if inside:
            limit.reschedule(0)

    async with asyncio.timeout(None) as limit:
        ended.add_done_callback(expire)
        try:
            yield
        finally:
            inside = False
            ended.remove_done_callback(expire)


def _passed_on(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    """fleetspec's headers are dropped both ways, so that an agent cannot speak as the scheduler."""
    named = ",".join(headers.getall(hdrs.CONNECTION, ())).lower().split(",")
    dropped = _HOP_BY_HOP.union(name.strip() for name in named)
    return CIMultiDict(
        (name, value)
        for name, value in headers.items()
        if name.lower() not in dropped and not name.lower().startswith("fleetspec-")
    )
