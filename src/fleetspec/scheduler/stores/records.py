"""What the daemon and the store worker say to each other."""

from typing import Literal

from fleetspec.contract.control import RefusalCode
from fleetspec.contract.host import Record
from fleetspec.scheduler.system.refusal import Refused

StoreType = Literal["postgres", "pgvector", "redis", "command"]


class Store(Record, frozen=True, kw_only=True):
    """One store of one instance. With another `instance`, it is a fork's or a drill's."""

    name: str  # unique in its group, such as `memory`; it keys results and begins errors
    type: StoreType
    tenant: str
    instance: str  # the instance's fixed id, never its key
    url: str = ""  # the operator's
    place: str = ""  # the spec's `schema` or `prefix`, with its placeholders; empty for the default
    capture: tuple[str, ...] = ()
    restore: tuple[str, ...] = ()
    fingerprint: tuple[str, ...] = ()
    erase: tuple[str, ...] = ()  # only a shared store, or an older record, lacks it

    def __repr__(self) -> str:
        return f"Store({self.name}, {self.type}, {self.instance})"


class Access(Record, frozen=True, kw_only=True):
    """How the guest reaches a store."""

    url: str  # with the instance's own user and password
    host: str
    port: int
    place: str  # the schema or the key prefix
    asyncpg_url: str = ""  # the form of a PostgreSQL `url` that SQLAlchemy with asyncpg needs
    extension_schemas: tuple[str, ...] = ()  # the end of the search path in `url`

    def __repr__(self) -> str:
        return f"Access({self.host}, {self.port}, {self.place})"


class Captured(Record, frozen=True, kw_only=True):
    """One store's contents at a point, in a plaintext file that the caller seals and deletes."""

    path: str
    fingerprint: str  # the same whatever the instance, the order of rows or the physical layout
    version: str  # for people, such as `PostgreSQL 18.6 at 0/1A2B3C4: 2 tables, 1,000 rows`


class VectorColumn(Record, frozen=True, kw_only=True):
    name: str  # TABLE.COLUMN
    dimensions: tuple[int, ...]  # as declared, or else those of its rows
    metrics: tuple[str, ...]  # of its indexes: cosine, l2, inner_product, l1


class Change(Record, frozen=True, kw_only=True):
    """One difference. Its text is safe to print."""

    change: Literal["added", "removed", "changed"]
    kind: str  # row, key, tool, contents, or a kind of object such as table or index
    name: str
    detail: str = ""


class Tally(Record, frozen=True, kw_only=True):
    subject: str  # such as `rows of facts` or `keys`
    added: int = 0
    removed: int = 0
    changed: int = 0


class Difference(Record, frozen=True, kw_only=True):
    tallies: tuple[Tally, ...] = ()  # empty if nothing differs
    changes: tuple[Change, ...] = ()
    omitted: int = 0  # changes beyond the limit

    def lines(self) -> list[str]:
        signs = {"added": "+", "removed": "-", "changed": "~"}
        lines = [
            f"{t.subject}: {t.added} added, {t.removed} removed, {t.changed} changed"
            for t in self.tallies
        ]
        for c in self.changes:
            lines.append(f"{signs[c.change]} {c.kind} {c.name}{c.detail and ': '}{c.detail}")
        return lines + [f"and {self.omitted} more"] * bool(self.omitted)


class StoreError(Refused):
    """It names the store, and holds no URL or password.

    `unavailable` is worth trying again. `invalid` is a fault of the spec, `damaged` one of a
    capture, and `failed` anything else, such as a missing right or an object that is not carried.
    """

    def __init__(self, code: RefusalCode, store: str, message: str) -> None:
        super().__init__(code, f"{store}: {message}")
        self.store = store
        self.message = message
