"""Writes, loads and compares a schema's capture: its definitions, then rows as COPY text."""

import functools
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from fleetspec.contract.wording import counted
from fleetspec.scheduler.stores import archive, comparing
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.postgres import catalog, sessions
from fleetspec.scheduler.stores.postgres.catalog import Contents, Definition, Table
from fleetspec.scheduler.stores.postgres.sessions import Session
from fleetspec.scheduler.stores.records import Captured, Difference

FAMILY = "postgres"

_CONTENTS, _TABLE, _ROWS = b"C", b"T", b"R"
_UNNAMED = ("part", "not null")  # Only some server versions generate names for these kinds.


async def write(
    session: Session, schema: str, contents: Contents, path: Path | None, version: str = ""
) -> Captured:
    fingerprint, count = archive.Fingerprint(), 0

    async def take(table: str, data: bytes) -> None:
        """Records one chunk of COPY output, which always consists of whole rows."""
        nonlocal count
        rows = bytes(data).split(b"\n")[:-1]
        if len(data) > archive.MAX_VALUE_BYTES and max(map(len, rows)) > archive.MAX_VALUE_BYTES:
            limit = archive.MAX_VALUE_BYTES >> 20
            raise DriverError("failed", f"a row of {table} is larger than {limit} MiB; split it")
        writer.add(_ROWS, data)
        fingerprint.add(f"rows {table}".encode(), rows)
        count += len(rows)

    with archive.Writer(path, FAMILY) as writer:
        writer.add(_CONTENTS, msgspec.json.encode(contents))
        named = (d for d in contents.definitions if d.kind not in _UNNAMED)
        fingerprint.add(b"objects", (f"{d.kind}\0{d.name}\0{d.shape}".encode() for d in named))
        for table in contents.tables:
            writer.add(_TABLE, msgspec.json.encode(table))
            output = functools.partial(take, table.name)
            await session.copy_from_table(table.name, schema_name=schema, output=output)
        size = f"{counted(len(contents.tables), 'table')}, {counted(count, 'row')}"
        return writer.finish(str(fingerprint), count, f"{version}: {size}")


async def load(
    session: Session, captures: Mapping[str, Path], extension_schemas: Sequence[str]
) -> None:
    """Loads the captures into empty schemas and verifies them. The caller commits."""
    schemas = list(captures)
    # Loading runs the agent's functions, whose bodies may use extensions by unqualified names.
    set_path = {s: catalog.search_path(s, schemas, extension_schemas) for s in schemas}
    contents = {schema: _contents(path) for schema, path in captures.items()}
    definitions = sorted(
        ((schema, d) for schema in schemas for d in contents[schema].definitions if d.sql),
        key=lambda pair: pair[1].rank,
    )
    await _define(session, set_path, (pair for pair in definitions if not pair[1].after_rows))
    for schema, path in captures.items():
        await session.execute(set_path[schema])
        for table, chunks in _tables(path):
            await session.copy_to_table(table.name, schema_name=schema, source=_streamed(chunks))
    await _define(session, set_path, (pair for pair in definitions if pair[1].after_rows))
    loaded = await catalog.read(session, schemas)
    for schema, path in captures.items():
        await session.execute(catalog.search_path(schema, schemas))
        await session.executemany(
            "SELECT pg_catalog.setval($1::text::regclass, $2, $3)", contents[schema].positions
        )
        found = await write(session, schema, loaded[schema], None)
        if found.fingerprint != archive.summary(path, FAMILY).fingerprint:
            message = "what was loaded differs from the capture; choose another checkpoint"
            raise DriverError("damaged", message)


async def _define(
    session: Session, set_path: Mapping[str, str], definitions: Iterable[tuple[str, Definition]]
) -> None:
    for schema, definition in definitions:
        try:
            await session.execute(f"{set_path[schema]}; {definition.sql}")
        except sessions.ServerError as error:
            failure = sessions.translate_error(error)
            assert failure
            message = f"making {definition.kind} {definition.name}: {failure}"
            raise DriverError(failure.code, message) from None


async def _streamed(chunks: Iterable[bytes]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk


def _contents(path: Path) -> Contents:
    return msgspec.json.decode(next(archive.frames(path))[1], type=Contents)


def _tables(path: Path) -> Iterator[tuple[Table, Iterator[bytes]]]:
    def labelled() -> Iterator[tuple[Table, bytes]]:
        for tag, payload in archive.frames(path):
            if tag == _TABLE:
                table = msgspec.json.decode(payload, type=Table)
            elif tag == _ROWS:
                yield table, payload

    for table, pairs in itertools.groupby(labelled(), key=lambda pair: pair[0]):
        yield table, (payload for _, payload in pairs)


def diff(before: Path, after: Path, limit: int) -> Difference:
    archive.summary(after, FAMILY)
    count = archive.summary(before, FAMILY).entries
    return comparing.compare(lambda: _entries(before), lambda: _entries(after), count, limit)


def _entries(path: Path) -> Iterator[comparing.Entry]:
    for d in _contents(path).definitions:
        if d.kind != "part":
            key, show = f"{d.kind} {d.name}".encode(), functools.partial(_show_definition, d)
            yield comparing.Entry("definitions", d.kind, key, d.sql.encode(), show)
    for table, chunks in _tables(path):
        subject = f"rows of {table.name}"
        places = [table.columns.index(column) for column in table.key]
        for row in (row for chunk in chunks for row in chunk.split(b"\n")[:-1]):
            values = row.split(b"\t")
            key = b"\t".join(values[place] for place in places) if places else row
            show = functools.partial(_show_row, table, values)
            yield comparing.Entry(subject, "row", key, row, show)


def _show_definition(definition: Definition) -> tuple[str, dict[str, str]]:
    return definition.name, {"": " ".join(definition.sql.split())}


def _show_row(table: Table, values: list[bytes]) -> tuple[str, dict[str, str]]:
    texts = ("NULL" if value == b"\\N" else value.decode(errors="replace") for value in values)
    fields = dict(zip(table.columns, texts, strict=False))
    key = ", ".join(f"{column}={fields.pop(column)}" for column in table.key)
    return f"{table.name} ({key})" if key else table.name, fields
