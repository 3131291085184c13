"""A proxy on loopback that lets only one user log in to a store.

A drill runs a checkpoint's memory, which holds the live instance's password. The drill can connect
only to these proxies, which refuse the live instance's user. The drill's connection stays inside
the host and has no TLS. The proxy's connection to the server uses the store's TLS mode.
"""

import asyncio
import contextlib
import logging
import shlex
import struct
from asyncio import StreamReader, StreamWriter
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from fleetspec.scheduler.stores import naming, probe
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.system.errors import describe

log = logging.getLogger(__name__)

_DENIED = "a drill may log in only with the credentials that it was given"
_CHUNK = 2**16
_MAX_LOGIN_BYTES = 10_000  # bytes, as in PostgreSQL
_MAX_LOGIN_WORDS = 16
_ENCRYPTION_REQUESTS = (probe.SSL_REQUEST[4:], struct.pack("!I", 80877104))


@contextlib.asynccontextmanager
async def serving(store: Store) -> AsyncIterator[int]:
    """Runs the proxy and yields its port. Leaving the block closes every connection."""
    sessions: set[asyncio.Task[None]] = set()

    def accept(reader: StreamReader, writer: StreamWriter) -> None:
        session = asyncio.create_task(_serve(store, reader, writer))
        sessions.add(session)
        session.add_done_callback(sessions.discard)

    listener = await asyncio.start_server(accept, "127.0.0.1", 0)
    try:
        yield listener.sockets[0].getsockname()[1]
    finally:
        listener.close()
        for session in sessions:
            session.cancel()
        await asyncio.gather(*sessions, return_exceptions=True)


async def _serve(store: Store, reader: StreamReader, writer: StreamWriter) -> None:
    try:
        with contextlib.closing(writer):
            await (_redis if store.type == "redis" else _postgres)(store, reader, writer)
    except (EOFError, ValueError, ConnectionResetError, BrokenPipeError):
        pass  # One end hung up, or the guest does not speak the protocol.
    except (OSError, probe.Unsafe) as error:
        log.warning("a drill cannot reach the store %s: %s", store.name, describe(error))


@contextlib.asynccontextmanager
async def _upstream(store: Store) -> AsyncIterator[tuple[StreamReader, StreamWriter]]:
    endpoint = naming.endpoint(store)
    context = await asyncio.to_thread(probe.tls_context, endpoint.mode, endpoint.authorities)
    reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
    with contextlib.closing(writer):
        secure = endpoint.mode != "disable"
        if secure and store.type != "redis":
            writer.write(probe.SSL_REQUEST)
            secure = await reader.read(_CHUNK) == b"S"
            if not secure and endpoint.mode == "verify-full":
                raise probe.Unsafe(probe.NO_TLS)
        if secure:
            await writer.start_tls(context, server_hostname=endpoint.host)
        yield reader, writer


async def _postgres(store: Store, reader: StreamReader, writer: StreamWriter) -> None:
    """A session keeps the user of its first message, so only that message is examined."""
    while (startup := await _read_message(reader)) in _ENCRYPTION_REQUESTS:
        writer.write(b"N")
        await writer.drain()
    words = startup[4:].split(b"\0")
    users = [value for key, value in zip(words[::2], words[1::2], strict=False) if key == b"user"]
    # Any other version is a request to cancel a statement, which could be the live instance's.
    if startup[:2] != b"\0\3" or users != [naming.user(store).encode()]:
        writer.write(b"E" + _length_prefixed(f"SFATAL\0C28000\0M{_DENIED}\0\0".encode()))
        return
    async with _upstream(store) as (answers, server):
        server.write(_length_prefixed(startup))
        kind, offer = await answers.readexactly(1), await _read_message(answers)
        # A client that has no TLS of its own refuses an offer of channel binding.
        writer.write(kind + _length_prefixed(offer.replace(b"SCRAM-SHA-256-PLUS\0", b"")))
        await _until_one_ends(_copy(reader, server), _copy(answers, writer))


async def _read_message(reader: StreamReader) -> bytes:
    size = int.from_bytes(await reader.readexactly(4))
    if size > _MAX_LOGIN_BYTES:
        raise ValueError("the message is too long")
    return await reader.readexactly(size - 4)


def _length_prefixed(body: bytes) -> bytes:
    return struct.pack("!I", len(body) + 4) + body


async def _redis(store: Store, reader: StreamReader, writer: StreamWriter) -> None:
    """A session can change its user at any time, so each command is examined."""

    async def pass_commands(server: StreamWriter) -> None:
        while await _pass_command(naming.user(store).encode(), reader, server):
            await server.drain()
        writer.write(f"-WRONGPASS {_DENIED}\r\n".encode())

    async with _upstream(store) as (answers, server):
        await _until_one_ends(pass_commands(server), _copy(answers, writer))


async def _pass_command(user: bytes, reader: StreamReader, server: StreamWriter) -> bool:
    """Forwards one command, or returns False if it logs in as another user.

    The command is re-encoded, so that the server cannot parse it differently than the proxy did.
    """
    line, unread = await reader.readuntil(), 0
    if line.startswith(b"*"):
        words, unread = [await _word(reader)], int(line[1:]) - 1
    else:
        words = [word.encode("latin-1") for word in shlex.split(line.decode("latin-1"))]
    if words and _keyword(words[0]) in (b"AUTH", b"HELLO"):
        if unread > _MAX_LOGIN_WORDS:
            return False
        words, unread = words + [await _word(reader) for _ in range(unread)], 0
        logins = (words[n + 1 : n + 3] for n, w in enumerate(words) if _keyword(w) == b"AUTH")
        if any(login[:-1] != [user] for login in logins):
            return False
    if unread < 0:
        raise ValueError("the command has no words")
    server.write(b"*%d\r\n" % (len(words) + unread))
    server.write(b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words))
    for _ in range(unread):
        left = await _length(reader)
        server.write(b"$%d\r\n" % left)
        left += 2
        while left:
            server.write(data := await reader.readexactly(min(left, _CHUNK)))
            left -= len(data)
            await server.drain()
    return True


def _keyword(word: bytes) -> bytes:
    """Normalizes a keyword as the server does, which ignores case and stops at a NUL byte."""
    return word.partition(b"\0")[0].upper()


async def _length(reader: StreamReader) -> int:
    if (length := int((await reader.readuntil())[1:])) < 0:
        raise ValueError("the length is negative")
    return length


async def _word(reader: StreamReader) -> bytes:
    if (length := await _length(reader)) > _MAX_LOGIN_BYTES:
        raise ValueError("the word is too long")
    return (await reader.readexactly(length + 2))[:-2]


async def _copy(reader: StreamReader, writer: StreamWriter) -> None:
    while data := await reader.read(_CHUNK):
        writer.write(data)
        await writer.drain()


async def _until_one_ends(*directions: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(direction) for direction in directions]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
