"""The proxy on loopback through which one VM reaches its own Chroma database, and nothing else.

It passes on only the routes that it knows, and builds each path itself. Records are streamed and
never parsed. Each connection serves one request, so no client keeps one that a sleep has reset.
"""

import asyncio
import base64
import contextlib
import logging
import re
import socket
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from fleetspec.scheduler.stores import naming, probe
from fleetspec.scheduler.stores.chroma import api as chroma
from fleetspec.scheduler.stores.chroma import logins
from fleetspec.scheduler.stores.chroma.api import Api, Collection, Refused
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.records import Store, StoreError
from fleetspec.scheduler.stores.writes import Write, Writes

# A guest must not fill the host's log with malformed requests.
_silent = logging.Logger(__name__, logging.CRITICAL + 1)

_MAX_REQUESTS = 8  # at once; others wait
_MAX_SETTINGS_BYTES = 1 << 20
_MAX_LISTING_BYTES = 8 << 20
_PIECE_BYTES = 1 << 16
_CLOSING_SECONDS = 30
# By then, no write that was admitted before a deletion can still be on its way.
_KEEP_DELETED_SECONDS = 300

_TENANT, _DEFAULT_DATABASE = "default_tenant", "default_database"
_PLAIN = (
    "/api/v2/heartbeat",
    "/api/v2/healthcheck",
    "/api/v2/version",
    "/api/v2/pre-flight-checks",
)
_IN_DATABASE = re.compile(rf"{probe.CHROMA_DATABASES}/([^/]+)(.*)")
_ID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]*"
_CREATION_KEYS = {"name", "metadata", "configuration", "schema", "get_or_create"}
_CHANGE_KEYS = {"new_name", "new_metadata", "new_configuration"}
# The names by which Chroma's clients know each error.
_ERRORS = {
    400: "InvalidArgumentError",
    401: "AuthError",
    403: "AuthorizationError",
    404: "NotFoundError",
}


