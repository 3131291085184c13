"""Measures the bucket for `cost`."""

import logging
import math
import time

from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError

log = logging.getLogger(__name__)

# A measurement lists every object of the fleet.
_EVERY_SECONDS = 6 * 3600


class Gauge:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._measured = -math.inf

    async def measure_if_due(self, bucket: Bucket) -> None:
        """A failure leaves the last size in force, and does not fail the backup."""
        if time.monotonic() - self._measured < _EVERY_SECONDS:
            return
        try:
            self._manager.metering.measured_bucket(await bucket.size())
            self._measured = time.monotonic()
        except OperationError as error:
            log.warning("the bucket's size was not measured: %s", error)
