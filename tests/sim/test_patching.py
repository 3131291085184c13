"""A host comes back with another kernel, or with fewer CPU features."""

import msgspec
import pytest

from fleetspec.contract import control
from tests.sim.internals import Refused
from tests.sim.scenarios import CLERK


def boot(sim, **platform):
    sim.host.platform = msgspec.structs.replace(sim.host.platform, **platform)
    sim.crash()


def fall_asleep(sim, fact):
    sim.write(CLERK, fact)
    sim.call(control.SLEEP, instance=CLERK)


def test_a_sleeper_and_its_checkpoint_keep_their_memory_through_a_patch(sim):
    fall_asleep(sim, "old")
    sim.call(control.CHECKPOINT, instance=CLERK, snapshot="before")
    boot(sim, kernel="6.1.7")
    assert sim.call(control.STRANDED) == {}
    sim.write(CLERK, "new")
    assert sim.request(CLERK).memory == {"old", "new"}
    sim.call(control.RESTORE, instance=CLERK, snapshot="before")
    assert sim.request(CLERK).memory == {"old"}


def test_the_kernel_is_that_of_the_snapshot_and_not_that_of_its_template(sim):
    fall_asleep(sim, "old")
    boot(sim, kernel="6.1.7")
    fall_asleep(sim, "new")
    boot(sim, kernel="6.1.0")
    why = "it was saved under the host kernel 6.1.7, and this host has 6.1.0"
    assert sim.call(control.STRANDED) == {CLERK: why}
    with pytest.raises(Refused, match=why):
        sim.request(CLERK)
    boot(sim, kernel="6.1.8")
    assert sim.request(CLERK).memory == {"old", "new"}


def test_a_lost_feature_stops_the_wake_before_any_vm_and_keeps_the_memory(sim):
    boot(sim, features={"7.0.ebx": 1 << 5 | 1 << 11})
    fall_asleep(sim, "a fact")
    boot(sim, features={"7.0.ebx": 1 << 5})
    with pytest.raises(Refused, match=r"no longer offers \(rtm\)"):
        sim.request(CLERK)
    assert not sim.host.hardware.machines
    assert (sim.info(CLERK).state, list(sim.call(control.STRANDED))) == ("asleep", [CLERK])
    boot(sim, features={"7.0.ebx": 1 << 5 | 1 << 11})
    assert sim.request(CLERK).memory == {"a fact"}
