"""The scratch instances of `host bench`, beside real ones."""

import pytest

from fleetspec.contract import control
from fleetspec.scheduler.inspection import bench
from fleetspec.scheduler.system.errors import OperationError
from tests.sim.machine import MIB
from tests.sim.scenarios import CLERK, spec

ASKED = {"agent": CLERK, "instances": 3, "cycles": 4, "seconds": 600}


@pytest.fixture
def sim(simulate, tmp_path, monkeypatch):
    """A real instance is idle, and fills its tenant's budget."""
    for pid in range(100, 140):
        (tmp_path / str(pid)).mkdir()
        (tmp_path / f"{pid}/smaps_rollup").write_text("Pss:  20480 kB\nPss_Anon:  8 kB\n")
    monkeypatch.setattr(bench, "PROCESSES", tmp_path)
    tenant = {"budget": {"awake": 1}}
    keys = {"memory": "512MiB", "egress": ["api.example:443"], "suspend": {"idle_after": "1h"}}
    sim = simulate(spec(tenant=tenant, **keys))
    sim.write(CLERK, "a fact")
    sim.advance(30)
    before = sim.info(CLERK)
    yield sim
    sim.advance(30)
    assert sim.info(CLERK) == before
    assert [path.name for path in (sim.host.storage / "instances").iterdir()] == [before.id]
    assert [machine.id for machine in sim.host.hardware.machines] == [before.id]


@pytest.mark.parametrize("agent", [CLERK, None])
def test_it_measures_without_using_the_budget_and_leaves_no_spare(sim, agent):
    figures = sim.call(control.BENCH, **ASKED | {"agent": agent})
    assert (figures.boot.samples, figures.sleep.samples, figures.wake.samples) == (3, 4, 4)
    assert (figures.density.instances, figures.density.awake_bytes) == (3, 20 * MIB)
    assert figures.density.idle > figures.density.full > 3
    assert not list((sim.host.storage / "scratch").iterdir())
    assert [event.outcome for event in sim.events("bench")] == ["ok"]


def test_a_scratch_instance_is_a_drill_also_after_a_wake(sim):
    def note(host):
        scratch = (machine.id for machine in host.hardware.machines[1:])
        reasons.extend(host.stored_row(each)["reason"] for each in scratch)

    reasons = []
    sim.at("wake.released", note, skip=3)
    sim.call(control.BENCH, **ASKED)
    assert reasons == ["drill"]


def test_it_takes_half_of_the_spare_memory_and_puts_no_real_instance_to_sleep(sim):
    hardware = sim.host.hardware
    hardware.other_memory = 4608 * MIB
    assert sim.call(control.BENCH, **ASKED).density.instances == 2
    sim.at("sleep.ended", lambda _: setattr(hardware, "other_memory", 6656 * MIB))
    with pytest.raises(OperationError, match="ran short of memory"):
        sim.call(control.BENCH, **ASKED)
    with pytest.raises(OperationError, match="needs twice its 512 MiB"):
        sim.call(control.BENCH, **ASKED)


def test_an_agent_that_does_not_start_is_named_with_its_cause(sim):
    sim.guests.failing_images.add("web")
    with pytest.raises(
        OperationError, match=r"cannot measure sales/clerk: .*port 8080 does not answer"
    ):
        sim.call(control.BENCH, **ASKED)


@pytest.mark.parametrize("step", ["sleep.sealed", "wake.resumed"])
def test_a_failure_leaves_nothing(sim, step):
    sim.fail_at(step, skip=8 if step == "wake.resumed" else 1)
    with pytest.raises(OperationError, match="Input/output error"):
        sim.call(control.BENCH, **ASKED)
