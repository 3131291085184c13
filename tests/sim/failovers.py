"""Seeded schedules on three hosts: writes, under partitions, pauses, skew and bucket faults."""

import itertools
import random

from fleetspec.contract import control
from tests.sim import bucket, fleets
from tests.sim.internals import Refused
from tests.sim.operation import Disconnected, Stuck
from tests.sim.schedules import outcome_of
from tests.sim.simulation import Simulation

NAMES = (
    *(f"sales/crowd/{number}" for number in (1, 2, 3)),
    *(f"sales/desk/{user}" for user in ("ann", "bob", "zoe")),
)
KINDS = (
    *("double_owners", "lost_instances", "lost_writes", "manual_steps", "stuck_operations"),
    *("double_resumes", "repeated_generations", "unexpected_errors"),
)
FAILPOINTS = (
    *("failover.renewed", "failover.claimed", "failover.taken", "failover.recorded"),
    *("log.replicated", "log.written", "cold.verified", "cold.committed", "cold.downloaded"),
    "move.ceded",
)
FAULTS = (
    "power_cut",
    "isolate",
    "cut_bucket",
    "outage",
    "partition",
    "pause",
    "crash",
    "step_clock",
)

_SAMPLE_SECONDS = 0.5


def run(seed):
    return outcome_of(Schedule(seed), seed)


class Schedule:
    def __init__(self, seed):
        self.random = random.Random(f"failover {seed}")
        cold = {"cold_after": "30s"} if self.random.random() < 0.5 else {}
        self.sim = Simulation(fleets.spec(suspend=cold), seed)
        self.faults, self._faults_end = 0, 0.0
        self._writes, self._doubles = [], {}

    def play(self):
        sim, choose = self.sim, self.random
        sim.world.has_failover = True
        for host in sim.hosts.values():
            host.clock.rate, host.clock.skew = choose.uniform(0.91, 1.09), choose.uniform(-900, 900)
        sim.advance(20)
        self._sample()
        for _ in range(choose.randint(3, 6)):
            for _ in range(choose.randint(1, 4)):
                self._write(choose.choice(NAMES))
                sim.advance(choose.choice((0, 0.01, 1, 8)))
            fault, host = choose.choice(FAULTS), choose.choice(list(sim.hosts.values()))
            seconds = choose.choice((3, 30, 45, 62, 70, 80, 200))
            self.faults += 1
            self._faults_end = max(self._faults_end, sim.kernel.now + seconds)
            sim.note(f"fault: {fault} of {host.name} for {seconds} s")
            getattr(self, fault)(host, seconds)
            sim.advance(choose.choice((0, 5, 40, 65, 75, 100)))
        sim.advance(max(0, self._faults_end - sim.kernel.now))
        sim.clear_failpoints()
        fleets.heal(sim)
        sim.advance(3 * fleets.AFTER)
        return [*self._check(), *(("double_owners", text) for text in self._doubles.values())]

    def power_cut(self, host, seconds):
        host.reboot(seconds)

    def isolate(self, host, seconds):
        self.cut_bucket(host, seconds)
        self._partition({frozenset((host.name, other)) for other in self.sim.hosts}, seconds)

    def cut_bucket(self, host, seconds):
        host.bucket_fault = self.random.choice(bucket.FAULTS)
        self.sim.after(seconds, lambda: setattr(host, "bucket_fault", None))

    def outage(self, _, seconds):
        for host in self.sim.hosts.values():
            self.cut_bucket(host, seconds + self.random.uniform(0, 3))

    def partition(self, _, seconds):
        self._partition({frozenset(self.random.sample(fleets.HOSTS, 2))}, seconds)

    def pause(self, host, seconds):
        host.pause(seconds)

    def crash(self, host, seconds):
        if self.random.random() < 0.3:
            host.crash(seconds)
        else:
            self.sim.crash_at(self.random.choice(FAILPOINTS), self.random.randrange(3))

    def step_clock(self, host, _):
        host.clock.skew += self.random.uniform(-300, 300)

    def _partition(self, pairs, seconds):
        self.sim.partitions |= pairs
        self.sim.after(seconds, lambda: self.sim.partitions.difference_update(pairs))

    def _write(self, name):
        """A caller may reach any host, so every host is asked, each with a fact of its own."""
        for host in self.sim.hosts.values():
            if host.scheduler:
                fact = f"fact-{len(self._writes)}"
                self._writes.append(
                    (name, fact, host.begin_request(name, fact, self.random.choice((0, 2))))
                )

    def _sample(self):
        for name in NAMES:
            if len(serving := fleets.owners(self.sim, name)) > 1:
                hosts = " and ".join(host.name for host in serving)
                self._doubles.setdefault(name, f"{hosts} serve {name} at {self.sim.kernel.now:.1f}")
        self.sim.after(_SAMPLE_SECONDS, self._sample)

    def _check(self):
        sim = self.sim
        for name, door in zip(NAMES, itertools.cycle(sim.hosts.values())):
            try:
                disk = fleets.eventually(sim, door, name, 60).disk
            except Stuck as error:
                yield "stuck_operations", str(error)
            except (Refused, Disconnected) as error:
                yield "lost_instances", f"{name} does not answer: {error}"
            else:
                acknowledged = {f for n, f, write in self._writes if n == name and write.succeeded}
                for fact in sorted(acknowledged - set(disk)):
                    yield "lost_writes", f"{fact} is not on the disk of {name}"
        for host in sim.hosts.values():
            if (standing := host.call(control.HEALTH).standing) != "member":
                yield "manual_steps", f"{host.name} is {standing}"
