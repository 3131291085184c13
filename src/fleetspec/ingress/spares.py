"""Lets requests that follow each other closely share a lease and its connection.

That saves each a round trip to the scheduler. A lease is shared only briefly, so the scheduler
still decides on nearly every request, and a snapshot waits little longer for the last one.
"""

import asyncio
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from fleetspec.ingress.scheduler import Lease, Scheduler

IDLE_SECONDS = 0.05
SHARED_SECONDS = 0.25

_MOST_KEYS = 4096


@dataclass(slots=True)
class _History:
    ended: float = 0.0
    # A request is never sent twice, so a connection is reused only once another has been seen to
    # stay open after its reply. None means that this is not known yet.
    keeps_alive: bool | None = None
    spares: dict[Lease, asyncio.TimerHandle] = field(default_factory=dict)


class Spares:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._histories: dict[Hashable, _History] = {}

    def take(self, key: Hashable) -> Lease | None:
        history = self._histories.get(key)
        while history and history.keeps_alive and history.spares:
            lease, timer = history.spares.popitem()
            timer.cancel()
            if _is_open(lease) and time.monotonic() < lease.granted_at + SHARED_SECONDS:
                return lease
            self._scheduler.release(lease)
        return None

    def is_wanted(self, key: Hashable) -> bool:
        """Whether to keep this request's connection alive."""
        history = self._histories.get(key)
        if history is None or time.monotonic() > history.ended + IDLE_SECONDS:
            return False
        return not history.spares if history.keeps_alive is None else history.keeps_alive

    def give_back(self, key: Hashable, lease: Lease, *, is_reusable: bool) -> None:
        if (history := self._histories.get(key)) is None:
            if len(self._histories) >= _MOST_KEYS:
                self.clear()
            history = self._histories[key] = _History()
        history.ended = time.monotonic()
        if is_reusable and _is_open(lease):
            loop = asyncio.get_running_loop()
            history.spares[lease] = loop.call_later(IDLE_SECONDS, self._expire, history, lease)
        else:
            self._scheduler.release(lease)

    def distrust(self, key: Hashable) -> None:
        """Stop reusing connections, after one that failed."""
        self._histories.setdefault(key, _History()).keeps_alive = False

    def clear(self) -> None:
        for history in self._histories.values():
            for lease, timer in history.spares.items():
                timer.cancel()
                self._scheduler.release(lease)
        self._histories.clear()

    def _expire(self, history: _History, lease: Lease) -> None:
        del history.spares[lease]
        if history.keeps_alive is None and not lease.is_cut:
            history.keeps_alive = _is_open(lease)
        self._scheduler.release(lease)


def _is_open(lease: Lease) -> bool:
    if lease.upstream is None or lease.is_cut:
        return False
    return lease.upstream.is_connected() and not lease.upstream.should_close
