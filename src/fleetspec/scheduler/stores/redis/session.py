"""A connection to Redis or Valkey, with answers as the server gives them."""

import contextlib
import re
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any
from urllib.parse import urlencode, urlsplit

import redis.asyncio
from redis import exceptions
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from fleetspec.contract import store_urls
from fleetspec.scheduler.stores import naming, probe
from fleetspec.scheduler.stores.driver import Fault
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.system.refusal import UNTRUSTED

_OLDEST = 7
_FORBIDDEN = re.compile(r"^unknown (sub)?command|not (allowed|supported)", re.IGNORECASE)

Word = str | bytes | int


class Session:
    def __init__(self, connection: redis.asyncio.Connection) -> None:
        self._connection = connection
        self.version = ""

    async def call(self, *words: Word) -> Any:
        return (await self.call_all([words]))[0]

    async def call_all(self, commands: Sequence[Iterable[Word]]) -> list[Any]:
        """In one round trip. After an error, the session is only usable if it had one command."""
        await self._connection.send_packed_command(self._connection.pack_commands(commands))
        return [await self._connection.read_response() for _ in commands]

    async def acl(self, *words: Word) -> Any:
        """Runs an ACL subcommand, and raises `Unsafe` if the server forbids it."""
        try:
            return await self.call("ACL", *words)
        except exceptions.ResponseError as error:
            if isinstance(error, exceptions.NoPermissionError) or _FORBIDDEN.search(str(error)):
                raise probe.Unsafe(probe.NO_ACL) from None
            raise

    async def try_to(self, *words: Word) -> None:
        """For what only some servers are set up to do."""
        with contextlib.suppress(exceptions.ResponseError):
            await self.call(*words)

    async def scan(self, prefix: str) -> AsyncIterator[list[bytes]]:
        """A key may come twice."""
        cursor = None
        while cursor != b"0":
            cursor, keys = await self.call(
                "SCAN", cursor or 0, "MATCH", glob(prefix), "COUNT", 1000
            )
            if keys:
                yield keys

    async def delete(self, prefix: str) -> None:
        async for keys in self.scan(prefix):
            await self.call("UNLINK", *keys)


def glob(prefix: str) -> str:
    return re.sub(r"[][*?\\]", r"\\\g<0>", prefix) + "*"


@contextlib.asynccontextmanager
async def connected(store: Store) -> AsyncIterator[Session]:
    pool = redis.asyncio.ConnectionPool.from_url(
        _for_library(store),
        protocol=2,
        retry=Retry(NoBackoff(), 0),
        socket_timeout=None,
        socket_connect_timeout=None,
    )
    connection = pool.make_connection()  # type: ignore[no-untyped-call]
    try:
        session = Session(connection)
        info = dict(
            re.findall(
                r"(\w+):(.*)\r", (await session.call("INFO", "server")).decode(errors="replace")
            )
        )
        if int(info["redis_version"].partition(".")[0]) < _OLDEST:
            raise Fault("invalid", f"the server is older than Redis {_OLDEST}; upgrade it")
        if info.get("redis_mode", info.get("server_mode")) != "standalone":
            raise Fault("invalid", "the server is a cluster's node or a sentinel; name a primary")
        valkey = info.get("valkey_version")
        session.version = f"Valkey {valkey}" if valkey else f"Redis {info['redis_version']}"
        yield session
    finally:
        await connection.disconnect(nowait=True)


def _for_library(store: Store) -> str:
    """The URL without `sslmode`, which the library does not know."""
    mode, given = naming.tls(store).mode, store_urls.parameters(store.url)
    given.pop("sslmode", None)
    if mode == "prefer":
        given.setdefault("ssl_cert_reqs", "none")
    return urlsplit(store.url.strip())._replace(query=urlencode(given)).geturl()


def explain(error: Exception) -> Fault | None:
    said = str(error).rstrip(".")
    if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError):
        return Fault("failed", f"Redis: {said}; check the `url` and its rights in docs/stores.md")
    if "CERTIFICATE_VERIFY_FAILED" in said:
        return Fault("unavailable", f"Redis: {UNTRUSTED}")
    passing = exceptions.ConnectionError | exceptions.TimeoutError | exceptions.ReadOnlyError
    if isinstance(error, passing) or said.startswith("BUSY "):
        return Fault("unavailable", f"Redis: {said}; check that it runs, and try again")
    if "payload version" in said:
        return Fault(
            "failed",
            "the server does not read the capture's format; restore on the same kind of server, "
            "of the same version or a later one",
        )
    return Fault("failed", f"Redis: {said}") if isinstance(error, exceptions.RedisError) else None
