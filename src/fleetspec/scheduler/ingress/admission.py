"""Bounds the requests that are open on this host, over all workers."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from fleetspec.contract.ingress import Address
from fleetspec.scheduler.system import metrics
from fleetspec.scheduler.system.errors import OperationError

PER_HOST = 2048
PER_INSTANCE = 256


class Admission:
    def __init__(self) -> None:
        self._by_tenant: Counter[str] = Counter()
        self._by_instance: Counter[Address] = Counter()

    @contextlib.contextmanager
    def slot(self, address: Address) -> Iterator[None]:
        """A tenant gets a request slot while it has fewer than are free, so others keep some."""
        free = PER_HOST - self._by_tenant.total()
        if not free:
            raise OperationError("unavailable", f"this host has {PER_HOST} requests open")
        if self._by_instance[address] >= PER_INSTANCE:
            raise OperationError.public(
                "limited", f"this instance has {PER_INSTANCE} requests open"
            )
        if self._by_tenant[address.tenant] >= free:
            message = "this tenant has its share of the host's requests open"
            raise OperationError.public("limited", message)
        self._count(address, 1)
        try:
            yield
        finally:
            self._count(address, -1)

    def _count(self, address: Address, change: int) -> None:
        self._by_tenant[address.tenant] += change
        self._by_instance[address] += change
        if not self._by_instance[address]:
            del self._by_instance[address]
        metrics.OPEN_REQUESTS.labels(address.tenant).inc(change)
