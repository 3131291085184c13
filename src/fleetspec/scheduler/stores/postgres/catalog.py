"""Reads the definitions in an instance's schemas, in an order that can make them again.

Everything that PostgreSQL records as depending on a schema is carried, or is refused by name.
"""

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fleetspec.contract.host import Record
from fleetspec.scheduler.stores.driver import Fault
from fleetspec.scheduler.stores.naming import quoted
from fleetspec.scheduler.stores.postgres.objects import QUERY
from fleetspec.scheduler.stores.postgres.sessions import Session

MOST_OBJECTS = 5000

# Dependencies decide the order, and this breaks ties, for those that a function's body hides.
_BEFORE_ROWS = ("type", "function", "domain constraint", "sequence", "table", "view")
_AFTER_ROWS = (
    *("not null", "identity", "default", "constraint", "index", "part", "trigger"),
    "materialized view",
)
_KINDS = _BEFORE_ROWS + _AFTER_ROWS
_RELATIONS, _TRIGGERS = 1259, 2620  # the oids of pg_class and pg_trigger

_DEPENDENCIES = """
WITH RECURSIVE reached(classid, objid) AS (
  SELECT 'pg_namespace'::regclass::oid, oid FROM pg_namespace WHERE nspname = ANY($1)
  UNION SELECT d.classid, d.objid
  FROM pg_depend d JOIN reached r ON (refclassid, refobjid) = (r.classid, r.objid)
)
SELECT classid, objid, refclassid, refobjid, deptype::text
FROM reached JOIN pg_depend USING (classid, objid)
"""
_TEMPORARY = r"(pg_identify_object(classid, objid, 0)).identity ~ '\mpg_(toast_)?temp(_\d+)?\.'"
_DESCRIPTIONS = f"""
SELECT pg_describe_object(classid, objid, 0) FROM unnest($1::oid[], $2::oid[]) o(classid, objid)
WHERE NOT {_TEMPORARY}
"""
_GRANTS = """
SELECT DISTINCT format('the grant on schema %I to %s', nspname,
  CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
FROM pg_namespace, aclexplode(nspacl) WHERE nspname = ANY($1) AND grantee <> nspowner
"""
_LARGE_OBJECTS = """
SELECT 'large object ' || objid FROM pg_shdepend
WHERE refclassid = 'pg_authid'::regclass AND refobjid = quote_ident(current_user)::regrole
  AND classid = 'pg_largeobject'::regclass AND deptype = 'o' LIMIT 3
"""
_OUTSIDERS = f"""
WITH RECURSIVE member(classid, objid) AS (
  SELECT 'pg_namespace'::regclass::oid, oid FROM pg_namespace WHERE nspname = ANY($1)
  UNION SELECT d.classid, d.objid
  FROM pg_depend d JOIN member m ON (refclassid, refobjid) = (m.classid, m.objid)
  WHERE (deptype <> 'n' OR refclassid = 'pg_namespace'::regclass OR d.classid = 'pg_cast'::regclass)
    AND d.classid NOT IN ('pg_publication_rel'::regclass, 'pg_publication_namespace'::regclass)
), outsider AS MATERIALIZED (
  SELECT d.classid, d.objid
  FROM pg_depend d JOIN member m ON (refclassid, refobjid) = (m.classid, m.objid)
  EXCEPT SELECT * FROM member
)
SELECT pg_describe_object(classid, objid, 0) FROM outsider WHERE NOT {_TEMPORARY}
"""
_TABLES = """
SELECT relname::text, array_remove(array_agg(attname::text ORDER BY attnum), NULL),
  coalesce(array_agg(attname::text ORDER BY attnum) FILTER (WHERE attnum = ANY(conkey)), '{}'),
  coalesce(max(cardinality(conkey)), 0)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
LEFT JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
LEFT JOIN pg_constraint ON conrelid = c.oid AND contype = 'p'
WHERE nspname = $1 AND relkind = 'r' GROUP BY relname ORDER BY relname
"""

_Id = tuple[int, int]


class Definition(Record, frozen=True, kw_only=True):
    kind: str
    name: str
    sql: str
    shape: str
    rank: int  # its place among the definitions of all the schemas that were captured together
    after_rows: bool


class Table(Record, frozen=True, kw_only=True):
    name: str
    columns: tuple[str, ...]  # without generated ones
    key: tuple[str, ...]


class Contents(Record, frozen=True, kw_only=True):
    definitions: tuple[Definition, ...]
    tables: tuple[Table, ...]
    positions: tuple[tuple[str, int, bool], ...]  # each sequence's arguments for setval


class _Object(NamedTuple):
    schema: str
    kind: str
    name: str
    shape: str
    sql: str | None


def search_path(schema: str, schemas: Sequence[str], extension_schemas: Sequence[str] = ()) -> str:
    """Returns a SET statement. `read` omits the extension schemas, to keep fingerprints stable."""
    path = dict.fromkeys([schema, *schemas, "public", *extension_schemas])
    return f"SET search_path = {', '.join(map(quoted, path))}"


