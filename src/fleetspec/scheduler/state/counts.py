"""Counts of the instances, kept as rows change, so that no budget or report reads them all.

An ordinary sleeper takes no memory here.
"""

import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from fleetspec.contract.control import State
from fleetspec.scheduler.state.due_times import DueTimes
from fleetspec.scheduler.state.rows import InstanceRow

NOTICE_SECONDS = 7 * 86400
MOST_EVENTFUL = 200


class InstanceCounts:
    def __init__(self, due_times: DueTimes) -> None:
        self.has_seen_group = False  # Some row has had the state of a consistency group.
        # It is called with an instance's id whenever its row is saved as `stopped`.
        self.on_stopped: Callable[[str], None] = lambda _: None
        # It is called with an instance's id when its agent or its stored bytes change.
        self.on_stored: Callable[[str], None] = lambda _: None
        # It is called with the row before and after each change.
        self.on_change: Callable[[InstanceRow | None, InstanceRow | None], None] = lambda *_: None
        self.states = defaultdict[str, Counter[State]](Counter)  # by tenant
        self.by_key: Counter[tuple[str, str]] = Counter()  # by tenant and the id of its key
        # By tenant and agent, the earlier names that some row has had.
        self.former_agents = defaultdict[tuple[str, str], set[str]](set)
        self.cold = 0  # those whose files are in the bucket alone
        self.originals: Counter[tuple[str, str]] = Counter()  # by tenant and agent, without forks
        self.instances: Counter[str] = Counter()  # by tenant
        self.stored_bytes: Counter[str] = Counter()  # by tenant
        self.of_agent: Counter[tuple[str, str]] = Counter()  # with forks
        self.stored_by_agent: Counter[tuple[str, str]] = Counter()
        self.sleep_bytes_by_agent: Counter[tuple[str, str]] = Counter()
        self.troubled: set[str] = set()  # those that need an operator
        self.eventful: dict[str, float] = {}  # the times of the latest notices and crashes
        self.unlisted_until = 0.0  # when the last of those that `eventful` had no room for is old
        self.may_run: set[str] = set()  # the awake, and scratch ones
        self.waiting: set[str] = set()  # those asleep on a call to the gateway
        self.interrupted: set[str] = set()  # those asleep because of a shutdown
        self.shared_files: Counter[str] = Counter()  # the users of each template and artifact
        self._times, self._lifetimes = due_times, due_times.new_job(self)

    def change(self, before: InstanceRow | None, after: InstanceRow | None) -> None:
        if before:
            self._remove(before)
        if after:
            self._enter(after)
        if (row := after or before) and _level(before) != _level(after):
            self.on_stored(row.id)
        self.on_change(before, after)

    def past_lifetime(self, now: float) -> list[str]:
        return self._times.due(self._lifetimes, now)

    def _enter(self, row: InstanceRow) -> None:
        self.has_seen_group |= row.group is not None
        if row.state == "stopped":
            self.on_stopped(row.id)
        if row.scratch or row.state == "awake":
            self.may_run.add(row.id)
        if row.former_agents:
            self.former_agents[row.tenant, row.agent].update(row.former_agents)
        self.by_key[row.tenant, row.tenant_key] += 1
        if row.scratch:
            return
        self._count(row, 1)
        if due := _end_of_life(row):
            self._times.add(self._lifetimes, row.id, due)
        if row.awaited_calls and row.state == "asleep":
            self.waiting.add(row.id)
        if row.interrupted and row.state == "asleep":
            self.interrupted.add(row.id)
        behind = row.awaited_cut or (row.group and (row.group.kept_against or row.group.switch))
        if row.problems or row.quarantined or behind or (row.crashes and row.crashes.disk_full):
            self.troubled.add(row.id)
        elif row.notice or row.crashes:
            crashed = row.crashes.last_at if row.crashes else None
            self._note_event(row.id, max(row.notice.at if row.notice else 0, crashed or 0))

    def _note_event(self, instance_id: str, at: float) -> None:
        if at > time.time() - NOTICE_SECONDS:
            self.eventful[instance_id] = at
        if len(self.eventful) > 2 * MOST_EVENTFUL:
            *kept, (_, dropped) = heapq.nlargest(
                MOST_EVENTFUL + 1, self.eventful.items(), key=lambda entry: entry[1]
            )
            self.eventful, self.unlisted_until = dict(kept), dropped + NOTICE_SECONDS

    def _remove(self, row: InstanceRow) -> None:
        for ids in (self.troubled, self.may_run, self.waiting, self.interrupted):
            ids.discard(row.id)
        self.eventful.pop(row.id, None)
        self.by_key[row.tenant, row.tenant_key] -= 1
        if _end_of_life(row):
            self._times.remove(self._lifetimes, row.id)
        if not row.scratch:
            self._count(row, -1)

    def _count(self, row: InstanceRow, sign: int) -> None:
        agent = row.tenant, row.agent
        self.states[row.tenant][row.state] += sign
        self.cold += sign if row.cold else 0
        self.originals[agent] += 0 if row.forked_from else sign
        self.of_agent[agent] += sign
        self.stored_by_agent[agent] += sign * row.stored_bytes
        self.sleep_bytes_by_agent[agent] += sign * row.sleep_bytes
        self.instances[row.tenant] += sign
        for name in row.shared_files:
            self.shared_files[name] += sign
        self.stored_bytes[row.tenant] += sign * row.stored_bytes


def _level(row: InstanceRow | None) -> tuple[str, int] | None:
    return (row.agent, row.stored_bytes) if row and not row.scratch else None


def _end_of_life(row: InstanceRow) -> float | None:
    timeout = row.sandbox.due if row.sandbox else None
    return min(filter(None, (row.expires, timeout)), default=None)
