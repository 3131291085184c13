"""Operations that meet at a chosen step. Each case once lost a change or broke a promise."""

from unittest import mock

import pytest

from fleetspec.contract import control
from fleetspec.scheduler.lifecycle import memory_loss
from tests.sim import releases
from tests.sim.internals import Refused
from tests.sim.scenarios import CLERK, checkpoints, paused, spec


def quarantine_during(sim, step, begin):
    stall, _ = paused(sim, step, begin)
    quarantine = sim.begin_call(control.QUARANTINE, instance=CLERK)
    sim.advance(1)
    stall.resume()
    quarantine.result()


def test_a_guest_gets_its_disk_however_often_it_was_saved_before_that(sim):
    sim.write(CLERK, "a fact")
    sim.reboot()
    for _ in range(2):
        quarantine_during(sim, "wake.resumed", lambda: sim.begin_request(CLERK))
        sim.call(control.QUARANTINE, instance=CLERK, release=True)
    sim.crash_at("wake.spent")
    sim.begin_request(CLERK).wait()
    assert sim.request(CLERK).disk == ["a fact"]

    sim.call(control.SLEEP, instance=CLERK)
    sim.request(CLERK)
    assert "prepare" not in sim.machine(CLERK).guest.calls


def test_a_quarantine_during_a_wake_leaves_the_snapshot_unspent(sim):
    sim.write(CLERK, "a fact")
    asleep = sim.call(control.SLEEP, instance=CLERK)
    quarantine_during(sim, "wake.verified", lambda: sim.begin_request(CLERK))
    assert sim.info(CLERK).generation == asleep.generation


@pytest.mark.parametrize("step", ["checkpoint.sealed", "wake.loaded"])
def test_a_quarantined_agent_is_not_thawed_for_its_stop_signal(sim, step):
    sim.write(CLERK, "a fact")
    sim.call(control.SLEEP, instance=CLERK)
    sim.apply(spec(env={"MODE": "b"}))
    sim.guests.calls.clear()
    quarantine_during(sim, step, lambda: sim.begin_request(CLERK))
    assert "release" not in sim.guests.calls


def test_two_quarantines_in_one_second_both_keep_their_evidence(sim):
    sim.write(CLERK, "a fact")
    for quarantine in [sim.begin_call(control.QUARANTINE, instance=CLERK) for _ in range(3)]:
        quarantine.result()
    assert len({saved.name for saved in checkpoints(sim)}) == 3


@pytest.mark.parametrize("step", ["capture.frozen", "sleep.ended"])
def test_the_next_caller_hears_of_a_crash_that_an_old_supervisor_logged_before_a_sleep(sim, step):
    sim.guests.revision = 0
    sim.write(CLERK, "a fact")
    sim.machine(CLERK).crash_agent()
    sim.crash_at(step)
    sim.begin_call(control.SLEEP, instance=CLERK).wait()
    assert "memory was lost" in sim.request(CLERK).notice


def test_a_crash_in_an_old_guests_log_is_reported_once_though_the_scheduler_dies_on_reading_it(sim):
    sim.guests.revision = 0
    sim.write(CLERK, "a fact")
    sim.advance(1)
    sim.machine(CLERK).crash_agent()
    with mock.patch.object(memory_loss, "report_exits", mock.AsyncMock()):
        assert "ended with status" in sim.call(control.LOGS, instance=CLERK).text
        sim.advance(0.1)
    for _ in range(2):
        sim.crash()
        assert "memory was lost" in sim.request(CLERK).notice
    assert sim.info(CLERK).crashes.restarts == 1


def test_a_shutdown_whose_caller_hangs_up_during_the_commit_still_ends_the_vm(sim):
    sim.write(CLERK, "a fact")
    stall, close = paused(sim, "sleep.signed", lambda: sim.begin_call(control.CLOSE))
    close.cancel()
    sim.advance(1)
    stall.resume()
    sim.advance(5)
    assert sim.request(CLERK).memory == {"a fact"}


def test_an_agent_that_is_waking_during_a_reload_gets_the_new_spec(sim):
    sim.write(CLERK, "a fact")
    sim.call(control.SLEEP, instance=CLERK)
    stall, _ = paused(sim, "wake.verified", lambda: sim.begin_request(CLERK))
    sim.apply(spec(image="next"))
    stall.resume()
    sim.advance(15)
    assert sim.request(CLERK).image == "next"


@pytest.mark.parametrize(("step", "forks"), [("wake.greeted", 0), ("fork.started", 1)])
def test_a_rename_leaves_no_new_fork_under_the_old_name(sim, step, forks):
    sim.write(CLERK, "a fact")
    sim.call(control.SLEEP, instance=CLERK)
    stall, fork = paused(sim, step, lambda: sim.begin_call(control.FORK, instance=CLERK))
    (reload,) = sim.begin_apply(spec("teller", renamed_from="clerk"))
    sim.advance(1)
    stall.resume()
    reload.result()
    assert fork.wait() and fork.succeeded == bool(forks)
    assert [info.agent for info in sim.call(control.INSTANCES)] == ["teller"] * (1 + forks)


def test_an_agent_that_a_new_scheduler_must_restart_is_saved_and_signalled_first(sim):
    sim.write(CLERK, "a fact")
    sim.crash()
    sim.switch_releases(*releases.render(spec(image="next"), {}))
    assert sim.request(CLERK).image == "next"
    assert sim.events("lose-memory") == []
    assert "ended on its stop signal" in sim.events("restart")[0].detail


def test_a_user_whose_first_start_waits_for_room_is_renamed_too(simulate):
    keys = {"per_user": {"max": 9}, "tenant": {"budget": {"awake": 1}}}
    sim = simulate(spec(**keys))
    sim.request(f"{CLERK}/ann")
    write = sim.begin_request(f"{CLERK}/bob", "a fact")
    sim.advance(0.01)
    sim.apply(spec("teller", renamed_from="clerk", **keys))
    write.result()
    assert sim.request("sales/teller/bob").disk == ["a fact"]


def test_a_failed_fork_ends_every_copy_even_if_none_can_be_erased(sim):
    sim.write(CLERK, "a fact")
    sim.at("fork.started", lambda host: setattr(host, "commits_fail", True))
    with pytest.raises(Refused):
        sim.call(control.FORK, instance=CLERK, count=3)
    assert len(sim.host.hardware.machines) == 1
