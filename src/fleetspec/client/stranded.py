"""Cold-starts the stranded sleepers of a host: those whose memory cannot run on it."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool  # Its threads do not hold up Ctrl-C.
from typing import Literal

from fleetspec.client.host import HostClient
from fleetspec.contract import control
from fleetspec.ssh.control import Control
from fleetspec.ssh.errors import HostError, RefusedError

# After this many failures in a row, the rest of an agent's instances keep their memory.
MOST_FAILURES = 3
_FOR_SHUTDOWN = "shutdown"

Outcome = Literal["started", "skipped", "failed"]


@dataclass(frozen=True)
class Sleeper:
    info: control.InstanceInfo
    why: str


def find(client: HostClient, under: str | None, timeout: float) -> list[Sleeper]:
    """List them, with the last to fall asleep first, as those are the likeliest to be wanted."""
    # In this order, a sleeper whose record is unchanged later is known to be stranded still.
    listed = client.call(control.INSTANCES, timeout=timeout)
    causes = client.call(control.STRANDED, timeout=timeout)
    found = (i for i in listed if i.name in causes and (not under or i.is_under(under)))
    return [Sleeper(i, causes[i.name]) for i in sorted(found, key=lambda i: -(i.since or 0))]


def cold_start(
    client: HostClient,
    sleepers: Iterable[Sleeper],
    report: Callable[[str, Outcome, str], None],
    *,
    at_once: int,
    timeout: float,
) -> None:
    """Start `at_once` at a time, and report the name, the outcome and the cause for each.

    Each goes back to sleep before the next starts, so the host keeps its free memory. Only one that
    was awake when the host went down stays awake, because no request may come for it.
    """
    causes = client.call(control.STRANDED, timeout=timeout)  # The operator may have taken hours.
    waiting = iter(list(sleepers))  # The threads share it.
    failures = Counter[tuple[str, str]]()
    reporting = threading.Lock()

    def attempt(scheduler: Control, info: control.InstanceInfo) -> tuple[Outcome, str]:
        agent = (info.tenant, info.agent)
        if info.quarantined:
            return "failed", "it is quarantined, and its memory is evidence"
        if failures[agent] >= MOST_FAILURES:
            return "failed", f"it was not tried, as {MOST_FAILURES} of its agent's failed in a row"
        try:
            if info.name not in causes or not _is_unchanged(scheduler, info):
                return "skipped", "it is no longer the sleeper that was listed"
            _start(scheduler, info.name, timeout)
        except RefusedError as error:
            failures[agent] += 1
            return "failed", error.problem
        failures[agent] = 0
        return "started", ""

    def work(_: int) -> HostError | None:
        with contextlib.closing(client.channel()) as scheduler:
            for sleeper in waiting:
                try:
                    outcome, cause = attempt(scheduler, sleeper.info)
                except HostError as error:
                    return error
                with reporting:
                    report(sleeper.info.name, outcome, cause)
        return None

    with ThreadPool(at_once) as pool:
        for error in filter(None, pool.map(work, range(at_once), chunksize=1)):
            raise error


def _is_unchanged(scheduler: Control, listed: control.InstanceInfo) -> bool:
    """A request may have started it since, and a cold start would then cost it good memory."""
    try:
        now = scheduler.call(control.INSTANCE, control.Target(instance=listed.name))
    except RefusedError as error:
        if error.code in ("unknown", "misdirected"):
            return False
        raise
    return (now.state, now.generation, now.since) == ("asleep", listed.generation, listed.since)


def _start(scheduler: Control, name: str, timeout: float) -> None:
    target = control.Target(instance=name)
    snapshots = scheduler.call(control.SNAPSHOTS, target)
    was_awake = any((each.kind, each.reason) == ("sleep", _FOR_SHUTDOWN) for each in snapshots)
    try:
        scheduler.call(control.WAKE, control.Wake(instance=name, cold=True), timeout=timeout)
    except RefusedError:
        with contextlib.suppress(RefusedError):  # An agent that is not coherent keeps its VM.
            scheduler.call(control.SLEEP, target, timeout=timeout)
        raise
    try:
        if not was_awake:
            scheduler.call(control.SLEEP, target, timeout=timeout)
    except RefusedError as error:
        if error.code != "conflict":  # Otherwise its user has come back.
            raise
