"""Bounds on how many wakes and saves run at once. Tenants take turns at each."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator

# Saves and chores yield to wakes for at most these seconds, so that a busy host still does them.
_LONGEST_YIELD = 30
_LONGEST_LULL = 5


class FairSemaphore:
    """A semaphore that serves the waiting tenant with the fewest slots. Equal ones take turns.

    No tenant gets every slot, so a tenant whose guests hang cannot make the others wait.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        self.none_waiting = asyncio.Event()
        self.unused = asyncio.Event()
        self._grant()

    @contextlib.asynccontextmanager
    async def take(self, tenant: str) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(turn)
        self._grant()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._held -= Counter([tenant])
            self._grant()

    def _grant(self) -> None:
        while self._waiting and self._held.total() < self._slots:
            tenant = min(self._waiting, key=self._held.__getitem__)
            if self._held[tenant] >= self._slots - 1:
                break
            queue = self._waiting.pop(tenant)
            turn = queue.popleft()
            if queue:
                self._waiting[tenant] = queue
            if not turn.cancelled():
                self._held[tenant] += 1
                turn.set_result(None)
        for event, busy in ((self.none_waiting, self._waiting), (self.unused, self._held)):
            (event.clear if busy else event.set)()


class WakeQueue:
    """Wakes that may have to wait for room. Only the first few have a turn, and look for it."""

    def __init__(self, slots: int) -> None:
        self._slots = FairSemaphore(slots)
        self.turns: list[Turn] = []  # the earliest first
        self.last_served = 0.0

    @contextlib.asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator["Turn"]:
        turn = Turn(self)
        async with self._slots.take(tenant):
            self.turns.append(turn)
            try:
                yield turn
                self.last_served = time.monotonic()
            finally:
                self.turns.remove(turn)


class Turn:
    def __init__(self, queue: WakeQueue) -> None:
        self._queue = queue
        self.since = time.monotonic()

    @property
    def is_first(self) -> bool:
        return self._queue.turns[0] is self

    @property
    def waited(self) -> float:
        """The seconds for which it has waited while its queue stood still."""
        return time.monotonic() - max(self.since, self._queue.last_served)


class Slots:
    def __init__(self, cpus: int) -> None:
        self._wakes = FairSemaphore(max(3, cpus))
        self._saves = FairSemaphore(max(3, cpus // 4))
        self._evictions = FairSemaphore(evictions := max(3, cpus // 4))
        self.for_memory = WakeQueue(evictions)
        self.for_budget: dict[str, WakeQueue] = defaultdict(lambda: WakeQueue(evictions))
        self.hashing = asyncio.Semaphore(1)
        self.compacting = asyncio.Semaphore(1)

    @property
    def has_queued_wakes(self) -> bool:
        return not self._wakes.none_waiting.is_set()

    def wake(self, tenant: str) -> contextlib.AbstractAsyncContextManager[None]:
        return self._wakes.take(tenant)

    def evict(self, tenant: str) -> contextlib.AbstractAsyncContextManager[None]:
        """Take a slot for a sleep that makes room. Wakes wait for it, so it does not yield."""
        return self._evictions.take(tenant)

    @contextlib.asynccontextmanager
    async def save(self, tenant: str) -> AsyncIterator[None]:
        """Take this before the instance's lock, so that a queued save holds up no request."""
        async with self._saves.take(tenant):
            await _wait_at_most(self._wakes.none_waiting, _LONGEST_YIELD)
            yield

    async def lull(self) -> None:
        """Give the wakes under way a moment to finish, before a background chore goes on."""
        await _wait_at_most(self._wakes.unused, _LONGEST_LULL)


async def _wait_at_most(event: asyncio.Event, seconds: float) -> None:
    if not event.is_set():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await event.wait()
