"""A request's body as it arrives, and replies that go on for long."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

import aiohttp
from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from fleetspec.api.workspace.guest import Workspace
from fleetspec.contract.workspace import PIECE_BYTES, Entry
from fleetspec.relay.forwarding import STALL_SECONDS, Exchange
from fleetspec.relay.rejections import Rejection

# What a guest holds must not become a page of the ingress's origin.
_HEADERS: dict[str, str] = {
    hdrs.SERVER: "fleetspec",
    hdrs.CACHE_CONTROL: "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Accel-Buffering": "no",
}


async def pieces_of(
    body: aiohttp.StreamReader, patience: float | None = STALL_SECONDS
) -> AsyncIterator[bytes]:
    """Raise if the body does not arrive whole."""
    with reading():
        while True:
            async with asyncio.timeout(patience):
                piece = await body.read(PIECE_BYTES)
            if not piece:
                return
            yield piece


@contextlib.contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise Rejection("stalled") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise Rejection("invalid", "the request's body broke off") from None


@contextlib.asynccontextmanager
async def replying(
    exchange: Exchange, content_type: str, length: int | None = None
) -> AsyncIterator[web.StreamResponse]:
    """If the block fails, the connection is broken, so that the reply does not look whole."""
    response = web.StreamResponse(headers={**_HEADERS, hdrs.CONTENT_TYPE: content_type})
    response.content_length = length
    exchange.answering(response)
    try:
        await response.prepare(exchange.request)
        yield response
        await response.write_eof()
    except BaseException as error:
        if transport := exchange.request.transport:
            transport.abort()
        if not isinstance(error, Rejection | ConnectionError):
            raise


@contextlib.contextmanager
def keeping_alive(response: web.StreamResponse, filler: bytes, seconds: float) -> Iterator[None]:
    async def fill() -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(seconds)
                await response.write(filler)

    task = asyncio.create_task(fill())
    try:
        yield
    finally:
        task.cancel()


async def download(exchange: Exchange, place: Workspace, path: str) -> web.StreamResponse:
    async with place.asking("get", path=path) as line:
        length = (await line.receive(Entry))[1]
        async with replying(exchange, "application/octet-stream", length) as response:
            async for piece in line.pieces(length):
                await response.write(piece)
    return response
