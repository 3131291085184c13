"""Counts of the instances, kept as rows change, so that no budget or report reads them all."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from fleetspec.contract.control import State
from fleetspec.scheduler.state.rows import InstanceRow


class _Entry(NamedTuple):
    tenant: str
    agent: str
    state: State
    is_fork: bool
    stored_bytes: int
    sleep_bytes: int
    last_used: float


class InstanceCounts:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self.has_seen_group = False  # Some row has had the state of a consistency group.
        # It is called with an instance's id whenever its row is saved as `stopped`.
        self.on_stopped: Callable[[str], None] = lambda _: None
        self.states: Counter[State] = Counter()
        self.originals: Counter[tuple[str, str]] = Counter()  # by tenant and agent, without forks
        self.instances: Counter[str] = Counter()  # by tenant
        self.stored_bytes: Counter[str] = Counter()  # by tenant
        self.of_agent: Counter[tuple[str, str]] = Counter()  # with forks
        self.stored_by_agent: Counter[tuple[str, str]] = Counter()
        self.sleep_bytes_by_agent: Counter[tuple[str, str]] = Counter()
        self.noteworthy: set[str] = set()  # those with something to tell an operator
        self.may_run: set[str] = set()  # the awake, and scratch ones
        self.waiting: set[str] = set()  # those asleep on a call to the gateway
        self.interrupted: set[str] = set()  # those asleep because of a shutdown

    def enter(self, row: InstanceRow) -> None:
        self.remove(row.id)
        self.has_seen_group |= row.group is not None
        if row.state == "stopped":
            self.on_stopped(row.id)
        if row.scratch or row.state == "awake":
            self.may_run.add(row.id)
        if row.scratch:
            return
        entry = self._entries[row.id] = _Entry(
            sys.intern(row.tenant),
            sys.intern(row.agent),
            row.state,
            row.forked_from is not None,
            row.stored_bytes,
            row.sleep_bytes,
            row.last_used,
        )
        self._count(entry, 1)
        if row.awaited_calls and row.state == "asleep":
            self.waiting.add(row.id)
        if row.interrupted and row.state == "asleep":
            self.interrupted.add(row.id)
        behind = row.awaited_cut or (row.group and (row.group.kept_against or row.group.switch))
        if row.problems or row.notice or row.quarantined or behind:
            self.noteworthy.add(row.id)

    def remove(self, instance_id: str) -> None:
        self.noteworthy.discard(instance_id)
        self.may_run.discard(instance_id)
        self.waiting.discard(instance_id)
        self.interrupted.discard(instance_id)
        if entry := self._entries.pop(instance_id, None):
            self._count(entry, -1)

    def unused_since(self, tenant: str, agent: str, moment: float) -> list[str]:
        return [
            instance_id
            for instance_id, entry in self._entries.items()
            if entry.last_used < moment
            and (entry.tenant, entry.agent, entry.is_fork) == (tenant, agent, False)
        ]

    def _count(self, entry: _Entry, sign: int) -> None:
        self.states[entry.state] += sign
        self.originals[entry.tenant, entry.agent] += 0 if entry.is_fork else sign
        self.of_agent[entry.tenant, entry.agent] += sign
        self.stored_by_agent[entry.tenant, entry.agent] += sign * entry.stored_bytes
        self.sleep_bytes_by_agent[entry.tenant, entry.agent] += sign * entry.sleep_bytes
        self.instances[entry.tenant] += sign
        self.stored_bytes[entry.tenant] += sign * entry.stored_bytes
