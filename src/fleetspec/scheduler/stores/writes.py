"""Tracks the writes that pass through the daemon's proxies, so that no capture holds half of one.

Chroma has neither snapshots nor sessions, so only its proxy knows what an agent is writing.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass

from fleetspec.scheduler.stores.records import Store, StoreError

_POLL_SECONDS = 0.01


@dataclass(eq=False)
class Write:
    store: Store
    is_sent: bool = False  # The server may have all of it.


class Writes:
    def __init__(self) -> None:
        self._open: set[Write] = set()
        self._holds: dict[Store, asyncio.Event] = {}

    @contextlib.contextmanager
    def begun(self, store: Store) -> Iterator[Write]:
        """Counts a write from its first byte until the server's answer."""
        self._open.add(write := Write(store))
        try:
            yield write
        finally:
            self._open.remove(write)

    async def admit(self, write: Write) -> None:
        """Waits out any capture. The server must not get the write's last byte before this."""
        while ends := [end for held, end in self._holds.items() if _same(held, write.store)]:
            await ends[0].wait()
        write.is_sent = True

    @contextlib.asynccontextmanager
    async def held(
        self, stores: Sequence[Store], settle: float, seconds: float
    ) -> AsyncIterator[set[str]]:
        """Keeps writes from the stores during the block.

        Open writes get `settle` seconds to end, and those that the server has get `seconds` more.
        After the block, the yielded set names each store that had a write open after `settle`.
        """
        began = time.monotonic()
        while self._to(stores) and time.monotonic() < began + settle:
            await asyncio.sleep(_POLL_SECONDS)
        unfinished, end = {write.store.name for write in self._to(stores)}, asyncio.Event()
        self._holds |= dict.fromkeys(stores, end)
        try:
            while sent := [write for write in self._to(stores) if write.is_sent]:
                if time.monotonic() > began + settle + seconds:
                    message = f"a write has not ended in {seconds:g} s; check the store"
                    raise StoreError("unavailable", sent[0].store.name, message)
                await asyncio.sleep(_POLL_SECONDS)
            yield unfinished
            unfinished |= {write.store.name for write in self._to(stores)}
        finally:
            self._holds = {store: e for store, e in self._holds.items() if e is not end}
            end.set()

    def _to(self, stores: Sequence[Store]) -> list[Write]:
        return [write for write in self._open if any(_same(s, write.store) for s in stores)]


def _same(one: Store, other: Store) -> bool:
    """The URL is left out, as a reload may change its password in the middle of a write."""
    return (one.instance, one.name) == (other.instance, other.name)
