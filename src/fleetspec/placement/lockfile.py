"""Reads, updates and writes fleet.lock, which lies beside the spec."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from fleetspec.contract.host import Artifacts
from fleetspec.contract.names import agent_of
from fleetspec.errors import UsageError
from fleetspec.placement.lock import (
    FILE_NAME,
    FORGOTTEN,
    Lock,
    Placement,
    format_lock,
    lock_lines,
    parse_lock,
    pinned_inputs,
    without_markers,
)
from fleetspec.placement.placer import place
from fleetspec.spec import Fleet, Position, Problem, SpecError
from fleetspec.spec.problems import abridged, shown, suggest
from fleetspec.spec.replacing import replace_file
from fleetspec.spec.text import read_text


def lock_path(fleet: Fleet) -> Path:
    return (fleet.path if fleet.path.is_dir() else fleet.path.parent) / FILE_NAME


def has_conflicts(fleet: Fleet) -> bool:
    path = lock_path(fleet)
    text = read_text(path, allow_conflicts=True) if os.path.lexists(path) else ""
    return without_markers(text) != text


def read_lock(fleet: Fleet, *, join_conflicts: bool = False) -> Lock | None:
    path = lock_path(fleet)
    if not os.path.lexists(path):
        return None
    text = read_text(path, allow_conflicts=True)
    joined = without_markers(text)
    if joined != text and not join_conflicts:
        pairs = zip(text.split("\n"), joined.split("\n"), strict=True)
        line = next(n for n, (was, now) in enumerate(pairs, start=1) if was != now)
        message = "this is a merge conflict marker; run `fleetspec lock` to join the two sides"
        raise SpecError([Problem(Position(str(path), line), message)])
    lock = parse_lock(joined, str(path))
    if lock.fleet != fleet.name:
        message = (
            f"this lock is of the fleet `{lock.fleet}`, not `{fleet.name}`; give each fleet its "
            "own directory, or delete the lock if that fleet was never applied"
        )
        raise SpecError([Problem(lock.positions["fleet"], message)])
    return lock


def next_lock(
    fleet: Fleet,
    current: Lock | None,
    artifacts: Artifacts,
    images: Mapping[str, str],
    pins: Mapping[str, str],
    *,
    rebalance: bool = False,
) -> Lock:
    """Return the lock that the spec needs, keeping the current placement where possible."""
    placement = place(fleet, current, rebalance=rebalance)
    known = current.storage if current else {}
    storage = {host: known[host] for host in known if host in fleet.hosts}
    return Lock(fleet.name, pinned_inputs(artifacts, images, pins), placement, storage)


def require_current(fleet: Fleet, current: Lock | None, wanted: Lock) -> None:
    """Raise UsageError if the lock would have to change, as `--locked` requires."""
    if current == wanted:
        return
    state = "does not exist"
    if current:
        changed = {line.split()[1] for line in {*lock_lines(current)} ^ {*lock_lines(wanted)}}
        # Packages come last, because they are many.
        entries = sorted(changed, key=lambda entry: (entry.startswith("debian-"), entry))
        state = f"is out of date ({abridged(entries, 3)})"
    raise UsageError(
        f"{lock_path(fleet)}: {state}, and --locked forbids writing it; "
        "run `fleetspec lock` and commit the result"
    )


def write_lock(fleet: Fleet, lock: Lock) -> None:
    replace_file(lock_path(fleet), format_lock(lock).encode())


def record_storage(fleet: Fleet, host: str, storage_id: str) -> None:
    if lock := read_lock(fleet):
        write_lock(fleet, replace(lock, storage={**lock.storage, host: storage_id}))


def forget(lock: Lock, names: Collection[str]) -> Lock:
    """Drop the placement of the named instances and agents, and of all on the named hosts.

    A host's storage id is forgotten too, so that the next apply accepts empty storage there.
    """
    before = lock.placement

    def handles(unit: str) -> set[str]:
        return {unit, agent_of(unit)}

    hosts = {unit: (host, *before.origins.get(unit, ())) for unit, host in before.units.items()}
    host_names = {*lock.storage, *(host for own in hosts.values() for host in own)}
    known = host_names.union(*map(handles, hosts))
    for name in names:
        if name not in known:
            advice = suggest(name, known, "leave out --forget")
            raise UsageError(f"--forget: {shown(name)} is not in {FILE_NAME}; {advice}")
    afresh = {unit for unit in hosts if not {hosts[unit][0], *handles(unit)}.isdisjoint(names)}
    abandoned = {
        unit: (*(h for h in own if unit in afresh or h in names), *before.abandoned.get(unit, ()))
        for unit, own in hosts.items()
    }
    instances, shards = (
        {unit: host for unit, host in table.items() if unit not in afresh}
        for table in (before.instances, before.shards)
    )
    placement = Placement(instances, shards, before.origins, abandoned)
    storage = {**lock.storage, **dict.fromkeys(host_names.intersection(names), FORGOTTEN)}
    return replace(lock, placement=placement, storage=storage)
