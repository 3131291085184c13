"""Bounds the open requests, and holds each until its agent is awake."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator

from fleetspec.scheduler.ingress.addresses import Address
from fleetspec.scheduler.ingress.errors import Rejection
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import metrics

PER_HOST = 2048
PER_INSTANCE = 256


class Places:
    """A tenant may take a place while it has fewer than are free, so some are left for others."""

    def __init__(self) -> None:
        self._by_tenant: Counter[str] = Counter()
        self._by_instance: Counter[Address] = Counter()

    def take(self, address: Address) -> None:
        free = PER_HOST - self._by_tenant.total()
        if not free:
            raise Rejection("unavailable", detail=f"this host has {PER_HOST} requests open")
        if self._by_instance[address] >= PER_INSTANCE:
            raise Rejection("limited", f"this instance has {PER_INSTANCE} requests open")
        if self._by_tenant[address.tenant] >= free:
            raise Rejection("limited", "this tenant has its share of the host's requests open")
        self._count(address, 1)

    def give_back(self, address: Address) -> None:
        self._count(address, -1)

    def _count(self, address: Address, change: int) -> None:
        self._by_tenant[address.tenant] += change
        self._by_instance[address] += change
        if not self._by_instance[address]:
            del self._by_instance[address]
        metrics.OPEN_REQUESTS.labels(address.tenant).inc(change)


class Admission:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._places = Places()
        self._keepers: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def place(self, address: Address) -> Iterator[None]:
        self._places.take(address)
        try:
            yield
        finally:
            self._places.give_back(address)

    @contextlib.asynccontextmanager
    async def awake(self, address: Address) -> AsyncIterator[tuple[InstanceRow, RunningVm]]:
        """The wake runs in a task of its own: a caller that leaves must not cancel it halfway.

        That task has the place, so that callers who keep leaving cannot pile up work.
        """
        self._places.take(address)
        granted: asyncio.Future[tuple[InstanceRow, RunningVm]] = asyncio.Future()
        finished = asyncio.Event()
        keeper = asyncio.create_task(self._keep_awake(address, granted, finished))
        self._keepers.add(keeper)
        keeper.add_done_callback(self._keepers.discard)
        try:
            yield await granted
        finally:
            finished.set()

    async def _keep_awake(
        self,
        address: Address,
        granted: asyncio.Future[tuple[InstanceRow, RunningVm]],
        finished: asyncio.Event,
    ) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                with metrics.HELD_REQUESTS.labels(address.tenant).track_inprogress():
                    instance = await self._manager.registry.route(
                        address.tenant, address.agent, address.key
                    )
                    vm = await stack.enter_async_context(self._manager.lease(instance))
                if not granted.done():
                    granted.set_result((instance.row, vm))
                    await finished.wait()
        except Exception as error:
            if not granted.done():
                granted.set_exception(error)
        finally:
            self._places.give_back(address)
