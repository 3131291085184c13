"""Calls Chroma's HTTP API as the operator, for the driver and for the proxy."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

import aiohttp
import msgspec

from fleetspec.contract import store_urls
from fleetspec.contract.control import RefusalCode
from fleetspec.scheduler.stores import naming, probe
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.system.errors import harmless

T = TypeVar("T")

MAX_REPLY_BYTES = 128 << 20
DELETED = f"{naming.STAGING}deleted_"  # the prefix of collections that an agent has deleted
DENIED = "the server refused the operator's login; correct the `url`"

_COLLECTIONS_PER_CALL = 100
_IDS_PER_CALL = 500
_NULL = msgspec.Raw(b"null")


class Refused(DriverError):
    """The server answered with an error."""

    def __init__(self, status: int, body: bytes) -> None:
        try:
            cause = harmless(msgspec.json.decode(body, type=_Error).message, 400)
        except ValueError:
            cause = ""  # The page of a proxy in front of the server.
        self.is_missing = status == 404 and bool(cause)
        self.is_taken, self.is_too_large = status == 409, status == 413
        if status in (401, 403):
            super().__init__("failed", DENIED)
        elif self.is_too_large:
            message = "a request is too large for the server or its proxy; raise their limit"
            super().__init__("failed", message)
        else:
            code: RefusalCode = "unavailable" if status >= 500 or status == 429 else "failed"
            message = f"the server answered with status {status}: {cause or 'see its log'}"
            super().__init__(code, message)


class TooLarge(DriverError):
    def __init__(self, limit: int) -> None:
        message = f"a record or a collection's settings exceed {limit >> 20} MiB; delete it"
        super().__init__("failed", message)


class _Error(msgspec.Struct):
    message: str


class _Ids(msgspec.Struct):
    ids: list[str]


class Collection(msgspec.Struct):
    """A guest can make its settings large, so they stay text until `parsed` is called."""

    id: str
    name: str
    database: str
    dimension: int | None = None
    metadata: msgspec.Raw = _NULL
    configuration_json: msgspec.Raw = _NULL
    schema: msgspec.Raw = _NULL

    @property
    def is_hidden(self) -> bool:
        """It is staged or deleted, so it is no part of the instance's data."""
        return self.name.startswith(naming.STAGING)


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=120),
        auto_decompress=False,
    )


def translate_error(error: Exception) -> DriverError | None:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return DriverError("invalid", probe.untrusted(error.certificate_error))  # type: ignore[arg-type]
    if isinstance(error, aiohttp.ClientError):
        cause = getattr(error, "strerror", None) or type(error).__name__
        return unreachable(cause)
    return None


def unreachable(cause: str) -> DriverError:
    return DriverError("unavailable", f"Chroma is out of reach ({cause}); check it, and try again")


class Api:
    def __init__(
        self, session: aiohttp.ClientSession, store: Store, limit: int = MAX_REPLY_BYTES
    ) -> None:
        """`limit` bounds each reply that is read into memory."""
        server, tls = naming.server(store), naming.tls(store)
        host = f"[{server.host}]" if ":" in server.host else server.host
        self.store, self.database = store, naming.place(store)
        self.collections_path = f"{probe.CHROMA_DATABASES}/{self.database}/collections"
        self._session, self._limit = session, limit
        self._origin = f"{server.scheme}://{host}:{server.port}"
        self._tls = probe.tls_context(*tls) if tls.mode == "verify-full" else False
        self._headers = probe.chroma_headers(*store_urls.login(store.url))
        self._headers |= {"Content-Type": "application/json", "Accept-Encoding": "identity"}

    def request(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.request(
            method,
            self._origin + path,
            data=body,
            headers={**self._headers, **(headers or {})},
            ssl=self._tls,
            allow_redirects=False,
        )

    async def call(self, method: str, path: str, content: object = None) -> bytes:
        body = None if content is None else msgspec.json.encode(content)
        async with self.request(method, path, body) as response:
            reply = bytearray()
            async for piece in response.content.iter_any():
                reply += piece
                if len(reply) > self._limit:
                    raise TooLarge(self._limit)
        if response.status >= 300:
            raise Refused(response.status, bytes(reply))
        return bytes(reply)

    async def ask(self, kind: type[T], method: str, path: str, content: object = None) -> T:
        return decoded(await self.call(method, path, content), kind)

    async def find(self, path: str) -> Collection | None:
        try:
            return await self.ask(Collection, "GET", path)
        except Refused as error:
            if error.is_missing:
                return None
            raise

    async def create_database(self, name: str) -> None:
        try:
            await self.call("POST", probe.CHROMA_DATABASES, {"name": name})
        except Refused as error:
            if not error.is_taken:
                raise

    async def listing(self, of: str = "") -> AsyncIterator[tuple[Collection, msgspec.Raw]]:
        """Yields each collection of the database, even a hidden one, with the server's own text.

        `of` is the path of another database's collections.
        """
        offset, size = 0, _COLLECTIONS_PER_CALL
        while True:
            path = f"{of or self.collections_path}?limit={size}&offset={offset}"
            try:
                page = await self.ask(list[msgspec.Raw], "GET", path)
            except TooLarge:
                if not (size := size // 2):
                    raise
                continue
            for text in page:
                yield decoded(text, Collection), text
            if len(page) < size:
                return
            offset += size

    async def collections(self) -> list[Collection]:
        return sorted([each async for each, _ in self.listing()], key=lambda each: each.name)

    def path(self, collection: Collection, action: str = "") -> str:
        return f"{self.collections_path}/{collection.id}{action and '/'}{action}"

    async def ids(self, collection: Collection, limit: int, offset: int = 0) -> list[str]:
        query = {"include": [], "limit": limit, "offset": offset}
        return (await self.ask(_Ids, "POST", self.path(collection, "get"), query)).ids

    async def rename(self, collection: Collection, name: str) -> None:
        await self.call("PUT", self.path(collection), {"new_name": name})

    async def empty(self, collection: Collection) -> None:
        size = _IDS_PER_CALL
        while True:
            try:
                if not (ids := await self.ids(collection, size)):
                    return
                await self.call("POST", self.path(collection, "delete"), {"ids": ids})
            except (TooLarge, Refused) as error:
                # Long ids can exceed what one call may carry.
                is_size = isinstance(error, TooLarge) or error.is_too_large
                if not (is_size and (size := size // 2)):
                    raise

    async def remove(self, collection: Collection) -> None:
        """Nothing may write to the collection meanwhile, or its lists could outlive it."""
        await self.empty(collection)
        await self.call("DELETE", f"{self.collections_path}/{collection.name}")


def parsed(settings: msgspec.Raw) -> dict[str, Any]:
    return msgspec.json.decode(settings, type=dict[str, Any] | None) or {}


def decoded(text: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except ValueError:
        raise DriverError("failed", probe.NOT_CHROMA) from None
