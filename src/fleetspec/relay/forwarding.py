"""One HTTP exchange with a guest or a peer. Bodies pass at the pace of the slower side."""

import asyncio
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import aiohttp
from aiohttp import hdrs, web
from aiohttp.client_proto import ResponseHandler as Upstream
from aiohttp.http import HttpProcessingError, RawResponseMessage, StreamWriter

from fleetspec.contract import layout
from fleetspec.contract.control import NOTICE_HEADER, REFUSED_HEADER
from fleetspec.relay import headers, websocket

__all__ = ["Exchange", "Failure", "Upstream", "Way", "carry", "connect", "connect_to_guest"]

BUFFER_BYTES = 2**18
STALL_SECONDS = 60
SILENT_SECONDS = 3600

_GUEST_CONNECT_SECONDS = 30
_WITH_BODY = (hdrs.METH_POST, hdrs.METH_PUT, hdrs.METH_PATCH)


class Failure(Exception):
    """No reply came. `Exchange.sent` says whether the agent may have acted on the request."""


class Exchange:
    """One request, and how far it has got."""

    def __init__(self, request: web.BaseRequest) -> None:
        self.request = request
        self.headers = headers.passed_on(request.headers)
        self.is_upgrade = websocket.is_asked_for(request)
        # The caller may send more, which an agent would miss if it slept.
        self.is_sending = self.is_upgrade or not request.content.is_eof()
        self.sent = False
        self.stalled = False  # The caller stopped sending its body.
        self.response: web.StreamResponse | None = None  # Once set, it is too late for a refusal.

    def answering(self, response: web.StreamResponse) -> None:
        """This is called just before the reply's headers go out."""
        self.response = response


@dataclass(slots=True)
class Way:
    target: str  # the path and query, which are sent as they stand
    silence: float | None = None  # how long the other side may send nothing
    notice: str | None = None  # for the caller
    is_peer: bool = False  # It may refuse, and give a notice, as the ingress does.
    keep_alive: bool = False
    on_sent: Callable[[], None] = lambda: None  # The exchange is no longer sending.
    on_reply: Callable[[int, float], None] = lambda *_: None  # its status, after so many seconds
    # With this, a WebSocket's pings are answered here, and it is called for each other message.
    on_message: Callable[[], None] | None = None


class _Response(web.StreamResponse):
    _send_headers_immediately = False  # A short reply then leaves in one packet.


async def connect(*address: Any, **options: Any) -> Upstream:
    """The arguments are those of `loop.create_connection`."""
    loop = asyncio.get_running_loop()
    transport, upstream = await loop.create_connection(lambda: Upstream(loop), *address, **options)
    transport.set_write_buffer_limits(BUFFER_BYTES)
    return upstream


async def connect_to_guest(line: socket.socket, port: int) -> Upstream:
    """Every guest has the same address, so the socket's namespace decides which is reached."""
    line.setblocking(False)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENT_SECONDS * 1000)
    try:
        async with asyncio.timeout(_GUEST_CONNECT_SECONDS):
            await asyncio.get_running_loop().sock_connect(line, (layout.GUEST_ADDRESS, port))
        return await connect(sock=line)
    except OSError as error:
        line.close()
        raise Failure(f"no connection was made: {error.strerror or 'it timed out'}") from None


