"""Seeded schedules: concurrent operations and faults on one host, and then a check of the rules."""

import contextlib
import hashlib
import random
from dataclasses import dataclass

from fleetspec.contract import control, users
from tests.sim import internals, invariants, releases
from tests.sim.machine import GIB
from tests.sim.operation import PATIENCE_SECONDS
from tests.sim.simulation import Simulation
from tests.support import specs

# "ann" sorts before the keys of forks, and "zoe" after them.
INSTANCES = ("clerk", "desk/ann", "desk/zoe", "crowd/1", "crowd/2", "crowd/3")
# Real work can fail just before each of these.
FALLIBLE = (
    *("wake.verified", "wake.jailed", "wake.unsealed", "wake.loaded"),
    *("capture.frozen", "capture.paused", "capture.taken", "sleep.sealed", "sleep.signed"),
    *("checkpoint.cloned", "checkpoint.sealed", "checkpoint.signed"),
    *("restore.saved", "restore.unpacked", "capture.layered", "sleep.patched"),
    *("compaction.merged", "compaction.placed", "compaction.signed"),
)
FAILPOINTS = (
    *FALLIBLE,
    *("wake.spent", "wake.resumed", "wake.greeted", "wake.released"),
    *("sleep.committed", "sleep.ended", "checkpoint.committed", "restore.committed"),
    *("restart.signalled", "move.held"),
)
OPERATIONS = {
    "write": 10,
    "herd": 1,
    "sleep": 4,
    "checkpoint": 3,
    "restore": 3,
    "fork": 2,
    "erase": 2,
    "quarantine": 1,
    "release": 1,
    "rename": 1,
    "upgrade": 1,
    "hold": 2,
}
FAULTS = {
    "fail_step": 3,
    "stall_step": 3,
    "crash_step": 4,
    "crash": 1,
    "reboot": 1,
    "kill_vm": 2,
    "hang_guest": 1,
    "crash_agent": 1,
    "fail_commits": 2,
    "fill_disk": 1,
    "cancel": 3,
}
_PAUSES = (0, 0, 0, 0.003, 0.01, 0.03, 0.1, 0.5, 3)


@dataclass(frozen=True)
class Outcome:
    seed: int
    violations: list  # Pairs of a kind and a description.
    faults: int  # How many really happened.
    journal: list

    @property
    def fingerprint(self):
        text = "\n".join(self.journal).replace(str(releases.workspace()), "")
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def run(seed):
    return outcome_of(Schedule(seed), seed)


def outcome_of(schedule, seed):
    with schedule.sim as sim:
        found = schedule.play()
        violations = [*found, *sim.violations()]
    return Outcome(seed, violations, schedule.faults, sim.journal)


def spec(clerk="clerk", image="web"):
    common = {"image": image, "suspend": "brief"}
    agents = {
        clerk: common | ({} if clerk == "clerk" else {"renamed_from": "clerk"}),
        "desk": common | {"per_user": {"max": 20}},
        "crowd": {"count": 3, "suspend": "brief", "image": "warm"},
    }
    agents["crowd"]["hooks"] = {"quiesce": ["true"], "after_restore": ["true"]}
    # Some wakes find a ready file, and the others unseal their layers.
    brief = {"idle_after": "5s", "ready_for": "1s"}
    document = specs.document(agents, suspend_policies={"brief": brief})
    web = document["images"]["web"]
    document["images"] |= {"next": web, "broken": web, "warm": web | {"start": "warm"}}
    return document


