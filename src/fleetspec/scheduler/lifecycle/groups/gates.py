"""Keeps the members of a cut in step: none passes a gate until the operator says all are at it."""

import asyncio
import contextlib
import time

from fleetspec.contract.control import Cut
from fleetspec.scheduler.system.refusal import Refused


class Gates:
    """Of one cut, on this host."""

    def __init__(self, members: int, lease: float) -> None:
        self.failure: Refused | None = None
        self._arrivals = [0] * members
        self._open = 0
        self._lease = lease
        self._heard = time.monotonic()
        self._changed = asyncio.Event()

    @property
    def reached(self) -> int:
        return min(self._arrivals)

    def open(self, count: int) -> None:
        """Also renews the lease."""
        self._open, self._heard = max(self._open, count), time.monotonic()
        self.announce()

    def fail(self, failure: Refused) -> None:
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
                raise Refused(self.failure.code, str(self.failure))
            left = self._heard + self._lease - time.monotonic()
            if left <= 0:
                text = f"the cut was given up: its command was silent for {self._lease:g} s"
                self.fail(Refused("unavailable", f"{text}; run it again"))
            else:
                await self.next_change(left)


class Party:
    """One instance's part in a cut. Without gates, it waits for nobody."""

    def __init__(self, cut: Cut | None = None, gates: Gates | None = None, member: int = 0) -> None:
        self.cut = cut
        self._gates = gates
        self._member = member

    async def wait_for_all(self) -> None:
        if self._gates:
            await self._gates.wait(self._member)


ALONE = Party()