async def carry(exchange: Exchange, upstream: Upstream, way: Way) -> web.StreamResponse:
    """Relay the request and its reply. A reply that is cut short breaks the caller's connection."""
    sending, began = None, time.monotonic()
    try:
        sending = await _send(exchange, upstream, way)
        reply, body = await upstream.read()
        while 100 <= reply.code < 200 and reply.code != 101:
            reply, body = await upstream.read()
        if reply.code == 101 and not exchange.is_upgrade:
            raise ValueError("it switched to a protocol that was not asked for")
        exchange.answering(response := _head(exchange.request, reply, way))
        way.on_reply(reply.code, time.monotonic() - began)
        if reply.code == 101:
            await websocket.tunnel(exchange.request, response, upstream, way.on_message)
        else:
            if exchange.is_upgrade:
                way.on_sent()
            await _stream(exchange.request, response, body)
    except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError) as error:
        upstream.force_close()
        if exchange.response is None:
            # The parser's errors quote the reply, which must stay out of the journal.
            cause = str(error) if type(error) is ValueError else type(error).__name__
            raise Failure(cause) from None
    finally:
        if sending and sending.cancel():
            upstream.force_close()
    assert exchange.response is not None
    return exchange.response


async def _send(exchange: Exchange, upstream: Upstream, way: Way) -> asyncio.Task[None] | None:
    """Send the request, and return the task that sends the rest of a body that is not short."""
    request, fields = exchange.request, exchange.headers
    fields.setdefault(hdrs.HOST, layout.GUEST_ADDRESS)
    if exchange.is_upgrade:
        fields.update(websocket.UPGRADE)
    elif not way.keep_alive:
        fields[hdrs.CONNECTION] = "close"
    writer = StreamWriter(upstream, asyncio.get_running_loop())
    if hdrs.CONTENT_LENGTH not in fields:
        if request.body_exists:
            fields[hdrs.TRANSFER_ENCODING] = "chunked"
            writer.enable_chunking()
        elif request.method in _WITH_BODY:
            fields[hdrs.CONTENT_LENGTH] = "0"
    upstream.set_response_params(
        skip_payload=request.method == hdrs.METH_HEAD,
        read_until_eof=True,
        auto_decompress=False,
        read_timeout=way.silence,
        read_bufsize=BUFFER_BYTES,
    )
    await writer.write_headers(f"{request.method} {way.target} HTTP/1.1", fields)
    exchange.sent = True
    if request.body_exists and (exchange.is_sending or request.content.total_bytes > 2**15):
        writer.send_headers()
        return asyncio.create_task(_send_body(exchange, upstream, writer, way))
    upstream.start_timeout()
    await writer.write_eof(request.content.read_nowait())
    return None


async def _send_body(
    exchange: Exchange, upstream: Upstream, writer: StreamWriter, way: Way
) -> None:
    content = exchange.request.content
    try:
        while not content.at_eof():
            if not (piece := content.read_nowait()):
                async with asyncio.timeout(STALL_SECONDS):
                    piece = await content.readany()
            await writer.write(piece)
        way.on_sent()
        await writer.write_eof()
        upstream.start_timeout()
    except ConnectionError:
        upstream.force_close()  # The agent may have replied before it hung up.
    except (TimeoutError, web.RequestPayloadError, HttpProcessingError) as error:
        exchange.stalled = isinstance(error, TimeoutError)
        upstream.set_exception(ValueError("the request's body broke off"))


def _head(request: web.BaseRequest, reply: RawResponseMessage, way: Way) -> web.StreamResponse:
    response = _Response(status=reply.code, headers=headers.of_reply(reply))
    if way.is_peer:
        for name in (NOTICE_HEADER, REFUSED_HEADER):
            if name in reply.headers:
                response.headers[name] = reply.headers[name]
    elif way.notice:
        response.headers[NOTICE_HEADER] = quote(way.notice)
    # A peer that refused may not have read the body. In HTTP/1.0, only a close may end a reply.
    if REFUSED_HEADER in response.headers or request.version < aiohttp.HttpVersion11:
        response.force_close()
    return response


async def _stream(
    request: web.BaseRequest, response: web.StreamResponse, body: aiohttp.StreamReader
) -> None:
    try:
        await response.prepare(request)
        if not body.is_eof():
            request.writer.send_headers()
            async for piece in body.iter_any():
                await response.write(piece)
        await response.write_eof(body.read_nowait())
    except BaseException:
        if request.transport is not None:
            request.transport.abort()
        raise
