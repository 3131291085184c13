"""`wake` schedules reach each instance once for each due time."""

import time

import pytest

from fleetspec.contract import control
from tests.sim.scenarios import CLERK, spec

MINUTE = 60
JOB = {"after_restore": ["job"]}


@pytest.fixture
def start(simulate):
    def start(**keys):
        """The schedule is due every minute, and is applied at the start of minute 0."""
        sim = simulate(spec(**keys))
        sim.advance(MINUTE - time.time() % MINUTE + 1)
        sim.began = time.time() // MINUTE * MINUTE
        sim.apply(spec(wake=["* * * * *"], **keys))
        return sim

    return start


def delivered_until(sim, minute):
    """Let time pass to the middle of that minute. Return the minutes that have reached a guest."""
    sim.advance(sim.began + (minute + 0.5) * MINUTE - time.time())
    return [(due - sim.began) / MINUTE for due in sim.guests.due_times]


def failures(sim):
    return [event.detail for event in sim.events("scheduled-wake") if event.outcome == "failed"]


@pytest.mark.parametrize("state", ["new", "awake", "asleep", "stopped"])
def test_a_due_time_arrives_once_in_every_state(start, state):
    sim = start()
    if state != "new":
        sim.request(CLERK)
    if state == "asleep":
        sim.call(control.SLEEP, instance=CLERK)
    if state == "stopped":
        sim.machine(CLERK).die()
    assert (delivered_until(sim, 0), sim.info(CLERK).state) == ([], state)
    assert delivered_until(sim, 1) == [1]
    sim.crash()
    assert delivered_until(sim, 2) == [1, 2]
    assert [(e.actor, e.outcome) for e in sim.events("scheduled-wake")] == [("schedule", "ok")] * 2


def test_the_last_missed_time_is_made_up_and_the_others_are_audited(start):
    sim = start()
    delivered_until(sim, 0)
    sim.host.crash(seconds=2.7 * MINUTE)
    assert delivered_until(sim, 3) == [3]
    (missed,) = failures(sim)
    second = time.strftime("%H:%M UTC", time.gmtime(sim.began + 2 * MINUTE))
    assert "up to and including" in missed and missed.endswith(second)


def test_a_time_that_cannot_be_delivered_is_tried_again(start):
    sim = start()
    sim.apply(spec(wake=[f"{time.gmtime(sim.began + MINUTE).tm_min} * * * *"]))
    sim.request(CLERK)
    sim.call(control.QUARANTINE, instance=CLERK)
    assert delivered_until(sim, 2) == []
    sim.call(control.QUARANTINE, instance=CLERK, release=True)
    assert delivered_until(sim, 4) == [1]
    (failure,) = failures(sim)
    assert "is quarantined" in failure


def test_a_hook_that_fails_is_audited_without_its_output_and_not_repeated(start):
    sim = start(hooks=JOB, suspend={"idle_after": "never"})
    sim.guests.failing_hooks.add("after_restore")
    sim.guests.hook_output = "hunter2"
    assert delivered_until(sim, 2) == [1, 2]
    assert len(failures(sim)) == 2
    assert all("ended with status 1" in text and "hunter2" not in text for text in failures(sim))


def test_only_users_that_exist_are_woken(start):
    sim = start(per_user={"max": 5})
    assert delivered_until(sim, 1) == []
    sim.request(f"{CLERK}/ann")
    assert (delivered_until(sim, 2), failures(sim)) == ([2], [])


@pytest.mark.parametrize(
    ("hooks", "ran"), [(JOB, ["after_restore wake", "after_restore schedule"]), ({}, [])]
)
def test_an_old_supervisor_gets_the_reason_with_a_wake(start, hooks, ran):
    sim = start(hooks=hooks)
    sim.guests.revision = 0
    sim.request(CLERK)
    sim.call(control.SLEEP, instance=CLERK)
    delivered_until(sim, 1)
    assert sim.machine(CLERK).guest.state["hooks"] == ran
    assert len(sim.events("wake")) == max(1, len(ran))
