"""Reboots hosts wave after wave, until a group has had more failures than it allows.

Each host that is due gets a mark with the id of its boot, and loses it when the run has ended. So a
rerun tells the hosts that still wait from those that have booted since. It checks the latter
first, and they finish their soak.
"""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool  # Its threads do not hold up Ctrl-C.

from fleetspec.errors import FleetspecError, HostLockedError
from fleetspec.placement.waves import Wave, waves
from fleetspec.rollout import reboots
from fleetspec.rollout.host_reboot import HostReboot
from fleetspec.spec import Fleet
from fleetspec.ssh.errors import HostError

_SURVEYS_AT_ONCE = 32


@dataclass
class RebootWaves:
    fleet: Fleet
    hosts: Mapping[str, HostReboot]
    announce: Callable[[str], None]
    patch: bool
    force: bool
    wait: float
    due: list[str] = field(default_factory=list)
    resumed: set[str] = field(default_factory=set)  # the groups that an earlier run left unfinished
    rebooted: list[str] = field(default_factory=list)
    failures: dict[str, FleetspecError] = field(default_factory=dict)
    stopped_because: str = ""

    @property
    def waves(self) -> list[Wave]:
        return waves(self.fleet, self.due)

    def survey(self) -> None:
        """Lock and look at every host, and decide which are due."""

        def look(names: Iterable[str]) -> None:
            self._each(names, lambda host: host.survey(patch=self.patch), _SURVEYS_AT_ONCE)
            for error in self.failures.values():
                if isinstance(error, HostLockedError):
                    raise error

        # Of two runs that start at once, the one that gets the first host gets them all.
        first, *others = sorted(self.hosts)
        look([first])
        look(others)
        seen = self._healthy(self.hosts)
        self.resumed = {host.host.group for host in seen if host.boot.mark}
        self.due = [host.name for host in seen if self._is_due(host)]

    def run(self) -> None:
        for stage in self.fleet.rollout:
            if self._is_over_limit(stage.group, stage.max_failures):
                return
        self._each(self.due, HostReboot.mark, _SURVEYS_AT_ONCE)
        planned = self.waves
        for stage in self.fleet.rollout:
            self._check_earlier(stage.group, stage.soak if planned else 0)
            if self._is_over_limit(stage.group, stage.max_failures):
                return
            for wave in (each for each in planned if each.group == stage.group):
                names = ", ".join(wave.hosts)
                self.announce(f"Wave {wave.number} of {len(planned)} ({wave.group}): {names}")
                self._each(wave.hosts, self._reboot)
                if not self._is_over_limit(wave.group, wave.max_failures):
                    self._soak(wave.group, wave.hosts, wave.soak)
                if self._is_over_limit(wave.group, wave.max_failures):
                    return
        self._each(self.hosts, HostReboot.unmark, _SURVEYS_AT_ONCE)

    def _is_due(self, host: HostReboot) -> bool:
        wants_all = not self.patch and host.host.group not in self.resumed
        still_waits = host.boot.mark is not None and host.boot.mark.boot == host.boot.id
        return wants_all or still_waits or host.has_news

    def _reboot(self, host: HostReboot) -> None:
        host.mark()  # Sleepers may have been stranded or cold-started since the first mark.
        host.go_down(force=self.force)
        host.say("reboot", "its agents are saved, and it is rebooting")
        self.rebooted.append(host.name)
        kernel = host.await_return(self.wait).kernel
        if reboots.stays_locked(host.host):
            remedy = f"run `fleetspec apply --limit {host.name}`"
            raise HostError(host.name, f"it is back, with its storage locked; {remedy}")
        host.say("check", f"back, on the kernel {kernel}")
        if self.patch and host.next_kernel not in (None, kernel):
            problem = f"it booted the kernel {kernel}, and not {host.next_kernel}"
            raise HostError(host.name, f"{problem}; look at its boot loader's settings")
        host.check()
        host.check_agents()
        host.say("done", "healthy")

    def _check_earlier(self, group: str, soak: float) -> None:
        """Check the hosts that an unfinished run has rebooted, and let them finish their soak."""
        members = (host for host in self._healthy(self.hosts) if host.host.group == group)
        done = {h.name: h.boot.uptime for h in members if h.boot.mark and h.name not in self.due}
        if done:
            self.announce(f"Checking the hosts that were rebooted earlier: {', '.join(done)}")
            self._each(done, HostReboot.check, _SURVEYS_AT_ONCE)
            self._each(done, HostReboot.check_agents, _SURVEYS_AT_ONCE)
            self._soak(group, done, soak - min(done.values()))

    def _soak(self, group: str, names: Iterable[str], seconds: float) -> None:
        if seconds > 0 and (soaking := [host.name for host in self._healthy(names)]):
            self.announce(f"Soaking group {group} for {math.ceil(seconds)} s")
            time.sleep(seconds)
            self._each(soaking, _check_after_soak)

    def _is_over_limit(self, group: str, limit: int) -> bool:
        failed = sum(self.hosts[name].host.group == group for name in self.failures)
        if failed > limit:
            self.stopped_because = (
                f"{failed} failed in group {group}, and its max_failures is {limit}"
            )
        return failed > limit

    def _healthy(self, names: Iterable[str]) -> list[HostReboot]:
        return [self.hosts[name] for name in names if name not in self.failures]

    def _each(
        self, names: Iterable[str], work: Callable[[HostReboot], None], at_once: int | None = None
    ) -> None:
        def attempt(host: HostReboot) -> None:
            try:
                work(host)
            except FleetspecError as error:
                self.failures[host.name] = error
                if isinstance(error, HostError):
                    host.say("failed", error.problem)

        if hosts := self._healthy(names):
            with ThreadPool(min(len(hosts), at_once or len(hosts))) as pool:
                pool.map(attempt, hosts, chunksize=1)


def _check_after_soak(host: HostReboot) -> None:
    host.check()
    host.say("soak", "still healthy")
