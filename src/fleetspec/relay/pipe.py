"""Carries the frames of one request from an operator's command to a workspace, and its answer."""

import asyncio
import contextlib
import json

from aiohttp import web

from fleetspec.contract import workspace
from fleetspec.contract.workspace import HEADER, Purpose
from fleetspec.relay.forwarding import Exchange
from fleetspec.relay.lines import Lease, Line
from fleetspec.relay.rejections import Rejection

# A passive request to a sleeper is answered with status 204 after this long.
PASSIVE_SECONDS = 45

_MOST_REQUEST_BYTES = 2**20


async def carry(exchange: Exchange, lease: Lease) -> web.StreamResponse:
    request = exchange.request
    try:
        header = await request.content.readexactly(HEADER.size)
        if (size := HEADER.unpack(header)[0]) > _MOST_REQUEST_BYTES:
            raise ValueError
        first = await request.content.readexactly(size)
        message = json.loads(first.decode(errors="replace"))
    except (EOFError, ValueError, RecursionError):
        raise Rejection("invalid", "the request is not valid, or is over 1 MiB") from None
    base = Purpose(is_operator=True, is_passive="passive" in request.query)
    if (purpose := workspace.purpose_of(message, base)).audited and purpose.is_passive:
        raise Rejection("invalid", "that request cannot be passive")
    async with contextlib.AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(PASSIVE_SECONDS if purpose.is_passive else None):
                line = await stack.enter_async_context(lease(purpose))
        except TimeoutError:
            return web.Response(status=204)
        exchange.sent = True
        await line.write(header + first)
        async for piece in request.content.iter_any():
            await line.write(piece)
        line.end_writing()
        return await _answer(exchange, line)


async def _answer(exchange: Exchange, line: Line) -> web.StreamResponse:
    """The frames have their lengths, so the reader notices an answer that breaks off."""
    piece, response = await line.read(), web.StreamResponse()
    exchange.answering(response)
    await response.prepare(exchange.request)
    with contextlib.suppress(Rejection, ConnectionError):
        while piece:
            await response.write(piece)
            piece = await line.read()
    return response
