"""The one fact about a host: a single command, however many agents it has."""

import shlex

from pyinfra.api.facts import FactBase

from fleetspec.engine.scripts import script
from fleetspec.planning import observed


class HostState(FactBase[observed.Observed | None]):
    """The machine, its packages, artifacts, release and units, and what its scheduler says.

    + storage: the storage path
    + artifacts: the artifacts to look at
    """

    def command(self, storage: str, artifacts: list[str]) -> str:
        return shlex.join(script("observe", storage, *artifacts))

    def process(self, output: list[str]) -> observed.Observed | None:
        return observed.parse(output)