async def read(session: Session, schemas: Sequence[str]) -> dict[str, Contents]:
    objects: dict[_Id, _Object] = {}
    for schema in schemas:
        await session.execute(search_path(schema, schemas))
        for catalog, id, *fields in await session.fetch(QUERY, schema):
            objects[catalog, id] = _Object(schema, *fields)
    if len(objects) > MOST_OBJECTS:
        raise Fault("failed", f"it has more than {MOST_OBJECTS:,} objects; drop some")
    await session.execute("SET search_path = ''")
    needs, strangers = _graph(objects, await session.fetch(_DEPENDENCIES, schemas))
    refused = [f"{o.kind} {o.name}" for o in objects.values() if o.sql is None]
    if strangers:
        refused += await _column(session, _DESCRIPTIONS, *zip(*strangers, strict=True))
    refused += await _column(session, _GRANTS, schemas)
    _refuse(refused)
    prefixes = dict(
        await session.fetch("SELECT s, quote_ident(s) FROM unnest($1::text[]) s", schemas)
    )
    _refuse(_hidden(objects, needs, prefixes))
    ordered = _ordered(objects, needs)
    return {s: await _contents(session, s, [d for at, d in ordered if at == s]) for s in schemas}


async def refuse_large_objects(session: Session) -> None:
    """They are in no schema."""
    _refuse(await _column(session, _LARGE_OBJECTS))


async def refuse_outsiders(session: Session, schemas: Sequence[str]) -> None:
    """Replacing a schema would drop all that others built on it."""
    await session.execute("SET search_path = ''")
    if found := await _column(session, _OUTSIDERS, schemas):
        raise Fault("failed", f"a restore would drop {_listed(found)}; remove that first")


async def _column(session: Session, query: str, *arguments: object) -> list[str]:
    return [row[0] for row in await session.fetch(query, *arguments)]


def _listed(names: Iterable[str]) -> str:
    names = sorted(set(names))
    return "; ".join(names[:8]) + f"; and {len(names) - 8} more" * (len(names) > 8)


def _refuse(names: Sequence[str]) -> None:
    if names:
        raise Fault(
            "failed",
            f"a capture cannot carry {_listed(names)}. Remove that, or use a `command` store",
        )


def _graph(
    objects: dict[_Id, _Object], rows: Sequence[tuple[int, int, int, int, str]]
) -> tuple[dict[_Id, set[_Id]], set[_Id]]:
    """What each object needs, and the objects that `QUERY` does not know."""
    edges = [((row[0], row[1]), (row[2], row[3]), row[4]) for row in rows]
    wholes = {a: b for a, b, how in edges if how == "i" and a not in objects and a != b}
    # The index of a TOAST table.
    wholes |= {
        a: b for a, b, how in edges if how == "a" and b in wholes and a[0] == b[0] == _RELATIONS
    }

    def whole(id: _Id) -> _Id:
        while id in wholes:  # such as from an array type, to a row type, to its table
            id = wholes[id]
        return id

    needs: dict[_Id, set[_Id]] = {id: set() for id in objects}
    strangers = set()
    for part, needed, how in edges:
        id, needed = whole(part), whole(needed)
        if id not in objects:
            strangers.add(id)
        elif needed in objects and needed != id and not (how in "PS" and part != id):
            if how == "P" and id[0] != _TRIGGERS and objects[id].kind != "part":
                id, needed = needed, id  # a parent's index adopts those that its partitions have
            needs[id].add(needed)
    return needs, strangers


def _hidden(
    objects: dict[_Id, _Object], needs: dict[_Id, set[_Id]], prefixes: dict[str, str]
) -> list[str]:
    """SQL that has to name a schema would reach the live one from a stage or a fork."""
    found = []
    for id, user in objects.items():
        sql = (user.sql or "").partition("; COMMENT ON ")[0]
        if user.kind == "function":
            sql = sql.partition("\nAS $")[0]
        for used in (objects[needed] for needed in needs[id]):
            name = used.name.rpartition("(")[0] if used.kind == "function" else used.name
            if f"{prefixes[used.schema]}.{name}" in sql:
                found.append(
                    f"{user.kind} {user.name}, which uses {used.kind} {used.name} while a "
                    "built-in or another schema's object has the same name"
                )
    return found


def _ordered(
    objects: dict[_Id, _Object], needs: dict[_Id, set[_Id]]
) -> list[tuple[str, Definition]]:
    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        names = [f"{objects[id].kind} {objects[id].name}" for id in error.args[1][1:]]
        _refuse([f"{' and '.join(sorted(names))}, which depend on each other"])
    ready: list[tuple[int, str, _Id]] = []
    late: dict[_Id, bool] = defaultdict(bool)
    ordered: list[tuple[str, Definition]] = []
    while sorter.is_active():
        for id in sorter.get_ready():
            heapq.heappush(ready, (_KINDS.index(objects[id].kind), objects[id].name, id))
        id = heapq.heappop(ready)[-1]
        sorter.done(id)
        schema, kind, name, shape, sql = objects[id]
        late[id] = kind in _AFTER_ROWS or any(late[needed] for needed in needs[id])
        if late[id] and kind == "table":
            _refuse([f"table {name}, whose columns depend on a constraint or a materialized view"])
        definition = Definition(
            kind=kind, name=name, sql=sql or "", shape=shape, rank=len(ordered), after_rows=late[id]
        )
        ordered.append((schema, definition))
    return ordered


async def _contents(session: Session, schema: str, definitions: list[Definition]) -> Contents:
    tables = [
        Table(name=name, columns=tuple(columns), key=tuple(key) if len(key) == width else ())
        for name, columns, key, width in await session.fetch(_TABLES, schema)
    ]
    sequences = [d.name for d in definitions if d.kind in ("sequence", "identity")]
    reads = (
        f"SELECT {n}, last_value, is_called FROM {quoted(schema)}.{name}"
        for n, name in enumerate(sequences)
    )
    rows = await session.fetch(" UNION ALL ".join(reads)) if sequences else []
    positions = tuple((sequences[n], value, called) for n, value, called in rows)
    return Contents(definitions=tuple(definitions), tables=tuple(tables), positions=positions)
