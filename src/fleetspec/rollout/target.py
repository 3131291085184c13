"""One host in one run: what it should have, what it has, and the way to it."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import msgspec
from pyinfra.api.host import Host as PyinfraHost

from fleetspec import images
from fleetspec.engine.connector import COMMAND_SECONDS, FleetConnector, complaint_of
from fleetspec.errors import FleetspecError
from fleetspec.planning.history import Commit
from fleetspec.planning.hostplan import HostPlan
from fleetspec.planning.observed import Observed
from fleetspec.planning.release import WantedRelease
from fleetspec.render.desired import DesiredHost
from fleetspec.rollout.hostlock import HostLock
from fleetspec.spec import Fleet, Host
from fleetspec.ssh.connection import Connection
from fleetspec.ssh.control import Control
from fleetspec.ssh.errors import HostError, printable

# Host, stage, text.
Progress = Callable[[str, str, str], None]


class Interrupted(FleetspecError):
    """The operator asked to stop, and this host had not switched yet."""


@dataclass(eq=False, repr=False)
class Target:
    fleet: Fleet
    host: Host
    desired: DesiredHost
    commit: Commit | None
    pyinfra_host: PyinfraHost
    pins: images.pins.Pins
    progress: Progress = lambda host, stage, text: None
    should_stop: Callable[[], bool] = lambda: False

    # Filled by the survey.
    error: FleetspecError | None = None
    lock: HostLock | None = None
    observed: Observed = field(init=False)
    observed_at: float = 0.0
    release: WantedRelease = field(init=False)
    plan: HostPlan = field(init=False)
    storage_id: str = ""  # the deploys make one if the storage has none
    storage_id_is_recorded: bool = False
    record_storage_id: Callable[[str], None] = field(init=False)

    # Filled as the deploys run.
    tars: dict[str, Path] = field(default_factory=dict)
    staged: str = ""
    switched: bool = False
    invocation: bytes = b""
    passed_at: float | None = None
    vouched: bool = False

    @property
    def name(self) -> str:
        return self.host.name

    @property
    def connector(self) -> FleetConnector:
        assert isinstance(self.pyinfra_host.connector, FleetConnector)
        return self.pyinfra_host.connector

    def scheduler(self) -> contextlib.AbstractContextManager[Control]:
        return contextlib.closing(Control(self.connector.connection))

    def exclude(self, reason: str) -> None:
        self.plan = msgspec.structs.replace(self.plan, state="failed", errors=(reason,))

    def host_time(self) -> float:
        return self.observed.now + time.monotonic() - self.observed_at

    def say(self, stage: str, text: str) -> None:
        self.progress(self.name, stage, text)

    def step(self, stage: str, text: str) -> str:
        """Announce an operation, and give its name for pyinfra."""
        if self.should_stop() and not self.switched:
            raise Interrupted
        self.say(stage, text)
        return stage

    def tar_of(self, artifact: str) -> Path:
        return self.tars.get(artifact) or images.build(self.fleet, artifact, pins=self.pins)

    def run(
        self,
        argv: list[str],
        stdin: bytes | IO[bytes] = b"",
        timeout: float = COMMAND_SECONDS,
        connection: Connection | None = None,
    ) -> str:
        """Run a step under the host's lock."""
        assert self.lock
        way = connection or self.connector.connection
        result = way.run(self.lock.fenced(argv), stdin=stdin, timeout=timeout)
        if result.status:
            raise HostError(self.name, complaint_of(result))
        return printable(result.stdout)
