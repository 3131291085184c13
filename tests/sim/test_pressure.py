"""A host that runs out of storage or memory puts busy agents to sleep, and wakes them later."""

import os

import pytest

from fleetspec.contract import control
from fleetspec.scheduler.controllers import pressure
from fleetspec.scheduler.lifecycle import displacement
from tests.sim.internals import Refused
from tests.sim.machine import GIB, MIB
from tests.support import specs

RESERVE, MEMORY, TOTAL_MEMORY = 8 * GIB, GIB, 10 * GIB
NAMES = A, B, C = [f"sales/clerk/{number}" for number in (1, 2, 3)]


@pytest.fixture
def sim(simulate):
    """Three awake, busy guests."""
    agents = {"clerk": {"count": 3, "memory": "1GiB", "suspend": "on"}}
    hosts = {"alpha": specs.host("alpha", storage={"reserve": "8GiB"})}
    sim = simulate(specs.document(agents, hosts, suspend_policies={"on": {"idle_after": "never"}}))
    sim.host.hardware.total_memory = TOTAL_MEMORY
    for name in NAMES:
        sim.request(name)
        sim.machine(name).guest.holds, sim.machine(name).private_bytes = 1, 100 * MIB
    sim.host.scheduler.manager.storage.reflinks = True
    return sim


def awake(sim, free=None, seconds=7):
    """Return who is awake once the scheduler has had time to react to the free storage."""
    sim.host.hardware.free_storage = free or sim.host.hardware.free_storage
    sim.advance(seconds)
    return [name for name in NAMES if sim.machine(name)]


def fill_disk(sim, *names):
    awake(sim, RESERVE - 1)
    for name in names:
        sim.machine(name).written_bytes += 2 * MIB
    return awake(sim, RESERVE // 2 - 1)


def assert_refuses(sim, name, words):
    with pytest.raises(Refused, match=words) as refusal:
        sim.request(name)
    assert refusal.value.code == "unavailable"  # The ingress answers 503.


def test_only_growing_guests_sleep_and_only_below_half_the_reserve(sim):
    awake(sim, RESERVE // 2)
    sim.machine(C).written_bytes += 2 * MIB
    assert awake(sim) == NAMES
    assert fill_disk(sim, A, B) == [C]
    slow = sim.machine(C)
    for _ in range(4):  # Slow growth adds up.
        slow.written_bytes += pressure.GROWTH_BYTES // 3
        sim.advance(2)
    assert awake(sim) == []


def test_without_reflinks_only_a_larger_disk_counts_as_growth(sim):
    sim.host.scheduler.manager.storage.reflinks = False
    assert fill_disk(sim, A) == NAMES
    (disk,) = (sim.host.storage / "instances" / sim.info(B).id).glob("disk-*")
    with disk.open("ab") as file:
        file.write(os.urandom(2 * MIB))
        file.flush()
        os.fdatasync(file)
    assert awake(sim) == [A, C]


def test_a_guest_that_filled_the_disk_is_refused_until_the_whole_reserve_is_free(sim):
    fill_disk(sim, A, B, C)
    sim.crash()
    for free in (RESERVE // 2 - 1, RESERVE - 1):
        assert awake(sim, free) == []
        assert_refuses(sim, A, "free some space")
    assert "out of storage: 3" in str(sim.call(control.STATUS).problems)
    assert awake(sim, RESERVE) == NAMES
    assert "out of storage" not in str(sim.call(control.STATUS).problems)


def test_another_sleeper_wakes_while_its_memory_could_be_saved_again(sim):
    sim.call(control.SLEEP, instance=C)
    awake(sim, MEMORY - 1)
    assert_refuses(sim, C, "free some space")
    assert awake(sim, MEMORY) == [A, B]
    sim.request(C)
    assert awake(sim) == NAMES


def test_an_operator_can_enter_or_erase_a_displaced_guest(sim):
    fill_disk(sim, A, B)
    assert sim.call(control.EXEC, instance=A, command=("true",)).status == 0
    assert awake(sim) == [A, C]
    assert sim.call(control.ERASURE, instance=B).unreached == ()

    sim.host.scheduler.manager.registry.loaded[sim.info(A).id].inspectors = 1  # An open `exec`.
    sim.machine(A).written_bytes += 2 * MIB
    entered = sim.machine(A)
    awake(sim)
    assert entered.alive
    awake(sim, RESERVE // 4 - 1)
    assert not entered.alive


def test_the_largest_guest_sleeps_when_memory_runs_out_and_everyone_is_told(sim):
    sim.machine(B).private_bytes = 900 * MIB
    for _ in range(2):
        sim.begin_request(B, seconds=100)
    sim.host.hardware.other_memory = TOTAL_MEMORY - 3 * MEMORY - TOTAL_MEMORY // 20
    assert awake(sim) == NAMES
    sim.host.hardware.other_memory += 1
    assert awake(sim) == [A, C]

    notice = sim.info(B).notice
    assert "ran out of memory" in notice and "2 open requests" in notice
    (alert,) = sim.alerts
    assert "agent displaced" in str(alert) and notice in str(alert)
    sim.host.hardware.other_memory = 0
    sim.advance(displacement.REST_SECONDS)
    assert sim.request(B).notice == notice


def test_displaced_guests_return_only_when_they_cannot_displace_each_other(sim):
    hardware = sim.host.hardware
    sim.machine(A).private_bytes, sim.machine(B).private_bytes = MEMORY, MEMORY - 1
    hardware.other_memory = 8 * GIB
    assert awake(sim) == [C]
    hardware.other_memory = 6 * GIB
    assert awake(sim) == [C]
    assert_refuses(sim, A, "ran out of memory")
    assert awake(sim, seconds=displacement.REST_SECONDS) == [A, C]
    hardware.other_memory = 4 * GIB
    assert awake(sim) == NAMES


def test_a_guest_that_cannot_be_saved_stays_and_the_next_one_sleeps(sim):
    sim.machine(A).private_bytes, sim.machine(B).private_bytes = MEMORY, 900 * MIB
    sim.fail_at("capture.frozen")
    sim.host.hardware.other_memory = 7 * GIB
    assert awake(sim) == [A, C]
    assert "cannot sleep" in sim.info(A).problem


def test_a_displacement_keeps_a_notice_that_no_caller_has_had(sim):
    sim.machine(A).crash_agent()
    sim.advance(2)
    fill_disk(sim, A)
    notice = sim.info(A).notice
    assert notice.startswith("memory was lost") and "; the host ran out of storage" in notice
