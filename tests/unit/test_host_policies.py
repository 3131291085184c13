"""Idleness, retention, compatibility, and what each Firecracker release is asked."""

import asyncio
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.contract.host import Retention, SuspendPolicy
from fleetspec.policy import idle, restoring, retention
from fleetspec.scheduler.lifecycle.slots import Slots
from fleetspec.scheduler.vm import api

DAY, GIB = 86400, 2**30
NOW = datetime(2026, 12, 25, 12, tzinfo=UTC).timestamp()  # a Friday

histories = st.lists(st.tuples(st.integers(0, 60 * 24), st.booleans()), max_size=30).map(
    lambda ages: [
        retention.Checkpoint(str(n), NOW - hours * 3600, pinned)
        for n, (hours, pinned) in enumerate(ages)
    ]
)
policies = st.builds(
    Retention, within=st.sampled_from([0, DAY]), daily=st.integers(0, 4), weekly=st.integers(0, 4)
)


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


def test_the_last_of_each_day_and_week_is_kept():
    twice_daily = [retention.Checkpoint(str(n), NOW - n * DAY / 2) for n in range(40)]
    expired = retention.expired(twice_daily, Retention(within=DAY / 2, daily=3, weekly=3), NOW)
    # Friday twice, Thursday, Wednesday, and the two Sundays before.
    assert {c.id for c in twice_daily} - expired == {"0", "1", "2", "4", "10", "24"}


@given(histories, policies)
def test_pruning_spares_the_pinned_the_recent_and_the_newest_and_is_stable(history, keep):
    expired = retention.expired(history, keep, NOW)
    kept = [c for c in history if c.id not in expired]
    assert all(c in kept for c in history if c.pinned or NOW - c.created <= keep.within)
    assert max((c.created for c in kept), default=0) == max((c.created for c in history), default=0)
    assert retention.expired(kept, keep, NOW) == set()
    older = [c for c in kept if not c.pinned and NOW - c.created > keep.within]
    assert len(older) <= 1 + keep.daily + keep.weekly


@pytest.mark.parametrize(
    ("version", "memory", "sound"),
    [("1.12.1", 3 * GIB, True), ("1.14.1", 3 * GIB + 1, False), ("1.14.2", 8 * GIB, True)],
)
def test_large_guests_take_full_snapshots_on_releases_that_corrupt_diffs(version, memory, sound):
    assert restoring.diff_snapshots_are_sound(version, memory) == sound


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
