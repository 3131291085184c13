"""Sends a file as the reply to a control request."""

import asyncio
import os
from pathlib import Path

from aiohttp import web

from fleetspec.scheduler.system import files


async def send(request: web.Request, path: Path) -> web.StreamResponse:
    """Unlike a FileResponse, this has sent the file when it returns, so it may then be deleted."""
    with path.open("rb") as file:
        response = web.StreamResponse()
        response.content_length = os.fstat(file.fileno()).st_size
        await response.prepare(request)
        while piece := await asyncio.to_thread(file.read, files.CHUNK):
            await response.write(piece)
    return response
