"""The pyinfra facts about a host. None of them changes it."""

import shlex

from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.facts import FactBase

from fleetspec.contract.control import Health
from fleetspec.engine import observation
from fleetspec.engine.connector import FleetConnector
from fleetspec.engine.scripts import script
from fleetspec.planning import observed


class HostState(FactBase[observed.Observed | None]):
    """Everything that a plan needs, in one command however many agents the host has.

    + storage: the storage path
    + artifacts: the artifacts to look at
    """

    def command(self, storage: str, artifacts: list[str]) -> str:
        return shlex.join(observation.command(storage, artifacts))

    def process(self, output: list[str]) -> observed.Observed | None:
        return observed.parse(output)


class ArtifactIsIntact(FactBase[bool | None]):
    """Whether the directory `path` holds an undamaged artifact."""

    def command(self, path: str) -> str:
        return shlex.join(script("intact", path))

    def process(self, output: list[str]) -> bool:
        return output[-1] == "yes"


class SchedulerHealth(FactBase[Health | None]):
    """What the scheduler has loaded, or None if it does not answer."""

    def command(self) -> str:
        return shlex.join(script("release", "ask_health")) + " || true"

    def process(self, output: list[str]) -> Health | None:
        return observed.decode_reply("\n".join(output).encode(), Health)


def observe(connector: FleetConnector, storage: str, artifacts: list[str]) -> observed.Observed:
    # The script waits until no step holds the host's step lock, so it must not run as one.
    lock, connector.lock = connector.lock, None
    try:
        found = connector.host.get_fact(HostState, storage, artifacts, _timeout=observation.SECONDS)
    except PyinfraError:
        found = None
    finally:
        connector.lock = lock
    if found is None:
        raise observation.failure(connector.host.name, connector.last_error)
    return found
