"""Finds the bucket's records of instances that this host does not have."""

import asyncio
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass

from fleetspec.contract import instance_keys
from fleetspec.contract.host import fingerprint
from fleetspec.scheduler.backup import records
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.lifecycle import reconciliation
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.errors import OperationError

_READERS = 16


@dataclass(frozen=True)
class Found:
    row: InstanceRow
    keys: tuple[bytes, bytes]
    tenure: int
    host: str  # a digest of its owner's name
    inventory: bytes  # of its stores, if it has no export


async def search(
    manager: InstanceManager,
    bucket: Bucket,
    lost: str = "",
    *,
    expected_tenant: str = "",
    among: Set[str] | None = None,
) -> tuple[dict[str, Found], dict[str, OperationError]]:
    """Return, by id, the records that open and the errors of those that should but do not.

    The records of the host `lost` and of `expected_tenant` should open. `among` limits the ids.
    """
    listed = await bucket.list(records.RECORDS) if among is None else among
    ids = manager.database.lacking(sorted(listed))
    found, unreadable = {}, {}

    async def work() -> None:
        for instance_id in ids:
            try:
                if each := await open_record(manager, bucket, instance_id, [lost], expected_tenant):
                    found[instance_id] = each
            except OperationError as error:
                unreadable[instance_id] = error

    await asyncio.gather(*(work() for _ in range(_READERS)))
    return found, unreadable


def unit_of(manager: InstanceManager, row: InstanceRow, found: Mapping[str, Found]) -> str | None:
    """A fork belongs to the unit of its parent, which may be in the bucket or on this host."""
    while row.forked_from and row.forked_from in found:
        row = found[row.forked_from].row
    if row.forked_from and (parent := manager.database.instance(row.forked_from)):
        return manager.registry.unit_of(parent)
    agent = reconciliation.agent_now(manager.release, row)
    return agent.unit(instance_keys.current(row.key, agent.keys)) if agent else None


async def open_record(
    manager: InstanceManager,
    bucket: Bucket,
    instance_id: str,
    lost: Collection[str],
    expected_tenant: str = "",
) -> Found | None:
    """Return None if the record belongs to a tenant that this host does not have."""
    entry, _ = await records.read(bucket, instance_id) or (None, None)
    for tenant, keyring in manager.registry.keyrings.items():
        is_expected = entry and (tenant == expected_tenant or entry.host in map(fingerprint, lost))
        is_theirs = entry and is_expected and entry.tenant == fingerprint(tenant)
        if entry and (is_theirs or keyring.wraps(entry.key)):
            key = keyring.unwrap(entry.key, instance_id, f"its record of the tenant {tenant}")
            contents, keys = records.contents_of(entry, key), (key, entry.key)
            return Found(contents.row, keys, entry.tenure, entry.host, contents.inventory)
    return None
