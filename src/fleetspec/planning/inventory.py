"""The instances that a host stores, read from their files.

The files give the same answer whether the scheduler is old, new or stopped. Reading them takes one
more command, so only a plan that changes the release does it.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from fleetspec.contract.control import InstanceInfo, SnapshotInfo, State
from fleetspec.contract.record import Record
from fleetspec.planning.hostsurvey import HostSurvey
from fleetspec.spec.fleet import instance_name
from fleetspec.ssh.connection import Result
from fleetspec.ssh.errors import HostError, printable

_SECONDS = 900


class StoredInstance(InstanceInfo, frozen=True, kw_only=True):
    last_used: float
    key_id: str  # of the tenant's key that wraps its own; empty if that file is damaged
    snapshots: tuple[SnapshotInfo, ...] = ()


class _Row(Record, frozen=True, kw_only=True):
    tenant: str
    agent: str
    key: str
    state: State
    since: float
    used: float = 0.0
    forked_from: str | None = None  # an id
    quarantined: bool = False


class _Entry(Record, frozen=True, kw_only=True):
    id: str
    row: _Row | None
    key_id: str
    snapshots: tuple[SnapshotInfo, ...]


def read(
    target: HostSurvey, agents: Iterable[str], run: Callable[..., Result]
) -> list[StoredInstance]:
    """List every instance, with the snapshots of those of `agents`."""
    if "python3" not in target.observed.packages:
        message = "its storage has instances, which cannot be listed without Python"
        raise HostError(target.name, f"{message}; run `apt-get install python3` there")
    source = Path(__file__).with_name("inventory_script.py").read_text()
    command = ["python3", "-IS", "-c", source, target.host.storage.path]
    result = run(command, stdin=" ".join(agents).encode(), timeout=_SECONDS)
    if result.status:
        cause = printable(result.stderr).rpartition("\n")[2] or f"exit status {result.status}"
        raise HostError(target.name, f"its instances cannot be listed: {cause}")
    try:
        entries = msgspec.json.Decoder(_Entry).decode_lines(result.stdout)
    except ValueError as error:
        message = f"an instance's files are damaged ({error}); see `fleetspec snapshot verify`"
        raise HostError(target.name, message) from None
    return _instances(target, entries)


def _instances(target: HostSurvey, entries: list[_Entry]) -> list[StoredInstance]:
    listed = target.observed.instances or []
    rows = _rows_of(listed) | {entry.id: entry.row for entry in entries if entry.row}
    names = {id_: instance_name(f"{row.tenant}/{row.agent}", row.key) for id_, row in rows.items()}
    found = (
        StoredInstance(
            id=entry.id,
            name=names[entry.id],
            tenant=row.tenant,
            agent=row.agent,
            key=row.key,
            host=target.name,
            state=row.state,
            forked_from=names.get(row.forked_from, row.forked_from) if row.forked_from else None,
            quarantined=row.quarantined,
            last_used=row.used or row.since,
            key_id=entry.key_id,
            snapshots=entry.snapshots,
        )
        for entry in entries
        if (row := rows.get(entry.id))
    )
    return sorted(found, key=lambda instance: instance.name)


def _rows_of(listed: list[InstanceInfo]) -> dict[str, _Row]:
    """The scheduler's list stands in for a row's file that a power cut has damaged."""
    ids = {info.name: info.id for info in listed}
    return {
        info.id: _Row(
            tenant=info.tenant,
            agent=info.agent,
            key=info.key,
            state=info.state,
            since=info.since or 0.0,
            forked_from=ids.get(info.forked_from or ""),
            quarantined=info.quarantined,
        )
        for info in listed
        if info.id
    }
