"""One host in one run: its plan, the connection to it, and the progress of its apply."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fleetspec import images
from fleetspec.contract.host import AgentConfig
from fleetspec.engine.connector import FleetConnector
from fleetspec.engine.own_deploys import Change
from fleetspec.errors import FleetspecError
from fleetspec.planning.hostsurvey import HostSurvey
from fleetspec.ssh.control import Control


class Interrupted(FleetspecError):
    """The operator asked to stop, and this host had not switched yet."""


@dataclass
class Progress:
    report: Callable[[str, str], None] = lambda stage, text: None
    should_stop: Callable[[], bool] = lambda: False
    switched: bool = False
    invocation: bytes = b""  # systemd's id of the scheduler process that passed the health check
    passed_at: float | None = None  # when it passed, by the host's clock
    vouched: bool = False
    tried: Sequence[AgentConfig] = ()  # the agents that were proven before the switch
    deployed: set[str] = field(default_factory=set)  # the stages of the fleet's own deploys
    plan_again: Callable[[], None] = lambda: None  # after those of `before` have changed the host

    def step(self, stage: str, text: str) -> str:
        """Announce an operation, and return its name for pyinfra."""
        if self.should_stop() and not self.switched:
            raise Interrupted
        self.report(stage, text)
        return stage


@dataclass(eq=False, repr=False)
class Target(HostSurvey):
    connector: FleetConnector
    progress: Progress = field(default_factory=Progress)
    tars: dict[str, Path] = field(default_factory=dict)  # the artifacts that are already built
    deploy_changes: Sequence[Change] = ()  # what the fleet's own deploys would do

    def scheduler(self) -> contextlib.AbstractContextManager[Control]:
        return contextlib.closing(Control(self.connector.connection))

    def say(self, stage: str, text: str) -> None:
        self.progress.report(stage, text)

    def tar_of(self, artifact: str) -> Path:
        fleet, pins = self.intent.fleet, self.intent.lock.inputs
        return self.tars.get(artifact) or images.build(fleet, artifact, pins=pins)
