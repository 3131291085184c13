"""Goes through the bucket a little in each round, so that no round grows with the fleet.

It finds records that have gone missing, backups that were given up, and the bucket's size.
"""

import logging
import math
import time

from fleetspec.scheduler.backup import abandoned, costs, uploads
from fleetspec.scheduler.backup.bucket import PAGE, Bucket
from fleetspec.scheduler.backup.records import RECORDS
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError

log = logging.getLogger(__name__)

SEARCH_SECONDS = 86400

_MEASURE_SECONDS = 6 * 3600
_MEASURED_PAGES = 10  # in one round


class Inventory:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._after = ""  # the last record that was compared
        self._searched = -math.inf  # when the last pass began that reads other hosts' records
        self._is_searching = False
        self._others: set[str] = set()  # records of the last page, for `given_up` to read
        self._measured = -math.inf  # when the last measurement ended
        self._counted = ("", 0)  # the last object of this measurement, and the bytes so far

    async def lacks_a_record(self, bucket: Bucket) -> bool:
        """Compare the next page of records with this host's instances."""
        manager, now = self._manager, time.monotonic()
        if not self._after and now >= self._searched + SEARCH_SECONDS:
            self._searched, self._is_searching = now, True
        page = [each.name for each in await anext(bucket.pages(RECORDS, self._after), None) or ()]
        own = manager.database.ids_after(self._after, PAGE)
        ends = [ids[-1] for ids in (page, own) if len(ids) == PAGE]
        self._others = set(page).difference(own) if self._is_searching else set()
        self._after = min(ends, default="")
        self._is_searching &= bool(self._after)
        missing = {each for each in own if not self._after or each <= self._after}.difference(page)
        return any(uploads.was_uploaded(manager, each) for each in missing)

    async def given_up(self, bucket: Bucket) -> set[str]:
        """Return the ids of the given-up backups in the last page."""
        others, self._others = self._others, set()
        return await abandoned.among(self._manager, bucket, others) if others else set()

    async def measure(self, bucket: Bucket) -> None:
        """Measure the bucket for `cost`. A failure keeps the last size, and fails no backup."""
        if time.monotonic() < self._measured + _MEASURE_SECONDS:
            return
        try:
            pages = bucket.pages("", self._counted[0])
            for _ in range(_MEASURED_PAGES):
                if (page := await anext(pages, None)) is None:
                    await costs.forget_old(bucket)
                    self._manager.metering.measured_bucket(self._counted[1])
                    self._measured, self._counted = time.monotonic(), ("", 0)
                    return
                self._counted = (page[-1].name, self._counted[1] + sum(each.size for each in page))
        except OperationError as error:
            log.warning("the bucket's size was not measured: %s", error)
