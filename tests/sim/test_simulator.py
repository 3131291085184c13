"""The simulator itself: it replays exactly, sees broken rules, and drives ordinary scenarios."""

import json
import os
import subprocess
import sys

import pytest

from fleetspec.contract import control
from tests.sim import moves, regressions, schedules
from tests.sim.internals import Refused
from tests.sim.operation import Disconnected
from tests.support import specs
from tests.support.command import CHECKOUT

CLERK = "sales/clerk"
QUICK_SHARE = 100


def faults(*arguments, hash_seed="0"):
    command = [sys.executable, "-m", "benchmarks.faults", *map(str, arguments)]
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    return subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)


def test_the_quick_share_of_schedules_breaks_no_rule():
    done = faults("--count", QUICK_SHARE)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["faults"] >= result["schedules"] == QUICK_SHARE


def test_the_schedules_find_a_fault_that_is_put_back():
    with regressions.put_back("a fork is published only in memory") as kind:
        assert any(kind in dict(schedules.run(seed).violations) for seed in range(40))


def test_a_seed_replays_identically_in_another_process():
    first, second = (faults("--seed", 7, hash_seed=n).stdout.splitlines()[:-1] for n in "12")
    assert len(first) > 10
    assert first == second


def test_a_crash_runs_no_cleanup_and_the_next_scheduler_adopts_the_vm(sim):
    sim.write(CLERK, "a fact")
    machine = sim.machine(CLERK)
    sim.crash_at("capture.taken")
    with pytest.raises(Disconnected):
        sim.call(control.CHECKPOINT, instance=CLERK)
    sim.collect_garbage()
    assert machine.paused
    assert list((sim.host.storage / "scratch").iterdir())

    assert sim.request(CLERK).memory == {"a fact"}
    assert sim.machine(CLERK) is machine


def test_memory_that_is_older_than_its_disk_is_seen(sim):
    sim.write(CLERK, "a fact")
    guest = sim.machine(CLERK).guest
    sealed = sim.pause_at("capture.taken")
    sleep = sim.begin_call(control.SLEEP, instance=CLERK)
    sealed.wait()
    guest.remember("written after the snapshot")
    sealed.resume()
    sleep.result()
    sim.request(CLERK)
    assert [kind for kind, _ in sim.violations()] == ["double_resumes"]
    sim.world.violations.clear()


def test_a_reboot_loses_memory_but_not_the_disk_and_everyone_is_told(sim):
    sim.write(CLERK, "a fact")
    sim.reboot()
    reply = sim.request(CLERK)
    assert (reply.memory, reply.disk) == (set(), ["a fact"])
    assert "memory was lost" in reply.notice
    assert [alert["event"] for alert in sim.alerts] == ["memory lost"]


def test_an_agent_that_fails_on_a_new_image_goes_back_with_its_memory(sim):
    sim.write(CLERK, "a fact")
    sim.guests.failing_images.add("next")
    spec = specs.document({"clerk": {"image": "next"}})
    spec["images"]["next"] = spec["images"]["web"]
    sim.apply(spec)
    reply = sim.request(CLERK)
    assert (reply.image, reply.memory) == ("web", {"a fact"})
    assert sim.info(CLERK).fell_back


def test_an_instance_moves_to_another_host_with_its_memory(simulate):
    def spec(draining):
        hosts = {name: specs.host(name) for name in ("alpha", "beta")}
        hosts[draining]["state"] = "draining"
        return specs.document(hosts=hosts)

    sim = simulate(spec("beta"))
    sim.hosts["alpha"].write(CLERK, "a fact")
    moves.move(sim, spec("alpha"), CLERK, "alpha", "beta")
    assert sim.hosts["beta"].request(CLERK).memory == {"a fact"}
    with pytest.raises(Refused):
        sim.hosts["alpha"].request(CLERK)
