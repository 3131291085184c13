"""The figures that `host bench` measured, as a simulation uses them."""

from pathlib import Path

import msgspec

from fleetspec.contract.bench import Figures, Results
from fleetspec.errors import UsageError
from fleetspec.simulate.cycles import Cycle

_REMEDY = "name a file that `fleetspec host bench --out` wrote"


def read(path: Path) -> Results:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Results)
    except OSError as error:
        raise UsageError(f"--bench: {path}: {error.strerror}; {_REMEDY}") from None
    except ValueError as error:
        raise UsageError(f"--bench: {path} cannot be read ({error}); {_REMEDY}") from None


def closest(results: Results, agent: str, memory: int) -> Figures:
    """Return the agent's own figures, or else those of the agent with the most similar memory."""
    return min(results.agents, key=lambda each: (each.agent != agent, abs(each.memory - memory)))


def cycle(figures: Figures) -> Cycle:
    """Costs add up over many cycles, so these are means."""
    return Cycle(round(figures.sleep.mean + figures.wake.mean, 4), figures.wake.mean)
