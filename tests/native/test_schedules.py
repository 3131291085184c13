"""`wake` schedules, on a clock that the test sets."""

import time

import pytest

from fleetspec.contract import control
from fleetspec.scheduler.controllers import schedules
from tests.native.scripted_guests import CLERK, Site

HOUR = 3600
# The schedule is applied just after this full hour, which is later than any instance's creation.
BEGAN = (time.time() // HOUR + 24) * HOUR


class Scheduled(Site):
    def restart(self):
        self.schedules = schedules.Schedules(self.host)

    def tick(self, hours, seconds=1):
        """Gives the hours whose due times reached a guest."""

        async def tick():
            self.schedules.tick(BEGAN + hours * HOUR + seconds)

        self.take_steps()
        self.do(tick())
        return [(step - BEGAN) / HOUR for step in self.steps if isinstance(step, float)]

    def failures(self):
        events = self.events("scheduled-wake")
        return [event.detail for event in events if event.outcome == "failed"]


@pytest.fixture
def site(tmp_path, monkeypatch):
    made = []

    def start(revision=1, **agent):
        made.append(Scheduled(tmp_path, monkeypatch, revision, wake=["0 * * * *"], **agent))
        made[0].restart()
        assert made[0].tick(0) == []  # a new schedule owes no earlier time
        return made[0]

    yield start
    made[0].scheduler.close()


@pytest.mark.parametrize("state", ["new", "awake", "asleep", "stopped"])
def test_a_due_time_arrives_once_in_every_state(site, state):
    site = site()
    if state != "new":
        site.request()
    if state in ("asleep", "stopped"):
        site.sleep()
    if state == "stopped":
        site.do(site.instance.commit(state="stopped", sleep=None))
    assert site.tick(1) == [1]
    site.restart()
    assert (site.tick(1, 120), site.tick(2)) == ([], [2])
    assert [(e.actor, e.outcome) for e in site.events("scheduled-wake")] == [("schedule", "ok")] * 2


def test_the_last_missed_time_is_made_up_and_the_others_are_audited(site):
    site = site()
    site.restart()
    assert site.tick(3, 1800) == [3]
    (missed,) = site.failures()
    assert missed.endswith(f"up to and including {schedules._shown(BEGAN + 2 * HOUR)}")


def test_a_time_that_cannot_be_delivered_is_tried_again(site):
    site = site()
    site.request()
    site.sleep()
    site.do(site.instance.commit(quarantined=True))
    assert site.tick(1) == site.tick(1, 100) == []
    site.scheduler.call(control.QUARANTINE, instance=CLERK, release=True)
    assert (site.tick(1, 200), site.tick(1, 300)) == ([1], [])
    (failure,) = site.failures()
    assert "is quarantined" in failure


def test_a_hook_that_fails_is_audited_without_its_output_and_not_repeated(site):
    site = site()
    site.hook_failure = "the after_restore hook ended with status 1: hunter2"
    assert (site.tick(1), site.tick(1, 100)) == ([1], [])
    (failure,) = site.failures()
    assert "ended with status 1" in failure and "hunter2" not in failure


def test_only_users_that_exist_are_woken(site):
    site = site(per_user={"max": 5})
    assert site.tick(1) == []
    site.request(f"{CLERK}/ann")
    assert site.tick(2) == [2]
    assert site.failures() == []


@pytest.mark.parametrize(
    ("hooks", "reasons"), [({"after_restore": ["job"]}, ["wake", "schedule"]), ({}, ["wake"])]
)
def test_an_old_supervisor_gets_the_reason_with_a_wake(site, hooks, reasons):
    site = site(0, hooks=hooks)
    site.request()
    site.sleep()
    site.tick(1)
    assert (site.steps, site.instance.row.reason) == (reasons, "wake")
