"""Faults that can be put back, by patching this process, to show that the schedules find them.

The schedules measure no delays and break no background loop. A rename that makes every lookup wait
and a loop that never restarts therefore have only their directed tests, in test_faults.py.
"""

import contextlib
import inspect
from unittest import mock

from msgspec.structs import replace

from fleetspec.scheduler.lifecycle import capacity, instance, manager, sleep, states, verification
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from tests.sim.internals import Refused

_after, _commit_or_retry = states.after, LockedInstance.commit_or_retry


async def _commit_in_memory(changes):
    for each, fields in changes.items():
        each._row = replace(each.row, **fields)


def _keep_snapshot(row, event, changes):
    if event == "lose-memory" and row.sleep:
        return replace(row, state="asleep")
    changed = _after(row, event, changes)
    return replace(changed, sleep=row.sleep) if event == "wake" else changed


@contextlib.asynccontextmanager
async def _lock_in_two_orders(self, instances):
    """An erasure, which passes a generator, locks parents first. All others lock by key."""
    if not inspect.isgenerator(instances):
        instances = sorted(instances, key=lambda each: each.row.key)
    async with contextlib.AsyncExitStack() as stack:
        locked = []
        for each in instances:
            with contextlib.suppress(Refused):
                locked.append(await stack.enter_async_context(self.lock(each)))
        yield locked


async def _commit_once(self, *event, **fields):
    await _commit_or_retry(self, *event, **fields)
    self._registry.unsaved.pop(self, None)


# For each fault, the kind of broken rule that counts as finding it, and the patches that cause it.
FAULTS = {
    "a fork is published only in memory": (
        "lost_writes",
        [(LockedInstance, "commit_all", _commit_in_memory)],
    ),
    "waiting requests are never woken": (
        "stuck_operations",
        [(Instance, "announce", lambda _: None)],
    ),
    "a wake does not spend its snapshot": (
        "double_resumes",
        [
            (states, "after", _keep_snapshot),
            (verification, "check_disk_in_place", lambda *_, **__: None),
            (verification, "recorded_digest", lambda _: None),
        ],
    ),
    "admission ignores the wakes under way": (
        "over_admissions",
        [(capacity, "_must_queue", lambda *_: False)],
    ),
    "a cancellation interrupts a commit": (
        "lost_writes",
        [(module, "uninterrupted", lambda work: work) for module in (instance, manager, sleep)],
    ),
    "a move and an erasure lock in different orders": (
        "stuck_operations",
        [(InstanceManager, "lock_many", _lock_in_two_orders)],
    ),
    "a failed commit is not retried": (
        "lost_writes",
        [(LockedInstance, "commit_or_retry", _commit_once)],
    ),
}


@contextlib.contextmanager
def put_back(fault):
    """Yield the kind of broken rule that the fault should cause."""
    kind, patches = FAULTS[fault]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield kind
