import contextlib

import pytest

from tests.sim.simulation import Simulation
from tests.support import specs


@pytest.fixture
def simulate():
    """Start a simulation of a spec. The test also fails if the simulation saw a rule broken."""
    with contextlib.ExitStack() as stack:
        started = []

        def start(spec=None, **options):
            started.append(stack.enter_context(Simulation(spec or specs.document(), **options)))
            return started[0]

        yield start
        for sim in started:
            print(*sim.journal, sep="\n")
            assert sim.violations() == []


@pytest.fixture
def sim(simulate):
    """One host with one agent, sales/clerk."""
    return simulate()
