"""Bounds the open requests, and holds each until its agent is awake."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator

from fleetspec.scheduler.ingress.addresses import Address
from fleetspec.scheduler.ingress.backend import Backend, Forward
from fleetspec.scheduler.ingress.errors import Rejection
from fleetspec.scheduler.system import metrics

PER_HOST = 2048
PER_INSTANCE = 256


class Admission:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._by_tenant: Counter[str] = Counter()
        self._by_instance: Counter[Address] = Counter()
        self._holders: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def slot(self, address: Address) -> Iterator[None]:
        """A tenant gets a request slot while it has fewer than are free, so others keep some."""
        free = PER_HOST - self._by_tenant.total()
        if not free:
            raise Rejection("unavailable", detail=f"this host has {PER_HOST} requests open")
        if self._by_instance[address] >= PER_INSTANCE:
            raise Rejection("limited", f"this instance has {PER_INSTANCE} requests open")
        if self._by_tenant[address.tenant] >= free:
            raise Rejection("limited", "this tenant has its share of the host's requests open")
        self._count(address, 1)
        try:
            yield
        finally:
            self._count(address, -1)

    @contextlib.asynccontextmanager
    async def lease(self, address: Address, client: str) -> AsyncIterator[Forward]:
        """The lease is held by a task of its own, so a caller can leave while a wake goes on.

        That task also holds the slot, so that callers who keep leaving cannot pile up work.
        """
        granted: asyncio.Future[Forward] = asyncio.Future()
        finished = asyncio.Event()

        async def hold() -> None:
            try:
                async with contextlib.AsyncExitStack() as stack:
                    stack.enter_context(self.slot(address))
                    with metrics.HELD_REQUESTS.labels(address.tenant).track_inprogress():
                        lease = self._backend.lease(address, client)
                        forward = await stack.enter_async_context(lease)
                    if not granted.done():
                        granted.set_result(forward)
                        await finished.wait()
            except Exception as error:
                if not granted.done():
                    granted.set_exception(error)

        self._holders.add(holder := asyncio.create_task(hold()))
        holder.add_done_callback(self._holders.discard)
        try:
            yield await granted
        finally:
            finished.set()

    def _count(self, address: Address, change: int) -> None:
        self._by_tenant[address.tenant] += change
        self._by_instance[address] += change
        if not self._by_instance[address]:
            del self._by_instance[address]
        metrics.OPEN_REQUESTS.labels(address.tenant).inc(change)
