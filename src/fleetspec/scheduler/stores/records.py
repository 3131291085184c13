"""The records that pass between the daemon and the store worker."""

from typing import Literal

from fleetspec.contract.control import RefusalCode
from fleetspec.contract.record import Record
from fleetspec.scheduler.system.errors import OperationError

StoreType = Literal["postgres", "pgvector", "redis", "chroma", "command"]


class Store(Record, frozen=True, kw_only=True):
    """One store of one instance. A fork's or a drill's store differs only in `instance`."""

    name: str  # unique in its group, such as `memory`; results and errors use this name
    type: StoreType
    tenant: str
    instance: str  # the instance's fixed id, never its key
    url: str = ""  # has the operator's credentials, and never reaches a guest
    place: str = ""  # as the spec has it, with its placeholders; empty for the default
    capture: tuple[str, ...] = ()
    restore: tuple[str, ...] = ()
    fingerprint: tuple[str, ...] = ()
    erase: tuple[str, ...] = ()  # only a shared store, or an older record, lacks it

    def __repr__(self) -> str:
        return f"Store({self.name}, {self.type}, {self.instance})"


class Access(Record, frozen=True, kw_only=True):
    """The connection details that a guest gets for a store."""

    url: str  # with the instance's own user and password
    place: str  # the schema, the key prefix or the Chroma database
    asyncpg_url: str = ""  # the form of a PostgreSQL `url` that SQLAlchemy with asyncpg needs
    extension_schemas: tuple[str, ...] = ()  # the end of the search path in `url`

    def __repr__(self) -> str:
        return f"Access({self.place})"


class Captured(Record, frozen=True, kw_only=True):
    """A finished capture of one store. The caller seals and deletes the plaintext file."""

    path: str
    fingerprint: str  # independent of the instance, the order of rows and the physical layout
    version: str  # a label, such as `PostgreSQL 18.6 at 0/1A2B3C4: 2 tables, 1,000 rows`


class VectorColumn(Record, frozen=True, kw_only=True):
    name: str  # TABLE.COLUMN, or a Chroma collection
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


class StoreError(OperationError):
    """A store operation failed. The message names the store, and has no URL or password.

    The code `unavailable` means that a retry may succeed, `invalid` that the spec is wrong, and
    `damaged` that a capture is corrupt. `failed` covers the rest, such as a missing privilege.
    """

    def __init__(self, code: RefusalCode, store: str, message: str) -> None:
        super().__init__(code, f"{store}: {message}")
        self.store = store
        self.message = message
