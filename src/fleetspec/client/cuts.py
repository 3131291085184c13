"""Coordinates one checkpoint or restore of several instances, which may be on any hosts."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from fleetspec.client.fleet import AnyFleet
from fleetspec.client.owners import connect_to_owner
from fleetspec.client.schedulers import Scheduler
from fleetspec.contract import control
from fleetspec.errors import FleetspecError, UsageError

# The names of the cut's members on each host.
Owners = Mapping[Scheduler, Sequence[str]]


@contextlib.contextmanager
def connected(fleet: AnyFleet, members: Sequence[str]) -> Iterator[Owners]:
    if len(members) > control.MAX_CUT_MEMBERS:
        raise UsageError(f"a cut has up to {control.MAX_CUT_MEMBERS} instances; name fewer")
    if twice := [name for name in members if members.count(name) > 1]:
        raise UsageError(f"{twice[0]} is named twice; name each instance once")
    with contextlib.ExitStack() as stack:
        clients: dict[str, Scheduler] = {}
        owners: dict[Scheduler, list[str]] = {}
        for name in members:
            client = stack.enter_context(connect_to_owner(fleet, name))
            owners.setdefault(clients.setdefault(client.host.name, client), []).append(name)
        yield owners


def create(owners: Owners, name: str | None) -> list[control.SnapshotInfo]:
    return [info for done in _coordinate(owners, name=name) for info in done.checkpoints]


def restore(
    owners: Owners, cut: control.Cut, *, partial: bool = False, allow_disk_only: bool = False
) -> list[control.Restored]:
    progress = _coordinate(owners, restore=cut.id, partial=partial, allow_disk_only=allow_disk_only)
    return [restored for done in progress for restored in done.restored]


def _coordinate(owners: Owners, **settings: Any) -> list[control.CutProgress]:
    """Poll the hosts so that none passes a barrier until all have reached it.

    `settings` are fields of `CutStep`. Each poll also renews the host's lease.
    """
    members = tuple(sorted(member for here in owners.values() for member in here))
    cut, passed = control.Cut(id=os.urandom(8).hex(), members=members), 0
    progress = dict.fromkeys(owners, control.CutProgress())

    def ask(client: Scheduler) -> None:
        if not progress[client].done:
            step = control.CutStep(cut=cut, here=tuple(owners[client]), passed=passed, **settings)
            progress[client] = client.call(control.CUT, step, timeout=step.lease)

    def abandon(client: Scheduler) -> None:
        with contextlib.suppress(FleetspecError):  # the host also abandons it when its lease ends
            client.call(control.ABANDON, cut, timeout=5)

    with ThreadPoolExecutor(len(owners)) as pool:
        answers: list[Future[None]] = []
        try:
            while not all(said.done for said in progress.values()):
                answers = [pool.submit(ask, client) for client in owners]
                for answer in answers:
                    answer.result()
                passed = min(said.reached for said in progress.values())
        except BaseException:
            wait(answers)
            list(pool.map(abandon, owners))
            raise
    return list(progress.values())
