"""Measures the bucket for `cost`."""

import logging
import math
import time

from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.lifecycle import metering
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.system.refusal import Refused

log = logging.getLogger(__name__)

# A measurement lists every object of the fleet.
_EVERY_SECONDS = 6 * 3600


class Gauge:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._measured = -math.inf

    async def measure_if_due(self, bucket: Bucket) -> None:
        """A failure leaves the last size in force, and does not fail the backup."""
        if time.monotonic() - self._measured < _EVERY_SECONDS:
            return
        try:
            metering.measured_bucket(self._host, await bucket.size())
            self._measured = time.monotonic()
        except Refused as error:
            log.warning("the bucket's size was not measured: %s", error)
