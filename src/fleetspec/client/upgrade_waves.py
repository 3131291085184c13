"""Moves instances to the current guest and Firecracker, in the waves of the fleet's `rollout`."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fleetspec.client import restarts
from fleetspec.client.fleet import Answers, ask_hosts
from fleetspec.client.host import HostClient
from fleetspec.contract import control
from fleetspec.errors import FleetspecError
from fleetspec.placement.waves import Wave, waves
from fleetspec.spec import Fleet


@dataclass
class UpgradeWaves:
    fleet: Fleet
    outdated: Answers[list[control.InstanceInfo]]
    say: Callable[[str], None]
    timeout: float  # for one restart
    restarted: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # by instance
    host_failures: dict[str, FleetspecError] = field(default_factory=dict)
    stopped_because: str = ""  # empty unless a wave was left out
    _failing_hosts: set[str] = field(default_factory=set)

    def run(self) -> None:
        """As in an apply, a host that could not be asked counts against its group's limit."""
        self._record(self.outdated.failures)
        due = [host for host, own in self.outdated.results.items() if own]
        planned = waves(self.fleet, due)
        for wave in planned:
            self.stopped_because = self._excess_up_to(wave.group)
            if self.stopped_because:
                return
            if len(planned) > 1:
                names = ", ".join(wave.hosts)
                self.say(f"Wave {wave.number} of {len(planned)} ({wave.group}): {names}")
            self._on_each(wave.hosts, self._restart)
            if wave is not planned[-1] and not self._excess_up_to(wave.group):
                self._soak(wave)

    def _excess_up_to(self, group: str) -> str:
        """Describe the first group, up to this one, that has more failed hosts than it allows."""
        for stage in self.fleet.rollout:
            count = sum(self.fleet.hosts[name].group == stage.group for name in self._failing_hosts)
            if count > stage.max_failures:
                limit = f"its max_failures is {stage.max_failures}"
                return f"{count} failed in group {stage.group}, and {limit}"
            if stage.group == group:
                break
        return ""

    def _restart(self, client: HostClient) -> None:
        instances = self.outdated.results[client.host.name]
        quarantined = {instance.name for instance in instances if instance.quarantined}
        for name, failure in restarts.restart(client, instances, self.timeout):
            if failure is None:
                self.restarted.append(name)
                self.say(f"restarted {name}")
                continue
            self.failed[name] = failure
            if name not in quarantined:  # Leaving one alone says nothing about the new guest.
                self._failing_hosts.add(client.host.name)

    def _soak(self, wave: Wave) -> None:
        if wave.soak:
            self.say(f"Soaking group {wave.group} for {math.ceil(wave.soak)} s")
            time.sleep(wave.soak)
        self._on_each(wave.hosts, self._check)

    def _check(self, client: HostClient) -> None:
        earlier = self.outdated.results[client.host.name]
        were_well = {each.name for each in earlier if not _ailment(each)} & {*self.restarted}
        for instance in client.call(control.INSTANCES):
            if instance.name in were_well and (ailment := _ailment(instance)):
                self.failed[instance.name] = f"it restarted, and then failed: {ailment}"
                self._failing_hosts.add(client.host.name)

    def _on_each(self, names: Iterable[str], work: Callable[[HostClient], None]) -> None:
        hosts = [self.fleet.hosts[name] for name in names if name not in self.host_failures]
        self._record(ask_hosts(hosts, work).failures)

    def _record(self, failures: dict[str, FleetspecError]) -> None:
        self.host_failures |= failures
        self._failing_hosts.update(failures)


def _ailment(instance: control.InstanceInfo) -> str:
    if instance.crashes.looping:
        return "it is crash-looping"
    # An instance is also not coherent, for a moment, while it wakes or is being saved.
    return "" if instance.coherent else instance.problem or ""
