"""Leading several instances, on any hosts, through one checkpoint or one restore in step."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from fleetspec.client.host import HostClient
from fleetspec.client.owners import connect_to_owner
from fleetspec.contract import control
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.spec import Fleet

# The members that each host has.
Owners = Mapping[HostClient, Sequence[str]]


@contextlib.contextmanager
def connected(fleet: Fleet, members: Sequence[str]) -> Iterator[Owners]:
    if len(members) > control.MAX_CUT_MEMBERS:
        raise UsageError(f"a cut has up to {control.MAX_CUT_MEMBERS} instances; name fewer")
    if twice := [name for name in members if members.count(name) > 1]:
        raise UsageError(f"{twice[0]} is named twice; name each instance once")
    with contextlib.ExitStack() as stack:
        clients: dict[str, HostClient] = {}
        owners: dict[HostClient, list[str]] = {}
        for name in members:
            client = stack.enter_context(connect_to_owner(fleet, name))
            owners.setdefault(clients.setdefault(client.host.name, client), []).append(name)
        yield owners


def create(owners: Owners, name: str | None) -> list[control.SnapshotInfo]:
    return [info for done in _lead(owners, name=name) for info in done.checkpoints]


def restore(
    owners: Owners, cut: control.Cut, *, partial: bool = False, allow_disk_only: bool = False
) -> list[control.Restored]:
    progress = _lead(owners, restore=cut.id, partial=partial, allow_disk_only=allow_disk_only)
    return [restored for done in progress for restored in done.restored]


def _lead(
    owners: Owners,
    *,
    name: str | None = None,
    restore: str | None = None,
    partial: bool = False,
    allow_disk_only: bool = False,
) -> list[control.CutProgress]:
    """No host passes a gate until all have reached it. Each question also renews the lease."""
    members = tuple(sorted(member for here in owners.values() for member in here))
    cut, passed = control.Cut(id=os.urandom(8).hex(), members=members), 0
    progress = dict.fromkeys(owners, control.CutProgress())

    def ask(client: HostClient) -> None:
        if not progress[client].done:
            here = tuple(owners[client])
            step = control.CutStep(
                cut=cut,
                here=here,
                name=name,
                restore=restore,
                partial=partial,
                allow_disk_only=allow_disk_only,
                passed=passed,
            )
            progress[client] = client.call(control.CUT, step, timeout=step.lease)

    def give_up(client: HostClient) -> None:
        with contextlib.suppress(FleetspecError):  # then its lease does the same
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
            list(pool.map(give_up, owners))
            raise
    return list(progress.values())
