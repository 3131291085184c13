"""What the survey knows about one host: what it should have, what it has, and its plan."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from fleetspec.errors import FleetspecError
from fleetspec.planning.hostplan import HostPlan
from fleetspec.planning.intent import Intent
from fleetspec.planning.observed import Observed
from fleetspec.planning.release import WantedRelease
from fleetspec.render.desired import DesiredHost
from fleetspec.spec import Host


@dataclass(eq=False, repr=False)
class HostSurvey:
    intent: Intent
    name: str
    error: FleetspecError | None = field(default=None, init=False)
    observed: Observed = field(init=False)
    observed_at: float = field(init=False)  # by the monotonic clock
    desired: DesiredHost = field(init=False)
    release: WantedRelease = field(init=False)
    plan: HostPlan = field(init=False)
    storage_id: str = field(init=False)  # the id that the storage has, or that it will be given
    record_storage_id: Callable[[], None] | None = field(init=False)  # None if fleet.lock has it

    @property
    def host(self) -> Host:
        return self.intent.fleet.hosts[self.name]

    def exclude(self, reason: str) -> None:
        self.plan = msgspec.structs.replace(self.plan, state="failed", errors=(reason,))

    def host_time(self) -> float:
        return self.observed.now + time.monotonic() - self.observed_at
