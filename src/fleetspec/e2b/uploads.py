"""E2B's uploads: one file as the body, or several as a form, and either may be in gzip."""

import posixpath
import zlib
from collections.abc import AsyncIterable, AsyncIterator

import aiohttp
import msgspec
from aiohttp import hdrs, web

from fleetspec.api.workspace import streams
from fleetspec.api.workspace.guest import Workspace
from fleetspec.contract.workspace import PIECE_BYTES, Entry
from fleetspec.e2b import errors, filesystem
from fleetspec.relay.forwarding import Exchange
from fleetspec.relay.rejections import Rejection

_METADATA_HEADER = "x-metadata-"


async def receive(exchange: Exchange, place: Workspace) -> web.Response:
    request = exchange.request
    named = ((name.lower(), value) for name, value in request.headers.items())
    attributes = {
        filesystem.METADATA_PREFIX + name.removeprefix(_METADATA_HEADER): value
        for name, value in named
        if name.startswith(_METADATA_HEADER)
    }
    if not all(value.isascii() for value in attributes.values()):
        raise Rejection("invalid", "a file's metadata must be ASCII")
    written = [
        _describe(await place.upload(pieces, path=path, mode=None, attributes=attributes))
        async for path, pieces in _files(request)
    ]
    response = web.Response(body=msgspec.json.encode(written), content_type="application/json")
    exchange.answering(response)
    return response


async def _files(request: web.BaseRequest) -> AsyncIterator[tuple[str, AsyncIterable[bytes]]]:
    path, encoding = request.query.get("path"), request.headers.get(hdrs.CONTENT_ENCODING)
    is_form = request.content_type == "multipart/form-data"
    if encoding and (is_form or encoding != "gzip"):
        raise errors.unsupported("that Content-Encoding", "send gzip as an octet stream")
    if not is_form:
        pieces = streams.pieces_of(request.content)
        yield _required(path), _decompressed(pieces) if encoding else pieces
        return
    try:
        with streams.reading():
            async for part in await request.multipart():
                if isinstance(part, aiohttp.BodyPartReader) and part.name == "file":
                    yield _required(path or _name_of(part)), _pieces_of(part)
    except (ValueError, AssertionError, RuntimeError):
        raise Rejection("invalid", "the form is not valid") from None


def _name_of(part: aiohttp.BodyPartReader) -> str | None:
    """aiohttp's own `filename` drops the first slash of a path."""
    disposition = part.headers.get(hdrs.CONTENT_DISPOSITION, "")
    name = part.filename
    return f"/{name}" if name and 'filename="/' in disposition and name[0] != "/" else name


async def _pieces_of(part: aiohttp.BodyPartReader) -> AsyncIterator[bytes]:
    try:
        with streams.reading():
            while not part.at_eof():
                yield await part.read_chunk(PIECE_BYTES)
    except (ValueError, AssertionError):
        raise Rejection("invalid", "the form broke off") from None


async def _decompressed(pieces: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """A piece at a time, since a few bytes of gzip can stand for a great many."""
    inflater = zlib.decompressobj(wbits=31)
    try:
        async for piece in pieces:
            yield inflater.decompress(piece, PIECE_BYTES)
            while more := inflater.decompress(inflater.unconsumed_tail, PIECE_BYTES):
                yield more
            if inflater.unused_data:
                break
    except zlib.error:
        raise Rejection("invalid", "the body is not valid gzip") from None
    if not inflater.eof or inflater.unused_data:
        raise Rejection("invalid", "the body is not one whole gzip stream")


def _required(path: str | None) -> str:
    if not path:
        raise Rejection("invalid", "the file has no path")
    return path.encode(errors="replace").decode()


def _describe(entry: Entry) -> dict[str, object]:
    name, own = posixpath.basename(entry.path), filesystem.metadata(entry)
    return {"name": name, "type": "file", "path": entry.path, **({"metadata": own} if own else {})}
