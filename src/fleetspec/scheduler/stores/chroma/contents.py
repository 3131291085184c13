"""Reads a database's collections and records in a fixed order, and loads them again."""

import base64
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import msgspec

from fleetspec.scheduler.stores import archive
from fleetspec.scheduler.stores.chroma import numbers
from fleetspec.scheduler.stores.chroma.api import Api, Collection, Refused, TooLarge, parsed
from fleetspec.scheduler.stores.driver import DriverError

_IDS_PER_CALL = 20_000
_RECORDS_PER_CALL = 250
_BYTES_PER_CALL = 900_000  # nginx takes a megabyte by default


class Settings(msgspec.Struct, frozen=True, array_like=True):
    """A collection without its records."""

    name: str
    dimension: int | None
    metadata: dict[str, Any] | None
    configuration: dict[str, Any] | None
    schema: dict[str, Any] | None

    def matches(self, other: "Settings") -> bool:
        return numbers.same_value(msgspec.structs.asdict(self), msgspec.structs.asdict(other))


class Record(msgspec.Struct, frozen=True, array_like=True):
    id: str
    vector: bytes
    document: str | None
    uri: str | None
    metadata: dict[str, Any] | None

    def matches(self, other: "Record") -> bool:
        """Whether they differ only by Chroma's rounding."""
        return (
            (self.id, self.document, self.uri) == (other.id, other.document, other.uri)
            and numbers.same_value(self.metadata, other.metadata)
            and numbers.same_vector(self.vector, other.vector)
        )


class _Columns(msgspec.Struct):
    ids: list[str]
    embeddings: list[list[float | None]]
    documents: list[str | None]
    uris: list[str | None]
    metadatas: list[dict[str, Any] | None]


def canonical(item: Settings | Record) -> bytes:
    return msgspec.msgpack.encode(item, order="deterministic")


def count_in(
    fingerprint: archive.Fingerprint, name: str, items: Iterable[Settings | Record]
) -> None:
    fingerprint.add(name.encode(), map(canonical, items))


def settings_of(collection: Collection, name: str) -> Settings:
    """Chroma adds each new metadata key to the schema. Those with default indexes are omitted."""
    schema = parsed(collection.schema) or None
    if schema:
        defaults, keys = schema.get("defaults", {}), {}
        for key, indexes in schema.get("keys", {}).items():
            if own := {kind: each for kind, each in indexes.items() if each != defaults.get(kind)}:
                keys[key] = own
        schema = schema | {"keys": keys}
    metadata, configuration = parsed(collection.metadata), parsed(collection.configuration_json)
    return Settings(name, collection.dimension, metadata or None, configuration or None, schema)


async def records(api: Api, collection: Collection) -> AsyncIterator[list[Record]]:
    """Yields a collection's records in batches, ordered by id."""
    ids: list[str] = []
    while page := await api.ids(collection, _IDS_PER_CALL, len(ids)):
        ids += page
    ids.sort()
    start, size = 0, _RECORDS_PER_CALL
    while wanted := ids[start : start + size]:
        try:
            batch = await read(api, collection, wanted)
        except (TooLarge, Refused) as error:
            if not ((isinstance(error, TooLarge) or error.is_too_large) and (size := size // 2)):
                raise
            continue
        if [record.id for record in batch] != wanted:
            message = f"the collection {collection.name} changed while it was read; try again"
            raise DriverError("unavailable", message)
        yield batch
        start += size


async def read(api: Api, collection: Collection, ids: list[str]) -> list[Record]:
    query = {"ids": ids, "include": ["embeddings", "documents", "uris", "metadatas"]}
    columns = await api.ask(_Columns, "POST", api.path(collection, "get"), query)
    found = []
    for id, vector, document, uri, metadata in zip(*msgspec.structs.astuple(columns), strict=True):
        if None in vector:
            raise DriverError(
                "failed",
                f"the vector of {id[:100]!r} in the collection {collection.name} is not finite, so "
                "it could not be restored; update or delete that record",
            )
        found.append(Record(id, numbers.packed(vector), document, uri, metadata or None))
    return sorted(found, key=lambda record: record.id)


async def create(api: Api, settings: Settings, name: str) -> Collection:
    """The server takes a schema or a configuration, and a schema includes the other."""
    key, index = ("schema", settings.schema)
    if not index:
        key, index = "configuration", settings.configuration
    collection = await api.ask(Collection, "POST", api.collections_path, {"name": name, key: index})
    if settings.metadata:
        # At the creation, keys such as `hnsw:space` could override the index's settings.
        metadata = numbers.compensated(settings.metadata, readings=1)
        await api.call("PUT", api.path(collection), {"new_metadata": metadata})
    return collection


async def fix_dimension(api: Api, collection: Collection, dimension: int) -> None:
    """Gives an empty collection its dimension, which only a record can set."""
    await add(api, collection, [Record("0", bytes(4 * dimension), None, None, None)])
    await api.empty(collection)


async def add(api: Api, collection: Collection, batch: list[Record]) -> None:
    for part in _parts(batch):
        content = {
            "ids": [record.id for record in part],
            "embeddings": [base64.b64encode(record.vector).decode() for record in part],
            "documents": [record.document for record in part],
            "uris": [record.uri for record in part],
            # The server parses a record again when it reads its own log.
            "metadatas": [numbers.compensated(record.metadata, readings=2) for record in part],
        }
        await api.call("POST", api.path(collection, "add"), content)


def _parts(batch: list[Record]) -> Iterator[list[Record]]:
    part: list[Record] = []
    total = 0
    for record in batch:
        size = len(msgspec.json.encode(record))
        if part and total + size > _BYTES_PER_CALL:
            yield part
            part, total = [], 0
        part.append(record)
        total += size
    if part:
        yield part
