"""The calls of `host prune-stores`, which finds data in stores that no instance owns."""

from fleetspec.contract.record import Record


class Stranger(Record, frozen=True, kw_only=True):
    """An instance of this fleet that has a login in a store, and that the answering host lacks."""

    id: str
    tenant: str
    woken_on: str  # the fingerprint of the name of the host that last woke it


class Search(Record, frozen=True, kw_only=True):
    storage_id: str
    units: tuple[str, ...]  # those that the host owns
    strangers: tuple[Stranger, ...]


class Ids(Record, frozen=True, kw_only=True):
    ids: tuple[str, ...]