class _Rejected(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Proxy:
    def __init__(
        self, store: Store, writes: Writes, spawn: Callable[[Coroutine[Any, Any, None]], object]
    ) -> None:
        """It listens at once. `store` may be replaced, and applies from the next request."""
        self.store = store
        self._writes = writes
        self._turns = asyncio.Semaphore(_MAX_REQUESTS)
        self._closed = asyncio.Event()
        listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = listener.getsockname()[1]
        spawn(self._serve(listener))

    def close(self) -> None:
        self._closed.set()

    async def _serve(self, listener: socket.socket) -> None:
        async with chroma.new_session() as self._session:
            server = web.Server(
                self._handle, access_log=None, logger=_silent, auto_decompress=False
            )
            loop = asyncio.get_running_loop()
            with contextlib.closing(await loop.create_server(server, sock=listener)):
                await self._closed.wait()
            server.pre_shutdown()
            await server.shutdown(_CLOSING_SECONDS)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        store, path = self.store, request.rel_url.raw_path
        is_query = request.method == "POST" and path.endswith(("/get", "/query"))
        is_read = request.method == "GET" or is_query
        try:
            with contextlib.ExitStack() as stack:
                write = None if is_read else stack.enter_context(self._writes.begun(store))
                async with self._turns:
                    return await self._answer(store, request, write)
        except _Rejected as rejected:
            return _error(rejected.status, str(rejected))

    async def _answer(
        self, store: Store, request: web.BaseRequest, write: Write | None
    ) -> web.StreamResponse:
        try:
            api = Api(self._session, store, _MAX_LISTING_BYTES)
            return await _Call(api, request, self._writes, write).answer()
        except (DriverError, StoreError, probe.Unsafe) as error:
            raise _Rejected(502, f"the store {store.name}: {error}") from None
        except (aiohttp.ClientError, TimeoutError):
            # The error's own text names the server, which is in the operator's secret.
            raise _Rejected(503, f"the store {store.name} is out of reach; try again") from None


class _Call:
    """One request of the guest."""

    def __init__(
        self, api: Api, request: web.BaseRequest, writes: Writes, write: Write | None
    ) -> None:
        self._api, self._request, self._writes, self._write = api, request, writes, write

    async def answer(self) -> web.StreamResponse:
        await self._require_login()
        method, path = self._request.method, self._request.rel_url.raw_path
        database = self._api.database
        if found := _IN_DATABASE.fullmatch(path):
            if found[1] not in (database, _DEFAULT_DATABASE):
                raise _Rejected(403, f"this agent may use only the database {database}")
            return await self._in_database(f"{method} {found[2]}")
        if method == "GET":
            if path in _PLAIN:
                return await self._forward(path)
            if path == "/api/v2/auth/identity":
                user = naming.user(self._api.store)
                return _json({"user_id": user, "tenant": _TENANT, "databases": [database]})
            if path == f"/api/v2/tenants/{_TENANT}":
                return _json({"name": _TENANT})
            if path == probe.CHROMA_DATABASES:
                own = await self._api.call("GET", f"{path}/{database}")
                return _json(self._page([msgspec.Raw(own)]))
        raise self._forbidden()

    async def _in_database(self, route: str) -> web.StreamResponse:
        api, collections = self._api, self._api.collections_path
        if route == "GET ":
            return await self._forward(f"{probe.CHROMA_DATABASES}/{api.database}")
        if route == "GET /collections":
            return _json(self._page(await self._listing()))
        if route == "GET /collections_count":
            return _json(len(await self._listing()))
        if route == "POST /collections":
            settings = await self._settings(_CREATION_KEYS, "name")
            await self._admit()
            return await self._forward(collections, settings)
        if found := re.fullmatch(rf"GET /collections/by-id/({_ID})", route):
            await self._own(found[1])
            return await self._forward(f"{collections}/by-id/{found[1]}")
        if found := re.fullmatch(rf"GET /collections/({_NAME})", route):
            await self._named(found[1])
            return await self._forward(f"{collections}/{found[1]}")
        if found := re.fullmatch(rf"DELETE /collections/({_NAME})", route):
            await self._admit()
            await _delete(api, await self._named(found[1]))
            return _json({})
        if found := re.fullmatch(rf"PUT /collections/({_ID})", route):
            settings = await self._settings(_CHANGE_KEYS, "new_name")
            await self._admit()
            return await self._forward(api.path(await self._own(found[1])), settings)
        if found := re.fullmatch(rf"GET /collections/({_ID})/count", route):
            return await self._forward(api.path(await self._own(found[1]), "count"))
        actions = "add|update|upsert|delete|get|query"
        if found := re.fullmatch(rf"POST /collections/({_ID})/({actions})", route):
            return await self._records(await self._own(found[1]), found[2])
        raise self._forbidden()

    def _forbidden(self) -> _Rejected:
        message = f"this agent may use only the collections of the database {self._api.database}"
        return _Rejected(403, f"{message}, without forks, searches or functions")

    async def _require_login(self) -> None:
        if not (await logins.read(self._api)).admits(_password(self._request)):
            variable = f"FLEETSPEC_{self._api.store.name.upper()}_URL"
            message = f"the password is wrong or revoked; connect with the current {variable}"
            raise _Rejected(401, message)

    async def _admit(self) -> None:
        """A write may have taken any time to arrive, so its password is checked again."""
        assert self._write
        await self._writes.admit(self._write)
        await self._require_login()

    async def _own(self, id: str) -> Collection:
        return await self._visible(f"by-id/{id}", id)

    async def _named(self, name: str) -> Collection:
        return await self._visible(name, name)

    async def _visible(self, path: str, wanted: str) -> Collection:
        found = await self._api.find(f"{self._api.collections_path}/{path}")
        if found is None or found.is_hidden or found.database != self._api.database:
            raise _Rejected(404, f"Collection [{wanted}] does not exist")
        return found

    async def _listing(self) -> list[msgspec.Raw]:
        texts, size = [], 0
        async for collection, text in self._api.listing():
            if not collection.is_hidden:
                texts.append(text.copy())
                size += len(text)
            if size > _MAX_LISTING_BYTES:
                raise _Rejected(400, "the collections are too many to list; get them by name")
        return texts

    def _page(self, items: list[msgspec.Raw]) -> list[msgspec.Raw]:
        query = self._request.query
        offset, limit = query.get("offset", "0"), query.get("limit", str(len(items)))
        if not all(re.fullmatch("[0-9]{1,10}", number) for number in (offset, limit)):
            raise _Rejected(400, "`limit` and `offset` must be whole numbers")
        return items[int(offset) :][: int(limit)]

    async def _settings(self, keys: set[str], name_key: str) -> bytes:
        """The body is encoded again, so that the server cannot read another name in it."""
        body = bytearray()
        async for piece in self._request.content.iter_chunked(_PIECE_BYTES):
            body += piece
            if len(body) > _MAX_SETTINGS_BYTES:
                raise _Rejected(400, "a collection's settings exceed 1 MiB; shorten its metadata")
        try:
            fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
            name = msgspec.json.decode(fields.get(name_key, b"null"), type=str | None)
        except (ValueError, RecursionError):
            raise _Rejected(400, f"send a JSON object whose `{name_key}` is text") from None
        if fields.keys() - keys:
            raise _Rejected(400, f"the only keys allowed here are {', '.join(sorted(keys))}")
        if name and name.startswith(naming.STAGING):
            raise _Rejected(400, f"names that start with {naming.STAGING} are reserved")
        return msgspec.json.encode(fields)

    async def _records(self, collection: Collection, action: str) -> web.StreamResponse:
        failures: list[Exception] = []

        async def pieces() -> AsyncIterator[bytes]:
            """The server acts only on a whole body, so a write waits before its last piece."""
            last = b""
            async for piece in self._request.content.iter_chunked(_PIECE_BYTES):
                if last:
                    yield last
                last = piece
            if self._write:
                try:
                    await self._admit()
                    await self._own(collection.id)
                except (_Rejected, DriverError) as error:
                    failures.append(error)
                    raise
            yield last

        length = self._request.content_length
        headers = {} if length is None else {"Content-Length": str(length)}
        try:
            return await self._forward(self._api.path(collection, action), pieces(), headers)
        except aiohttp.ClientError:
            if failures:
                raise failures[0] from None
            raise

    async def _forward(
        self, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> web.StreamResponse:
        async with self._api.request(self._request.method, path, body, headers) as reply:
            is_chromas = reply.content_type == "application/json" or reply.status in (400, 422)
            if reply.status in (401, 403) or (reply.status >= 300 and not is_chromas):
                raise Refused(reply.status, b"")
            if self._write:
                # The server has finished, so a guest that reads slowly must not hold up a capture.
                self._write.is_sent = False
            response = web.StreamResponse(status=reply.status)
            response.content_type, response.content_length = (
                reply.content_type,
                reply.content_length,
            )
            response.force_close()
            try:
                await response.prepare(self._request)
                async for piece in reply.content.iter_chunked(_PIECE_BYTES):
                    await response.write(piece)
            except (aiohttp.ClientError, OSError):
                if transport := self._request.transport:
                    transport.abort()  # A reply that was cut short must not look whole.
            return response


async def _delete(api: Api, collection: Collection) -> None:
    """Hides and empties a collection. A later deletion, restore or erasure removes it.

    If it were removed now, a write that is still on its way could leave its lists behind.
    """
    now = int(time.time())
    await api.rename(collection, f"{chroma.DELETED}{now}_{collection.id}")
    await api.empty(collection)
    expired = [
        each
        async for each, _ in api.listing()
        if (found := re.match(rf"{chroma.DELETED}([0-9]+)_", each.name))
        and int(found[1]) < now - _KEEP_DELETED_SECONDS
    ]
    for each in expired:
        with contextlib.suppress(Refused):  # Another request may be removing it too.
            await api.remove(each)


def _password(request: web.BaseRequest) -> str:
    """Clients send it from the URL, as a bearer token, or in Chroma's own header."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).decode().partition(":")[2]
    return value or request.headers.get("X-Chroma-Token", "")


def _json(content: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    response = web.Response(status=status, body=body, content_type="application/json")
    response.force_close()
    return response


def _error(status: int, message: str) -> web.Response:
    return _json({"error": _ERRORS.get(status, "InternalError"), "message": message}, status)
