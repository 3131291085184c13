"""Sequences of operations on one instance give exactly what a simple model predicts.

The schedules overlap operations, so they can check only what must survive. This also checks what
must be gone, and Hypothesis shrinks a failure to the shortest sequence.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetspec.contract import control
from tests.sim.internals import Refused
from tests.sim.scenarios import CLERK, spec
from tests.sim.simulation import Simulation

STEPS = ("write", "sleep", "checkpoint", "restore", "cold", "crash", "reboot", "erase", "isolate")


@settings(max_examples=30, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(STEPS), min_size=5, max_size=10))
def test_memory_and_disk_follow_the_model(steps):
    with Simulation(spec()) as sim:
        memory, disk, saved, is_awake = set(), [], None, True
        sim.request(CLERK)
        for number, step in enumerate(steps):
            name = f"step-{number}"
            match step:
                case "write":
                    memory, disk, is_awake = memory | {name}, [*disk, name], True
                    reply = sim.write(CLERK, name)
                    assert (reply.memory, reply.disk) == (memory, disk)
                case "sleep":
                    sim.call(control.SLEEP, instance=CLERK)
                    is_awake = False
                case "checkpoint":
                    sim.call(control.CHECKPOINT, instance=CLERK, snapshot=name)
                    saved = name, memory, disk
                case "restore" if saved:
                    sim.call(control.RESTORE, instance=CLERK, snapshot=saved[0])
                    memory, disk, is_awake = *saved[1:], True
                case "cold":
                    sim.call(control.WAKE, instance=CLERK, cold=True)
                    memory, is_awake = set(), True
                case "crash":
                    sim.crash()
                case "reboot":
                    sim.reboot()
                    memory, is_awake = set() if is_awake else memory, False
                case "erase":
                    sim.call(control.ERASURE, instance=CLERK)
                    sim.request(CLERK)
                    memory, disk, saved, is_awake = set(), [], None, True
                case "isolate":
                    sim.call(control.QUARANTINE, instance=CLERK)
                    with pytest.raises(Refused, match="quarantined"):
                        sim.request(CLERK)
                    sim.call(control.QUARANTINE, instance=CLERK, release=True)
                    is_awake = False
        reply = sim.request(CLERK)
        assert (reply.memory, reply.disk, sim.violations()) == (memory, disk, [])
