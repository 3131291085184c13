"""What must hold after any schedule. The rules about VMs are checked as they run, in machine.py."""

import math
from dataclasses import dataclass

from fleetspec.contract import control
from tests.sim.internals import Refused
from tests.sim.operation import Disconnected, Operation, Stuck

KINDS = (
    "lost_writes",
    "stuck_operations",
    "double_resumes",
    "over_admissions",
    "repeated_generations",
    "silent_memory_losses",
    "unavailable_instances",
    "unexpected_errors",
)
_TRIES = 8


@dataclass(frozen=True)
class Entry:
    kind: str
    instance: str | None  # By its first name, without the tenant.
    operation: Operation
    detail: str | None  # A write's fact, or a checkpoint's name.

    def may_follow(self, other):
        """An operation that did not succeed may still take effect, at any later time."""
        ended = self.operation.ended if self.operation.succeeded else math.inf
        return ended >= other.operation.began


class History:
    def __init__(self):
        self.entries = []
        self.has_crashes = self.has_failed_commits = False

    def add(self, kind, instance, operation, detail=None):
        self.entries.append(Entry(kind, instance, operation, detail))
        return operation

    def of(self, kind, instance):
        return [e for e in self.entries if (e.kind, e.instance) == (kind, instance)]

    def acknowledged(self, kind, instance):
        return [entry for entry in self.of(kind, instance) if entry.operation.succeeded]

    def unfinished(self):
        return [entry.operation for entry in self.entries if not entry.operation.done]

    def may_undo(self, kind, entry):
        return [other for other in self.of(kind, entry.instance) if other.may_follow(entry)]

    def must_survive(self, write):
        """A write may go with an erasure, or with a restore to a checkpoint that could lack it."""
        saved = {e.detail: e.operation.began for e in self.of("checkpoint", write.instance)}
        return not self.may_undo("erase", write) and all(
            saved[restore.detail] > write.operation.ended
            for restore in self.may_undo("restore", write)
        )


def check(sim, history, spec):
    """Once the faults have ended, return the broken rules as pairs of a kind and a text."""
    if stuck := history.unfinished():
        return [("stuck_operations", f"{each.label} waits at {each.position()}") for each in stuck]
    sim.collect_garbage()
    try:
        sim.apply(spec)
        found = []
        for instance in dict.fromkeys(e.instance for e in history.entries if e.instance):
            renamed = instance == "clerk" and "teller" in spec["tenants"]["sales"]["agents"]
            found += _check(sim, history, instance, f"sales/{'teller' if renamed else instance}")
    except Stuck as error:
        return [("stuck_operations", str(error))]
    except (Refused, Disconnected) as error:
        return [("unavailable_instances", f"a call failed after the faults had ended: {error}")]
    except Exception as error:  # One schedule's surprise must not end a run of thousands.
        return [("unexpected_errors", f"the final check raised {error!r}")]
    return found


def _check(sim, history, instance, name):
    listed = {info.name: info for info in sim.call(control.INSTANCES) if info.id}
    info = listed.get(name)
    writes = history.acknowledged("write", instance)
    kept = [write for write in writes if history.must_survive(write)]
    # A quarantine or a notice that could not be written down cannot outlive the scheduler.
    is_excused = history.has_crashes and history.has_failed_commits
    yield from _check_erasures(history, instance, writes, listed)
    yield from _check_forks(sim, history, instance, kept, listed)
    for entry in history.acknowledged("checkpoint", instance):
        if not history.may_undo("erase", entry):
            saved = sim.call(control.SNAPSHOTS, instance=name) if info else ()
            if entry.detail not in [each.name for each in saved]:
                yield "lost_writes", f"the checkpoint {entry.detail} of {name} is gone"
    for entry in history.of("quarantine", instance):
        # A quarantine that could keep no checkpoint still tells its caller that it is in force.
        if not (entry.operation.succeeded or "is stopped, but" in str(entry.operation.error)):
            continue
        undone = history.may_undo("release", entry) or history.may_undo("erase", entry)
        if not (is_excused or undone or (info and info.quarantined)):
            yield "lost_writes", f"the quarantine of {name} is gone"
    if info is None:
        yield from (("lost_writes", f"{write.detail} went with {name}") for write in kept)
        return
    if not kept:
        return
    for result in sim.call(control.VERIFY, instance=name):
        if result.problem:
            yield "lost_writes", f"a snapshot of {name} is damaged: {result.problem}"
    if info.quarantined:
        sim.call(control.QUARANTINE, instance=name, release=True)
    reply = _read(sim, name)
    for write in kept:
        if write.detail not in reply.disk:
            yield "lost_writes", f"{write.detail} is not on the disk of {name}"
    forgotten = set(reply.disk) - reply.memory
    told = reply.notice or info.notice or any(w.operation.value.notice for w in writes)
    if forgotten and not (told or is_excused or _is_loss_reported(sim, name)):
        yield "silent_memory_losses", f"{name} forgot {sorted(forgotten)}"


def _is_loss_reported(sim, name):
    sim.advance(10)  # A supervisor of revision 0 tells of a crash only when it is next asked.
    actions = {event.action for event in sim.events(instance=name)}
    return bool(sim.info(name).notice or actions & {"lose-memory", "restart"})


def _check_erasures(history, instance, writes, listed):
    ids = {info.id for info in listed.values()}
    for erase in history.acknowledged("erase", instance):
        for write in (w.operation for w in writes if w.operation.ended < erase.operation.began):
            if write.value.instance_id in ids:
                yield "lost_writes", f"{write.value.instance_id} outlived its erasure"


def _check_forks(sim, history, instance, kept, listed):
    by_id = {info.id: info for info in listed.values()}
    for entry in history.acknowledged("fork", instance):
        inherited = {w.detail for w in kept if w.operation.ended < entry.operation.began}
        for fork in () if history.may_undo("erase", entry) else entry.operation.value:
            if fork.id not in by_id:
                yield "lost_writes", f"the fork {fork.name} is gone"
            elif missing := inherited - set(_read(sim, by_id[fork.id].name).disk):
                yield "lost_writes", f"the fork {fork.name} lacks {missing}"


def _read(sim, name):
    """A full host refuses a wake until another agent is idle, so a caller tries again."""
    for _ in range(_TRIES - 1):
        try:
            return sim.request(name)
        except (Refused, Disconnected):
            sim.advance(10)
    return sim.request(name)
