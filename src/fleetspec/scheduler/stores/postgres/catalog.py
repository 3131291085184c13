"""Reads the definitions in an instance's schemas, in an order in which they can be recreated.

Every object that depends on a schema is either captured or named in an error.
"""

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fleetspec.contract.record import Record
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.naming import quoted
from fleetspec.scheduler.stores.postgres.objects import QUERY
from fleetspec.scheduler.stores.postgres.sessions import Session

MAX_OBJECTS = 5000

# Recorded dependencies decide the order. Kinds break ties, since function bodies record none.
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
_EXTERNAL_DEPENDENTS = f"""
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
    rank: int  # its position among the definitions of all the schemas that were captured together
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
    if len(objects) > MAX_OBJECTS:
        raise DriverError("failed", f"it has more than {MAX_OBJECTS:,} objects; drop some")
    await session.execute("SET search_path = ''")
    needs, unsupported = _dependency_graph(objects, await session.fetch(_DEPENDENCIES, schemas))
    refused = [f"{o.kind} {o.name}" for o in objects.values() if o.sql is None]
    if unsupported:
        refused += await _column(session, _DESCRIPTIONS, *zip(*unsupported, strict=True))
    refused += await _column(session, _GRANTS, schemas)
    _refuse(refused)
    prefixes = dict(
        await session.fetch("SELECT s, quote_ident(s) FROM unnest($1::text[]) s", schemas)
    )
    _refuse(_shadowed(objects, needs, prefixes))
    ordered = _ordered(objects, needs)
    return {s: await _contents(session, s, [d for at, d in ordered if at == s]) for s in schemas}


async def refuse_large_objects(session: Session) -> None:
    """Fails if the agent owns large objects, which belong to no schema and are not captured."""
    _refuse(await _column(session, _LARGE_OBJECTS))


async def refuse_external_dependents(session: Session, schemas: Sequence[str]) -> None:
    """Fails if objects elsewhere depend on the schemas, because a restore would drop them."""
    await session.execute("SET search_path = ''")
    if found := await _column(session, _EXTERNAL_DEPENDENTS, schemas):
        raise DriverError("failed", f"a restore would drop {_listed(found)}; remove that first")


async def _column(session: Session, query: str, *arguments: object) -> list[str]:
    return [row[0] for row in await session.fetch(query, *arguments)]


def _listed(names: Iterable[str]) -> str:
    names = sorted(set(names))
    return "; ".join(names[:8]) + f"; and {len(names) - 8} more" * (len(names) > 8)


def _refuse(names: Sequence[str]) -> None:
    if names:
        message = f"a capture cannot carry {_listed(names)}. Remove that, or use a `command` store"
        raise DriverError("failed", message)


def _dependency_graph(
    objects: dict[_Id, _Object], rows: Sequence[tuple[int, int, int, int, str]]
) -> tuple[dict[_Id, set[_Id]], set[_Id]]:
    """Returns each object's dependencies, and the dependent objects that `QUERY` did not list."""
    edges = [((row[0], row[1]), (row[2], row[3]), row[4]) for row in rows]
    owners = {a: b for a, b, how in edges if how == "i" and a not in objects and a != b}
    # The index of a TOAST table counts as part of that table.
    owners |= {
        a: b for a, b, how in edges if how == "a" and b in owners and a[0] == b[0] == _RELATIONS
    }

    def owner(id: _Id) -> _Id:
        while id in owners:  # For example, an array type leads to a row type and then its table.
            id = owners[id]
        return id

    needs: dict[_Id, set[_Id]] = {id: set() for id in objects}
    unsupported = set()
    for part, needed, how in edges:
        id, needed = owner(part), owner(needed)
        if id not in objects:
            unsupported.add(id)
        elif needed in objects and needed != id and not (how in "PS" and part != id):
            if how == "P" and id[0] != _TRIGGERS and objects[id].kind != "part":
                id, needed = needed, id  # a parent's index adopts those that its partitions have
            needs[id].add(needed)
    return needs, unsupported


def _shadowed(
    objects: dict[_Id, _Object], needs: dict[_Id, set[_Id]], prefixes: dict[str, str]
) -> list[str]:
    """Finds definitions that must name their schema, and so would use the live one from a fork."""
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
