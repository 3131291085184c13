"""Backups of instances that were given up: their unit is this host's, and it lacks them."""

from collections.abc import Collection

from fleetspec.contract.transit import GivenUp
from fleetspec.scheduler.backup import records, searching
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.searching import Found
from fleetspec.scheduler.lifecycle import journal
from fleetspec.scheduler.lifecycle.host import Host


async def find(host: Host, bucket: Bucket) -> list[GivenUp]:
    return [_described(each) for each in await _search(host, bucket)]


async def erase(host: Host, bucket: Bucket, ids: Collection[str]) -> list[GivenUp]:
    """Those of them that are still given up."""
    wanted = set(ids)
    doomed = [each for each in await _search(host, bucket) if each.row.id in wanted]
    # Forks first, since only their parent tells their unit.
    for each in sorted(doomed, key=lambda each: -each.row.created):
        await records.erase(bucket, each.row.id, each.tenure)
        journal.record(host, each.row, "erase", journal.Entry("its backup, as it was given up"))
    return [_described(each) for each in doomed]


async def _search(host: Host, bucket: Bucket) -> list[Found]:
    found, _ = await searching.search(host, bucket)
    # Halfway through its arrival, a unit is this host's and its instances are not.
    async with host.renaming:
        return [
            each
            for each in found.values()
            if host.database.instance(each.row.id) is None
            and host.owns(searching.unit_of(host, each.row, found) or "")
        ]


def _described(found: Found) -> GivenUp:
    return GivenUp(instance=found.row.name, id=found.row.id, last_used=found.row.last_used)
