"""Idleness, compatibility, and what each Firecracker release is asked."""

import asyncio

import pytest

from fleetspec.contract.host import SuspendPolicy
from fleetspec.policy import compatibility, idle
from fleetspec.scheduler.lifecycle.slots import Slots
from fleetspec.scheduler.vm import api

GIB = 2**30


@pytest.mark.parametrize(
    ("observed", "busy"),
    [
        (idle.Observed(0, 0, 0.01), False),
        (idle.Observed(1, 0, 0.0), True),
        (idle.Observed(0, 1, 0.0), True),
        (idle.Observed(0, 0, 0.2), True),
        (None, True),
    ],
)
def test_requests_holds_work_and_ignorance_are_busy(observed, busy):
    assert idle.is_busy(observed) == busy


def test_an_agent_sleeps_at_its_threshold_or_never():
    assert [idle.should_sleep(SuspendPolicy(idle_after=30), s) for s in (29.9, 30)] == [False, True]
    assert not idle.should_sleep(SuspendPolicy(idle_after=None), 1e9)


@pytest.mark.parametrize(
    ("version", "memory", "sound"),
    [("1.12.1", 3 * GIB, True), ("1.14.1", 3 * GIB + 1, False), ("1.14.2", 8 * GIB, True)],
)
def test_large_guests_take_full_snapshots_on_releases_that_corrupt_diffs(version, memory, sound):
    assert compatibility.diff_snapshots_are_sound(version, memory) == sound


@pytest.mark.parametrize(
    ("version", "tracking"),
    [
        ("1.12.1", "enable_diff_snapshots"),
        ("1.13.0", "track_dirty_pages"),
        ("1.17.0", "track_dirty_pages"),
    ],
)
def test_each_release_is_sent_only_fields_that_it_knows(version, tracking):
    assert set(api.load_request(version)) == {"snapshot_path", "mem_backend", "resume_vm", tracking}


def test_saves_are_bounded_and_wakes_go_first():
    async def scenario():
        slots, order, running, most = Slots(cpus=1), [], [], {"wake": 0, "save": 0}

        async def work(kind):
            async with getattr(slots, kind)("one"):
                order.append(kind)
                running.append(kind)
                most[kind] = max(most[kind], running.count(kind))
                await asyncio.sleep(0)
                running.remove(kind)

        await asyncio.gather(*map(work, ["wake"] * 4 + ["save"] * 150 + ["wake"] * 20))
        return order, most

    order, most = asyncio.run(scenario())
    assert order == ["wake"] * 24 + ["save"] * 150
    assert most == {"wake": 2, "save": 2}
