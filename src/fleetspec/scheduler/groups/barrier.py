"""Keeps the members of a cut in step: each waits until the operator says that all have arrived."""

import asyncio
import contextlib
import time

from fleetspec.contract.control import Cut
from fleetspec.scheduler.lifecycle.hooks import Participant
from fleetspec.scheduler.system.errors import OperationError


class Barrier:
    """The barrier of one cut on this host. It fails if the operator is silent for a lease."""

    def __init__(self, members: int, lease: float) -> None:
        self.failure: OperationError | None = None
        self._arrivals = [0] * members
        self._open = 0
        self._lease = lease
        self._heard = time.monotonic()
        self._changed = asyncio.Event()

    @property
    def reached(self) -> int:
        return min(self._arrivals)

    def open(self, count: int) -> None:
        """Let the members pass the first `count` steps, and renew the operator's lease."""
        self._open, self._heard = max(self._open, count), time.monotonic()
        self.announce()

    def fail(self, failure: OperationError) -> None:
        self.failure = self.failure or failure
        self.announce()

    def announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def next_change(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    async def wait(self, member: int) -> None:
        self._arrivals[member] += 1
        self.announce()
        while self._open < self._arrivals[member]:
            if self.failure:
                raise OperationError(self.failure.code, str(self.failure))
            left = self._heard + self._lease - time.monotonic()
            if left <= 0:
                text = f"the cut was given up: its command was silent for {self._lease:g} s"
                self.fail(OperationError("unavailable", f"{text}; run it again"))
            else:
                await self.next_change(left)


class Member(Participant):
    """One instance's part in a cut."""

    def __init__(self, cut: Cut, barrier: Barrier, number: int) -> None:
        super().__init__(cut)
        self._barrier, self._number = barrier, number

    async def wait_for_all(self) -> None:
        await self._barrier.wait(self._number)
