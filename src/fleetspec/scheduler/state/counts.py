"""Counts of the instances, kept as rows change, so that no budget or report reads them all."""

import math
import sys
from collections import Counter, defaultdict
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
    shared_files: tuple[str, ...]


class InstanceCounts:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self.has_seen_group = False  # Some row has had the state of a consistency group.
        # It is called with an instance's id whenever its row is saved as `stopped`.
        self.on_stopped: Callable[[str], None] = lambda _: None
        # It is called with an instance's id when its agent or its stored bytes change.
        self.on_stored: Callable[[str], None] = lambda _: None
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
        self.without_digests: set[str] = set()  # those whose `secret_digests` are not recorded
        self.shared_files: Counter[str] = Counter()  # the users of each template and artifact
        self._last_used: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)  # no forks
        self._expiries: dict[str, float] = {}
        self._first_expiry = math.inf  # or earlier, if that instance has changed since

    def __contains__(self, instance_id: str) -> bool:
        return instance_id in self._entries

    def enter(self, row: InstanceRow) -> None:
        earlier = self._entries.get(row.id)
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
            tuple(map(sys.intern, row.shared_files)),
        )
        self._count(entry, 1)
        if not earlier or (earlier.agent, earlier.stored_bytes) != (row.agent, row.stored_bytes):
            self.on_stored(row.id)
        if not entry.is_fork:
            self._last_used[row.tenant, row.agent][row.id] = row.last_used
        timeout = row.sandbox.due if row.sandbox else None
        if due := min(filter(None, (row.expires, timeout)), default=None):
            self._expiries[row.id] = due
            self._first_expiry = min(self._first_expiry, due)
        if row.secret_digests is None:
            self.without_digests.add(row.id)
        if row.awaited_calls and row.state == "asleep":
            self.waiting.add(row.id)
        if row.interrupted and row.state == "asleep":
            self.interrupted.add(row.id)
        behind = row.awaited_cut or (row.group and (row.group.kept_against or row.group.switch))
        if row.problems or row.notice or row.quarantined or row.crashes or behind:
            self.noteworthy.add(row.id)

    def remove(self, instance_id: str) -> None:
        for ids in (self.noteworthy, self.may_run, self.waiting, self.interrupted):
            ids.discard(instance_id)
        self.without_digests.discard(instance_id)
        self._expiries.pop(instance_id, None)
        if entry := self._entries.pop(instance_id, None):
            self._count(entry, -1)
            self._last_used[entry.tenant, entry.agent].pop(instance_id, None)

    def agent_of(self, instance_id: str) -> tuple[str, str] | None:
        entry = self._entries.get(instance_id)
        return (entry.tenant, entry.agent) if entry else None

    def levels(self) -> set[tuple[tuple[str, str, str], int]]:
        """Return each instance's tenant, agent and id, with its stored bytes."""
        return {((e.tenant, e.agent, each), e.stored_bytes) for each, e in self._entries.items()}

    def unused_since(self, tenant: str, agent: str, moment: float) -> list[str]:
        return [each for each, used in self._last_used[tenant, agent].items() if used < moment]

    def past_lifetime(self, now: float) -> list[str]:
        if now < self._first_expiry:
            return []
        self._first_expiry = min(self._expiries.values(), default=math.inf)
        return [each for each, expires in self._expiries.items() if expires <= now]

    def _count(self, entry: _Entry, sign: int) -> None:
        self.states[entry.state] += sign
        self.originals[entry.tenant, entry.agent] += 0 if entry.is_fork else sign
        self.of_agent[entry.tenant, entry.agent] += sign
        self.stored_by_agent[entry.tenant, entry.agent] += sign * entry.stored_bytes
        self.sleep_bytes_by_agent[entry.tenant, entry.agent] += sign * entry.sleep_bytes
        self.instances[entry.tenant] += sign
        for name in entry.shared_files:
            self.shared_files[name] += sign
        self.stored_bytes[entry.tenant] += sign * entry.stored_bytes
