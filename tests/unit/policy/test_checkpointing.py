"""When a scheduled checkpoint is due."""

import collections
import hashlib

import pytest

from fleetspec.policy.checkpoint_schedule import History, is_due

HOUR, DAY = 3600, 86400
UPGRADE = 1000 * DAY
IDS = [hashlib.sha256(str(n).encode()).hexdigest()[:16] for n in range(10_000)]


def test_ten_thousand_sleepers_that_do_not_run_get_no_default_checkpoint():
    sleepers = (History(each, "asleep", 0, UPGRADE - HOUR, 0) for each in IDS)
    assert not any(is_due(each, DAY, UPGRADE + 30 * DAY, UPGRADE) for each in sleepers)


def test_the_first_default_checkpoints_are_spread_over_a_day():
    def first_hour(history):
        return next(n for n in range(26) if is_due(history, DAY, UPGRADE + n * HOUR, UPGRADE))

    hours = collections.Counter(first_hour(History(each, "awake", 0, 0, 0)) for each in IDS)
    assert min(hours) > 1 and max(hours.values()) < 500


@pytest.mark.parametrize("adopted", [None, 0])
def test_a_new_instance_waits_one_period_and_a_sleeper_gets_one_checkpoint(adopted):
    born = History("a", "asleep", UPGRADE, UPGRADE + 60, 0)
    assert [is_due(born, DAY, UPGRADE + age, adopted) for age in (DAY - 1, DAY)] == [False, True]
    saved = History("a", "asleep", UPGRADE, UPGRADE + 60, UPGRADE + DAY)
    assert not is_due(saved, DAY, UPGRADE + 9 * DAY, adopted)


def test_an_instance_that_never_started_as_on_a_host_without_kvm_is_never_due():
    assert not is_due(History("a", "new", UPGRADE, UPGRADE, 0), DAY, 2 * UPGRADE, 0)
