"""Bounds on how many wakes and saves run at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

# A host that is never free of wakes must still get its memory back.
_LONGEST_YIELD = 30


class Slots:
    def __init__(self, cpus: int) -> None:
        self._wakes = asyncio.Semaphore(max(3, cpus))
        self._saves = asyncio.Semaphore(max(2, cpus // 4))
        self._queued_wakes = 0
        self._no_wake_queued = asyncio.Event()
        self._no_wake_queued.set()
        self.hashing = asyncio.Semaphore(1)

    @contextlib.asynccontextmanager
    async def wake(self) -> AsyncIterator[None]:
        self._queued_wakes += 1
        self._no_wake_queued.clear()
        try:
            await self._wakes.acquire()
        finally:
            self._queued_wakes -= 1
            if not self._queued_wakes:
                self._no_wake_queued.set()
        try:
            yield
        finally:
            self._wakes.release()

    @contextlib.asynccontextmanager
    async def save(self) -> AsyncIterator[None]:
        """Take this before the instance's lock, so that a queued save holds up no request."""
        async with self._saves:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_YIELD):
                    await self._no_wake_queued.wait()
            yield