class Schedule:
    def __init__(self, seed):
        self.random = random.Random(f"schedule {seed}")
        self.sim = Simulation(spec(), seed)
        self.history = invariants.History()
        self.faults = 0
        self._clerk, self._image = "clerk", "web"
        # Operations meet more often when they have few instances to choose from.
        self._focus = self.random.sample(INSTANCES, self.random.choice((1, 1, 2, 3)))
        self._failpoints = []
        self._faults_end = 0.0
        self._moving = set()
        self._serial = 0

    def play(self):
        # A schedule is too short to grow a chain of the usual length.
        with internals.compacting_beyond(self.random.choice((1, 2, 8))):
            return self._play()

    def _play(self):
        sim, choose = self.sim, self.random
        sim.guests.reports_free_pages = choose.random() < 0.5
        sim.guests.revision = choose.choice((0, 1, 1, 1))
        sim.guests.failing_images.add("broken")
        sim.host.hardware.total_memory = choose.choice((1, 8, 8)) * GIB
        for instance in self._focus:
            self.write(instance).wait()
            for prepare in (self.checkpoint, self.fork, self.sleep):
                if choose.random() < 0.4:
                    prepare(instance).wait()
        steps = self._pick(OPERATIONS, choose.randint(4, 10))
        # Some schedules repeat a few kinds of operation, which makes rare meetings common.
        if choose.random() < 0.5:
            steps = choose.choices(choose.sample(list(OPERATIONS), 4), k=len(steps))
        for fault in self._pick(FAULTS, choose.randint(1, 3)):
            steps.insert(choose.randrange(len(steps)), fault)
        with sim.operator():
            self.write(self._target())
            for step in steps:
                getattr(self, step)(self._target())
                if step in OPERATIONS and (pause := choose.choice(_PAUSES)):
                    sim.advance(pause)
            self.write(self._target())
            sim.advance(0.01)
            if not (self.faults or any(each.reached for each in self._failpoints)):
                self.crash(None)
            sim.kernel.run(PATIENCE_SECONDS, self._is_quiet)
        self.faults += sum(bool(each.reached) for each in self._failpoints)
        sim.clear_failpoints()
        # The longer wait lets idle agents fall asleep, so that the check must wake them.
        sim.advance(max(0, self._faults_end - sim.kernel.now) + choose.choice((1.5, 1.5, 8)))
        return invariants.check(sim, self.history, spec(self._clerk, self._image))

    def write(self, instance):
        fact, seconds = self._unique("fact"), self.random.choice((0, 0, 0.02, 1))
        operation = self.sim.begin_request(self._name(instance), fact, seconds)
        return self.history.add("write", instance, operation, fact)

    def herd(self, _):
        for instance in INSTANCES:
            self.write(instance)

    def sleep(self, instance):
        return self._call("sleep", control.SLEEP, instance)

    def checkpoint(self, instance):
        name = self._unique("saved")
        return self._call("checkpoint", control.CHECKPOINT, instance, name, snapshot=name)

    def restore(self, instance):
        if saved := self.history.of("checkpoint", instance):
            name = self.random.choice(saved).detail
            self._call("restore", control.RESTORE, instance, name, snapshot=name)
        else:
            self.checkpoint(instance)

    def fork(self, instance):
        return self._call("fork", control.FORK, instance, count=self.random.choice((1, 1, 2)))

    def erase(self, instance):
        self._call("erase", control.ERASURE, instance)

    def quarantine(self, instance):
        self._call("quarantine", control.QUARANTINE, instance)

    def release(self, instance):
        self._call("release", control.QUARANTINE, instance, release=True)

    def rename(self, _):
        self._clerk = "teller"
        self._reload()

    def upgrade(self, _):
        self._image = self.random.choice(("next", "next", "broken"))
        self._reload()

    def hold(self, instance):
        """Begin the last step of a move, and give the move up soon after."""
        agent, _, key = self._name(instance).removeprefix("sales/").partition("/")
        unit = f"sales/{agent}/{users.shard_key(key) if agent == 'desk' else key}".rstrip("/")
        if unit in self._moving:  # Only one operator at a time has the host's lock.
            return
        self._moving.add(unit)
        held = self.sim.begin_call(control.DEPART, unit=unit, final=True)
        self.history.add("hold", instance, held)

        def let_go():
            if held.done:
                self._moving.remove(unit)
                self.history.add("let go", instance, self.sim.begin_call(control.LET_GO, unit=unit))
            else:
                self.sim.after(1, let_go)

        self.sim.after(0.2, let_go)

    def fail_step(self, _):
        self._failpoints.append(self.sim.fail_at(FALLIBLE, self.random.randrange(8)))

    def stall_step(self, _):
        failpoint = self.sim.pause_at(FAILPOINTS, self.random.randrange(12))
        self._failpoints.append(failpoint)
        self.sim.after(self._duration(1, 5, 20), failpoint.resume)

    def crash_step(self, _):
        self.history.has_crashes = True
        self._failpoints.append(self.sim.crash_at(FAILPOINTS, self.random.randrange(16)))

    def crash(self, _):
        self.history.has_crashes = True
        self._happens("a crash")
        self.sim.crash()

    def reboot(self, _):
        self.history.has_crashes = True
        self._happens("a reboot")
        self.sim.reboot()

    def kill_vm(self, _):
        if machine := self._machine("a VM dies"):
            machine.die()

    def hang_guest(self, _):
        if machine := self._machine("a guest hangs for a while"):
            machine.hang(seconds=self._duration(1, 15))

    def crash_agent(self, _):
        if machine := self._machine("an agent crashes", lambda each: each.guest.serves):
            machine.crash_agent()

    def fail_commits(self, _):
        self._for_a_while(self.sim.host, "commits_fail", True, False)

    def fill_disk(self, _):
        hardware = self.sim.host.hardware
        self._for_a_while(hardware, "free_storage", 0, hardware.total_storage)

    def cancel(self, _):
        def hang_up():
            if unfinished := self.history.unfinished():
                operation = self.random.choice(unfinished)
                if not operation.label.startswith("let_go"):
                    self._happens(f"a caller hangs up: {operation.label}")
                    operation.cancel()

        self.sim.after(self.random.uniform(0, 0.08), hang_up)

    def _is_quiet(self):
        return not (self._moving or self.history.unfinished())

    def _for_a_while(self, owner, attribute, faulty, sound):
        self.history.has_failed_commits = True
        self._happens(f"{attribute} is {faulty}")
        setattr(owner, attribute, faulty)
        self.sim.after(self._duration(0.02, 0.2, 3), lambda: setattr(owner, attribute, sound))
        self.sim.after(self.random.uniform(0, 3), self.sim.collect_garbage)

    def _duration(self, *choices):
        seconds = self.random.choice(choices)
        self._faults_end = max(self._faults_end, self.sim.kernel.now + seconds)
        return seconds

    def _machine(self, fault, suits=lambda _: True):
        machines = self.sim.host.hardware.machines
        with contextlib.suppress(IndexError):
            machine = self.random.choice([m for m in machines if m.guest and suits(m)])
            self._happens(f"{fault}: {machine.id}")
            return machine
        return None

    def _happens(self, fault):
        self.faults += 1
        self.sim.note(f"fault: {fault}")

    def _reload(self):
        (operation,) = self.sim.begin_apply(spec(self._clerk, self._image))
        self.history.add("reload", None, operation)

    def _call(self, kind, call, target, detail=None, **fields):
        operation = self.sim.begin_call(call, instance=self._name(target), **fields)
        return self.history.add(kind, target, operation, detail)

    def _name(self, instance):
        return f"sales/{self._clerk if instance == 'clerk' else instance}"

    def _target(self):
        return self.random.choice(self._focus)

    def _pick(self, weights, count):
        return self.random.choices(list(weights), list(weights.values()), k=count)

    def _unique(self, word):
        self._serial += 1
        return f"{word}-{self._serial}"
