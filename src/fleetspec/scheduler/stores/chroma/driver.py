"""The Chroma driver. A restore loads hidden collections, and renames them over the live ones."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from fleetspec.contract import store_urls
from fleetspec.scheduler.stores import archive, naming, probe
from fleetspec.scheduler.stores.chroma import api as chroma
from fleetspec.scheduler.stores.chroma import contents, dump, logins
from fleetspec.scheduler.stores.chroma.api import Api, Collection, Refused
from fleetspec.scheduler.stores.chroma.contents import Settings
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.records import Store, VectorColumn
from fleetspec.scheduler.system.errors import harmless

FAMILY = dump.FAMILY
diff = dump.diff

_METRICS = {"ip": "inner_product"}
# Trying logins leaves lines in the server's log.
_RECHECK_SECONDS = 3600
_passed_until: dict[str, float] = {}


class Driver:
    def __init__(self, stores: Sequence[Store]) -> None:
        (self._store,) = stores

    def translate_error(self, error: Exception) -> DriverError | None:
        return chroma.translate_error(error)

    async def grant(self, password: str, keep_sessions: bool, mark: str) -> None:
        """There are no sessions to keep, as the proxy checks the password of each request."""
        await _require_isolation(self._store)
        async with _connected(self._store) as api:
            await api.create_database(api.database)
            await logins.change(api, password_hash=logins.hashed(password), mark=mark)

    async def erase(self) -> None:
        async with _connected(self._store) as api:
            await logins.delete(api)
            if naming.is_shared(self._store):
                return
            for collection in await api.collections():
                await api.remove(collection)
            try:
                await api.call("DELETE", f"{probe.CHROMA_DATABASES}/{api.database}")
            except Refused as error:
                if not error.is_missing:
                    raise

    @contextlib.asynccontextmanager
    async def point(self, files: Mapping[str, Path]) -> AsyncIterator[dump.Point]:
        async with _connected(self._store) as api:
            await logins.read(api)  # A server that is down then fails before the pause.
            yield dump.Point(api, files.get(self._store.name))

    async def stage(self, captures: Mapping[str, Path], token: str) -> None:
        async with _connected(self._store) as api:
            if (await logins.read(api)).switched != token:
                await _stage(api, captures[self._store.name], token)

    async def switch(self, captures: Mapping[str, Path], token: str) -> None:
        capture = captures[self._store.name]
        async with _connected(self._store) as api:
            if (await logins.read(api)).switched == token:
                return
            names = {
                _staged(frame.name): frame.name
                for frame in dump.frames(capture)
                if isinstance(frame, Settings)
            }
            if names.keys() - {each.name for each in await api.collections()}:
                await logins.change(api, staged="")
            loaded = await _stage(api, capture, token)
            # The stage is spent from here on, so a switch that is cut short loads it again.
            await logins.change(api, password_hash="", staged="", switched="")
            found = await api.collections()
            for collection in (each for each in found if each.name not in names):
                await api.remove(collection)
            for collection in (each for each in found if each.name in names):
                await api.rename(collection, names[collection.name])
            captured = archive.summary(capture, FAMILY).fingerprint
            await logins.change(
                api, switched=token, loaded_fingerprint=loaded, captured_fingerprint=captured
            )

    async def discard(self) -> None:
        async with _connected(self._store) as api:
            await _discard(api)


async def marks(store: Store) -> dict[str, str]:
    async with _connected(store) as api:
        return await logins.marks(api)


async def vector_columns(store: Store) -> list[VectorColumn]:
    async with _connected(store) as api:
        return [_column(each) for each in await api.collections() if not each.is_hidden]


def _column(collection: Collection) -> VectorColumn:
    indexes = chroma.parsed(collection.configuration_json).values()
    spaces = [index["space"] for index in indexes if isinstance(index, dict) and "space" in index]
    return VectorColumn(
        name=f"the collection {harmless(collection.name)}",
        dimensions=(collection.dimension,) if collection.dimension else (),
        metrics=tuple(harmless(_METRICS.get(space, space)) for space in spaces),
    )


@contextlib.asynccontextmanager
async def _connected(store: Store) -> AsyncIterator[Api]:
    async with chroma.new_session() as session:
        yield Api(session, store)


async def _require_isolation(store: Store) -> None:
    if time.monotonic() >= _passed_until.get(store.url, 0):
        login = store_urls.login(store.url)
        try:
            await asyncio.to_thread(probe.require_chroma, naming.endpoint(store), *login)
        except probe.Denied:
            raise DriverError("failed", chroma.DENIED) from None
        except OSError as error:
            raise chroma.unreachable(error.strerror or type(error).__name__) from None
        _passed_until[store.url] = time.monotonic() + _RECHECK_SECONDS


def _staged(name: str) -> str:
    return naming.STAGING + logins.hashed(name)


async def _discard(api: Api) -> None:
    """Collections that the agent has deleted are left, as it may be running."""
    if (await logins.read(api)).staged:
        await logins.change(api, staged="")
    for collection in await api.collections():
        if collection.is_hidden and not collection.name.startswith(chroma.DELETED):
            await api.remove(collection)


async def _stage(api: Api, capture: Path, token: str) -> str:
    """Loads the capture unless it is staged already, and returns the fingerprint of the copy."""
    if (login := await logins.read(api)).staged == token:
        return login.staged_fingerprint
    await _require_isolation(api.store)
    await api.create_database(api.database)
    await _discard(api)
    loaded: dict[str, tuple[Settings, Collection]] = {}
    fingerprint = archive.Fingerprint()
    for frame in dump.frames(capture):
        if isinstance(frame, Settings):
            name, collection = frame.name, await contents.create(api, frame, _staged(frame.name))
            loaded[name] = frame, collection
            continue
        await contents.add(api, collection, frame)
        found = await contents.read(api, collection, [record.id for record in frame])
        if len(found) != len(frame) or not all(map(contents.Record.matches, frame, found)):
            raise _differs(name)
        contents.count_in(fingerprint, name, found)
    for name, (settings, collection) in loaded.items():
        if settings.dimension and not await api.ids(collection, 1):
            await contents.fix_dimension(api, collection, settings.dimension)
        now = await api.ask(Collection, "GET", f"{api.collections_path}/{collection.name}")
        if not settings.matches(staged := contents.settings_of(now, name)):
            raise _differs(name)
        contents.count_in(fingerprint, name, [staged])
    await logins.change(api, staged=token, staged_fingerprint=str(fingerprint))
    return str(fingerprint)


def _differs(name: str) -> DriverError:
    return DriverError(
        "damaged",
        f"what was loaded differs from the capture in the collection {name}; check that the "
        "server is of the capture's version, and that nothing else deletes collections on it",
    )
