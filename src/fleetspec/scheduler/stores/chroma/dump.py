"""Writes and compares a database's capture: each collection's settings, and then its records."""

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from fleetspec.contract.wording import counted
from fleetspec.scheduler.stores import archive, comparing
from fleetspec.scheduler.stores.chroma import contents, logins, numbers
from fleetspec.scheduler.stores.chroma.api import Api
from fleetspec.scheduler.stores.chroma.contents import Record, Settings
from fleetspec.scheduler.stores.records import Captured, Difference

FAMILY = "chroma"

_SETTINGS, _RECORDS = b"C", b"R"
_SHOWN_NUMBERS = 3

_Key = tuple[str, ...]  # a collection's name, and then a record's id


class Point:
    """Chroma has no snapshot, so the copy is made during the pause, while writes are held."""

    def __init__(self, api: Api, path: Path | None) -> None:
        self._api, self._path = api, path
        self._copied: dict[str, Captured] = {}

    async def fix(self, settle: float) -> None:
        api, fingerprint, count = self._api, archive.Fingerprint(), 0
        login = await logins.read(api)
        live = [each for each in await api.collections() if not each.is_hidden]
        with archive.Writer(self._path, FAMILY) as writer:
            for collection in live:
                settings = contents.settings_of(collection, collection.name)
                writer.add(_SETTINGS, msgspec.msgpack.encode(settings))
                contents.count_in(fingerprint, collection.name, [settings])
                async for batch in contents.records(api, collection):
                    writer.add(_RECORDS, msgspec.msgpack.encode(batch))
                    contents.count_in(fingerprint, collection.name, batch)
                    count += len(batch)
            found = str(fingerprint)
            if found == login.loaded_fingerprint:
                found = login.captured_fingerprint
            version = f"Chroma: {counted(len(live), 'collection')}, {counted(count, 'record')}"
            self._copied[api.store.name] = writer.finish(found, count, version)

    async def copy(self) -> dict[str, Captured]:
        return self._copied


def frames(path: Path) -> Iterator[Settings | list[Record]]:
    for tag, payload in archive.frames(path):
        if tag == _SETTINGS:
            yield msgspec.msgpack.decode(payload, type=Settings)
        else:
            yield msgspec.msgpack.decode(payload, type=list[Record])


def diff(before: Path, after: Path, limit: int) -> Difference:
    archive.summary(after, FAMILY)
    count = archive.summary(before, FAMILY).entries
    return comparing.compare(
        lambda: (_entry(*item) for item in _items(before)),
        lambda: (_entry(*item) for item in _unrounded(before, after)),
        count,
        limit,
    )


def _items(path: Path) -> Iterator[tuple[_Key, Any]]:
    """Yields a capture's settings and records, ordered by key."""
    name = ""
    for frame in frames(path):
        if isinstance(frame, Settings):
            name = frame.name
            yield (name,), frame
        else:
            yield from (((name, record.id), record) for record in frame)


def _unrounded(before: Path, after: Path) -> Iterator[tuple[_Key, Any]]:
    """Yields the later items, with the earlier one for each that a restore has only rounded."""
    earlier = _items(before)
    old = next(earlier, None)
    for key, item in _items(after):
        while old and old[0] < key:
            old = next(earlier, None)
        was = old[1] if old and old[0] == key else None
        if was and was.matches(item):
            item = was
        elif isinstance(was, Record) and numbers.same_vector(was.vector, item.vector):
            item = msgspec.structs.replace(item, vector=was.vector)
        yield key, item


def _entry(key: _Key, item: Settings | Record) -> comparing.Entry:
    value, show = contents.canonical(item), functools.partial(_show, key, item)
    if isinstance(item, Settings):
        return comparing.Entry("collections", "collection", key[0].encode(), value, show)
    return comparing.Entry(f"records of {key[0]}", "record", key[1].encode(), value, show)


def _show(key: _Key, item: Settings | Record) -> tuple[str, dict[str, str]]:
    fields = {
        name: value
        if isinstance(value, str)
        else msgspec.json.encode(value, order="sorted").decode()
        for name, value in msgspec.structs.asdict(item).items()
        if value is not None and name not in ("name", "id", "vector")
    }
    if isinstance(item, Record):
        first = numbers.unpacked(item.vector[: 4 * _SHOWN_NUMBERS])
        shown = ", ".join(f"{number:.4g}" for number in first)
        if len(item.vector) > 4 * _SHOWN_NUMBERS:
            shown += f", ... #{hashlib.sha256(item.vector).hexdigest()[:6]}"
        fields["vector"] = f"[{shown}]"
    return " ".join(key), fields
