"""Which checkpoints a snapshot policy prunes."""

from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.contract.control import SnapshotInfo
from fleetspec.contract.host import Retention, SnapshotPolicy
from fleetspec.policy.retention import UNDO_REASONS, to_prune

HOUR, DAY = 3600, 86400
NOW = datetime(2026, 12, 25, 12, tzinfo=UTC).timestamp()  # a Friday
DAILY = SnapshotPolicy(every=DAY, keep=Retention(daily=7, weekly=4))
IMPLICIT = msgspec.structs.replace(DAILY, implicit=True)
NEWEST_ONLY = SnapshotPolicy(keep=Retention())


def info(label, age, reason="scheduled", **fields):
    usual = {"name": None, "kind": "checkpoint", "consistency": "crash"}
    return SnapshotInfo(
        id=str(label),
        instance="home/notes",
        reason=reason,
        created=NOW - age,
        generation=1,
        stored_bytes=0,
        **(usual | fields),
    )


def test_the_last_of_each_day_and_week_is_kept():
    twice_daily = [info(n, n * DAY / 2) for n in range(40)]
    policy = SnapshotPolicy(keep=Retention(within=DAY / 2, daily=3, weekly=3))
    kept = {each.id for each in twice_daily} - to_prune(twice_daily, policy, NOW)
    # Friday twice, Thursday, Wednesday, and the two Sundays before.
    assert kept == {"0", "1", "2", "4", "10", "24"}


def test_a_policy_without_keep_prunes_nothing():
    assert to_prune([info(n, n) for n in range(3)], SnapshotPolicy(every=DAY), NOW) == set()


@pytest.mark.parametrize("reason", UNDO_REASONS)
@pytest.mark.parametrize("policy", [DAILY, IMPLICIT, NEWEST_ONLY])
def test_an_undo_checkpoint_stays_for_fourteen_days_under_any_keep(reason, policy):
    history = [info(n, n * HOUR, reason, under_default=True) for n in range(2)]
    assert to_prune(history, policy, NOW + 13.9 * DAY) == set()
    assert to_prune(history, policy, NOW + 14.1 * DAY) == {"1"}


@pytest.mark.parametrize("reason", UNDO_REASONS)
def test_an_undo_checkpoint_takes_no_day_from_a_scheduled_one(reason):
    history = [info("undo", 0, reason), info("monday", 4 * DAY), info("sunday", 5 * DAY)]
    history.append(info("monday-undo", 4 * DAY - HOUR, reason))
    assert to_prune(history, SnapshotPolicy(keep=Retention(daily=2)), NOW + 30 * DAY) == set()


def test_crash_checkpoints_never_displace_the_last_application_one():
    quiesced = [info(f"app-{n}", n * DAY, consistency="application") for n in (60, 61)]
    pruned = to_prune([*quiesced, *(info(n, n * DAY) for n in range(60))], DAILY, NOW)
    assert "app-60" not in pruned and "app-61" in pruned


def test_a_name_protects_a_checkpoint_that_an_old_scheduler_lists_as_not_pinned():
    listed = msgspec.to_builtins(info("old", HOUR, "asked", name="before-change"))
    del listed["unpinned"], listed["under_default"]
    named = msgspec.convert(listed | {"pinned": False}, SnapshotInfo)
    assert to_prune([named, info("new", 0)], DAILY, NOW) == set()
    unpinned = msgspec.structs.replace(named, pinned=False, unpinned=True)
    assert to_prune([unpinned, info("new", 0)], DAILY, NOW) == {"old"}


def test_the_default_policy_prunes_only_what_was_taken_under_it_and_pins_nothing():
    earlier = [info(f"earlier-{n}", 400 * DAY + n, "restart") for n in range(3)]
    later = [info(n, n * HOUR, under_default=True) for n in range(2)]
    assert to_prune(earlier + later, IMPLICIT, NOW) == {"1"}
    assert to_prune(earlier + later, DAILY, NOW) == {"1", "earlier-1", "earlier-2"}
    assert not any(each.pinned for each in earlier)


def test_the_default_policy_spares_checkpoints_of_actions_and_recent_manual_ones():
    reasons = ("scheduled", "asked", "action")
    history = [info(reason, n, reason, under_default=True) for n, reason in enumerate(reasons)]
    assert to_prune(history, IMPLICIT, NOW) == set()
    assert to_prune(history, IMPLICIT, NOW + 15 * DAY) == {"asked"}
    assert to_prune(history, DAILY, NOW) == {"asked", "action"}


def test_sleep_snapshots_and_checkpoints_in_transit_are_not_pruned_and_displace_nothing():
    others = [info(reason, 0, reason) for reason in ("move", "backup", "action-vm")]
    history = [*others, info("sleep", 0, "idle", kind="sleep"), info("scheduled", HOUR)]
    assert to_prune(history, NEWEST_ONLY, NOW) == set()


traits = st.fixed_dictionaries(
    {
        "age": st.integers(0, 60 * 24).map(lambda hours: hours * HOUR),
        "reason": st.sampled_from(["scheduled", "asked", *UNDO_REASONS]),
        "consistency": st.sampled_from(["application", "crash"]),
        "pinned": st.booleans(),
    }
)
keeps = st.builds(
    Retention, within=st.sampled_from([0, DAY]), daily=st.integers(0, 4), weekly=st.integers(0, 4)
)


@given(st.lists(traits, max_size=30), keeps)
def test_pruning_spares_the_pinned_the_recent_and_the_newest_and_is_stable(drawn, keep):
    history, policy = [info(n, **each) for n, each in enumerate(drawn)], SnapshotPolicy(keep=keep)
    pruned = to_prune(history, policy, NOW)
    kept = [c for c in history if c.id not in pruned]
    assert all(c in kept for c in history if c.pinned or NOW - c.created <= keep.within)
    assert max((c.created for c in kept), default=0) == max((c.created for c in history), default=0)
    assert to_prune(kept, policy, NOW) == set()
    older = [c for c in kept if not c.pinned and NOW - c.created > 14 * DAY]
    assert len(older) <= 3 + 2 * (keep.daily + keep.weekly)
