"""A connection to Redis or Valkey that returns replies without converting them."""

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
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.system.errors import UNTRUSTED

_MIN_VERSION = 7
_FORBIDDEN = re.compile(r"^unknown (sub)?command|not (allowed|supported)", re.IGNORECASE)

Word = str | bytes | int


class Session:
    def __init__(self, connection: redis.asyncio.Connection) -> None:
        self._connection = connection
        self.version = ""

    async def call(self, *words: Word) -> Any:
        return (await self.call_all([words]))[0]

    async def call_all(self, commands: Sequence[Iterable[Word]]) -> list[Any]:
        """Pipelines the commands. If there are several, an error leaves the session unusable."""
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

    async def call_optional(self, *words: Word) -> None:
        """Runs a command that only some servers support, and ignores an error reply."""
        with contextlib.suppress(exceptions.ResponseError):
            await self.call(*words)

    async def scan(self, prefix: str) -> AsyncIterator[list[bytes]]:
        """Yields batches of the keys with this prefix. A key may appear twice."""
        cursor, pattern = None, glob(prefix)
        while cursor != b"0":
            cursor, keys = await self.call("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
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
        _client_url(store),
        protocol=2,
        retry=Retry(NoBackoff(), 0),
        socket_timeout=None,
        socket_connect_timeout=None,
    )
    connection = pool.make_connection()  # type: ignore[no-untyped-call]
    try:
        session = Session(connection)
        report = (await session.call("INFO", "server")).decode(errors="replace")
        info = dict(re.findall(r"(\w+):(.*)\r", report))
        if int(info["redis_version"].partition(".")[0]) < _MIN_VERSION:
            message = f"the server is older than Redis {_MIN_VERSION}; upgrade it"
            raise DriverError("invalid", message)
        if info.get("redis_mode", info.get("server_mode")) != "standalone":
            message = "the server is a cluster's node or a sentinel; name a primary"
            raise DriverError("invalid", message)
        valkey = info.get("valkey_version")
        session.version = f"Valkey {valkey}" if valkey else f"Redis {info['redis_version']}"
        yield session
    finally:
        await connection.disconnect(nowait=True)


def _client_url(store: Store) -> str:
    """Returns the URL without `sslmode`, which redis-py does not know."""
    mode, given = naming.tls(store).mode, store_urls.parameters(store.url)
    given.pop("sslmode", None)
    if mode == "prefer":
        given.setdefault("ssl_cert_reqs", "none")
    return urlsplit(store.url.strip())._replace(query=urlencode(given)).geturl()


def translate_error(error: Exception) -> DriverError | None:
    detail = str(error).rstrip(".")
    if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError):
        message = f"Redis: {detail}; check the `url` and its rights in docs/stores.md"
        return DriverError("failed", message)
    if "CERTIFICATE_VERIFY_FAILED" in detail:
        return DriverError("unavailable", f"Redis: {UNTRUSTED}")
    transient = exceptions.ConnectionError | exceptions.TimeoutError | exceptions.ReadOnlyError
    if isinstance(error, transient) or detail.startswith("BUSY "):
        return DriverError("unavailable", f"Redis: {detail}; check that it runs, and try again")
    if "payload version" in detail:
        return DriverError(
            "failed",
            "the server does not read the capture's format; restore on the same kind of server, "
            "of the same version or a later one",
        )
    if isinstance(error, exceptions.RedisError):
        return DriverError("failed", f"Redis: {detail}")
    return None
