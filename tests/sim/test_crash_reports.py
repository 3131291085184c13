"""What `status`, an instance's record, its log and its callers say about crashes."""

import pytest

from fleetspec.contract import control, guest
from fleetspec.scheduler.system.errors import OperationError
from tests.sim.scenarios import CLERK, spec


@pytest.fixture
def sim(simulate):
    sim = simulate(spec(suspend={"idle_after": "never"}, secrets={"TOKEN": {"env": "TOKEN"}}))
    sim.write(CLERK, "a fact")
    return sim


def alerts(sim):
    return [alert["event"] for alert in sim.alerts]


def test_a_crash_loop_is_told_to_callers_and_ends_when_the_agent_starts(sim):
    sim.guests.crashing_images.add("web")
    sim.machine(CLERK).crash_agent(-9, out_of_memory=True)
    sim.advance(5)
    with pytest.raises(OperationError, match=r"crash-looping: .* ended with status 3") as refusal:
        sim.request(CLERK)
    assert refusal.value.for_applications.startswith("the agent is crash-looping;")
    sim.crash()
    status = sim.call(control.STATUS)
    (report,) = status.crashed
    assert (report.crashes.exit_status, status.crash_looping) == (3, 1)
    assert report.last_output == "cannot read the facts"
    assert alerts(sim) == ["memory lost", "crash loop"]

    sim.guests.crashing_images.clear()
    assert sim.request(CLERK).disk == ["a fact"]
    status = sim.call(control.STATUS)
    assert (status.crash_looping, status.problems, len(status.crashed)) == (0, (), 1)
    sim.call(control.SLEEP, instance=CLERK)
    sim.advance(86400)
    assert sim.call(control.STATUS).crashed == ()


def test_a_full_disk_and_a_killed_child_are_reported_with_no_request(sim):
    machine = sim.machine(CLERK).guest
    machine.log(f"logging in with {'TOKEN'.ljust(32, '-')}")
    machine.trouble = guest.Trouble(out_of_memory_kills=2, disk_full=True)
    sim.advance(120)
    status = sim.call(control.STATUS)
    (report,) = status.crashed
    assert (report.crashes.out_of_memory_kills, report.crashes.restarts) == (2, 0)
    assert (status.full_disks, "its disk is full" in status.problems[0]) == (1, True)
    assert report.last_output == "logging in with [secret]"
    assert alerts(sim) == ["out of memory", "disk full"]
    machine.trouble = guest.Trouble()
    sim.advance(120)
    assert sim.call(control.STATUS).problems == ()


def test_the_end_of_a_vm_is_a_restart_and_a_cold_start_is_none(sim):
    sim.call(control.WAKE, instance=CLERK, cold=True)
    assert sim.info(CLERK).crashes == control.Crashes()
    sim.machine(CLERK).die()
    sim.advance(1)
    assert (sim.info(CLERK).crashes.restarts, sim.info(CLERK).crashes.exit_status) == (1, None)


def test_lost_memory_is_reported_although_the_scheduler_dies_as_it_hears_of_it(sim):
    sim.crash_at("wake.released")
    sim.machine(CLERK).crash_agent(-9)
    sim.advance(10)
    assert "memory was lost" in sim.request(CLERK).notice
    sim.crash()
    sim.advance(10)
    assert sim.call(control.INSTANCE, instance=CLERK).crashes.restarts == 1
