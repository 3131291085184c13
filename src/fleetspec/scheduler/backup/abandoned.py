"""Finds and erases abandoned backups: this host owns their unit, but lacks their instance.

So is the backup of an agent that left the spec while its host was lost, which only an operator's
command can tell.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Set
from typing import NamedTuple

from fleetspec.contract.control import Erased
from fleetspec.contract.host import fingerprint
from fleetspec.contract.names import split_name
from fleetspec.contract.transit import Declared, GivenUp
from fleetspec.contract.users import is_fork_key
from fleetspec.scheduler.backup import record_search, records, salvage
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.record_search import Found
from fleetspec.scheduler.groups import store_inventory
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import leftovers
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.telemetry import audit


class Origin(NamedTuple):
    """When an instance was created, and its names under the current release."""

    created: float
    names: tuple[str, ...]


async def find(manager: InstanceManager, bucket: Bucket, declared: Declared) -> list[GivenUp]:
    return [_described(each) for each in (await _search(manager, bucket, declared))[1]]


async def among(manager: InstanceManager, bucket: Bucket, ids: Set[str]) -> set[str]:
    """Return those that are abandoned. A fork is left to go with its parent."""
    found, _ = await record_search.search(manager, bucket, among=ids)
    originals = (each.row for each in found.values() if not each.row.forked_from)
    return {row.id for row in originals if _owns(manager, row, found)}


async def erase(
    manager: InstanceManager, bucket: Bucket, ids: Collection[str], declared: Declared
) -> list[GivenUp]:
    """Erase those that are still abandoned, with their forks and stores, and return them."""
    found, abandoned = await _search(manager, bucket, declared)
    wanted = {each.row.id for each in abandoned}.intersection(ids)
    await _erase_families(manager, bucket, found, lambda row: row.id in wanted, are_own=True)
    return [_described(each) for each in abandoned if each.row.id in wanted]


async def erase_named(manager: InstanceManager, bucket: Bucket, name: str) -> Erased:
    """Erases the given-up backups of that name, with their forks and their data in stores.

    The backup of a unit that awaits its recovery is not given up, and stays.
    """
    tenant, agent_name, key = split_name(name)
    agent = manager.release.agents.get((tenant, agent_name))
    is_removed = agent is None and f"{tenant}/{agent_name}" not in manager.release.host.routes
    may_own = agent and (is_fork_key(key) or manager.registry.owns(agent.config.unit(key)))
    if tenant not in manager.registry.keyrings or not (is_removed or may_own):
        return Erased(names=())
    found, unreadable = await record_search.search(manager, bucket, expected_tenant=tenant)
    _require_no_outage(unreadable)

    def is_meant(row: InstanceRow) -> bool:
        has_name = name in leftovers.names_of(manager, row)
        return has_name and (is_removed or _owns(manager, row, found))

    erased = await _erase_families(manager, bucket, found, is_meant)
    doubts = (
        f"the backup {instance_id}, which may be its own ({why}); make that readable, or delete "
        f"{records.RECORDS}/{instance_id} from the bucket"
        for instance_id, why in sorted(unreadable.items())
    )
    return Erased(names=erased.names, unreached=(*erased.unreached, *doubts))


async def erase_earlier(
    manager: InstanceManager,
    bucket: Bucket,
    limit: Callable[[str], float],
    known: dict[str, Origin],
) -> None:
    """Erases the backups of instances that were created before the `limit` of their name.

    `known` keeps, by id, what earlier calls read, so that most records are not read again.
    """

    def origin(row: InstanceRow) -> Origin:
        return Origin(row.created, tuple(leftovers.names_of(manager, row)))

    def is_earlier(each: Origin) -> bool:
        return any(each.created < limit(name) for name in each.names)

    listed = await bucket.list(records.RECORDS)
    for gone in known.keys() - listed:
        del known[gone]
    spared = {instance_id for instance_id, each in known.items() if not is_earlier(each)}
    found, unreadable = await record_search.search(manager, bucket, among=listed - spared)
    # A fork goes with its parent, whatever its own name is, so it is read each time.
    known.update((x.row.id, origin(x.row)) for x in found.values() if not x.row.forked_from)
    _require_no_outage(unreadable)
    await _erase_families(manager, bucket, found, lambda row: is_earlier(origin(row)))


def _require_no_outage(unreadable: Mapping[str, OperationError]) -> None:
    """A record that was not served may be a fork, which is found only through its parent."""
    for error in unreadable.values():
        if error.code == "unavailable":
            raise error


async def _erase_families(
    manager: InstanceManager,
    bucket: Bucket,
    found: Mapping[str, Found],
    is_meant: Callable[[InstanceRow], bool],
    *,
    are_own: bool = False,
) -> Erased:
    def belongs(row: InstanceRow) -> bool:
        parent = found.get(row.forked_from or "")
        return is_meant(row) or (parent is not None and belongs(parent.row))

    async with manager.reload_lock:
        absent = (each for each in found.values() if manager.database.instance(each.row.id) is None)
        chosen = [each for each in absent if belongs(each.row)]
        owned = {each.row.id for each in chosen if are_own or _owns(manager, each.row, found)}
    names, unreached = [], []
    for each in _forks_first(chosen):
        left = await _erase_stores(manager, bucket, each, is_owner=each.row.id in owned)
        await _erase_record(manager, bucket, each, left)
        names.append(each.row.name)
        unreached += left
    return Erased(names=tuple(reversed(names)), unreached=tuple(unreached))


async def _erase_stores(
    manager: InstanceManager, bucket: Bucket, found: Found, *, is_owner: bool
) -> list[str]:
    """Erase the stores that the backup's export lists, and describe what is left."""
    row = found.row
    export = await salvage.stored_export(manager, bucket, row.id, found.keys[0])
    if export and not export.inventory:
        return []
    inventory = export.inventory if export else found.inventory
    if not (inventory and is_owner):
        has_stores = row.group or inventory
        return [f"what the given-up instance {row.id} wrote to its stores"] if has_stores else []
    store_inventory.adopt(manager, row.id, inventory)
    await store_inventory.write_tombstone(manager, row.id)
    return await store_inventory.erase(manager, row.id)


async def _erase_record(
    manager: InstanceManager, bucket: Bucket, found: Found, left: list[str]
) -> None:
    await records.erase(bucket, found.row.id, found.tenure)
    detail = "; ".join(["its backup, as it was given up", *left])
    manager.audit.record(found.row, "erase", audit.Entry(detail, "failed" if left else "ok"))


async def _search(
    manager: InstanceManager, bucket: Bucket, declared: Declared
) -> tuple[dict[str, Found], list[Found]]:
    """Return all the records that open, and the abandoned ones."""
    found, unreadable = await record_search.search(manager, bucket)
    _require_no_outage(unreadable)
    living, agents = set(map(fingerprint, declared.living_hosts)), set(declared.agents)

    def is_abandoned(each: Found) -> bool:
        has_left = f"{each.row.tenant}/{each.row.agent}" not in agents and each.host not in living
        return _owns(manager, each.row, found) or (bool(living) and has_left)

    # Halfway through its arrival, a unit is this host's and its instances are not.
    async with manager.reload_lock:
        absent = (each for each in found.values() if manager.database.instance(each.row.id) is None)
        return found, list(filter(is_abandoned, absent))


def _owns(manager: InstanceManager, row: InstanceRow, found: Mapping[str, Found]) -> bool:
    registry = manager.registry
    if registry.arrivals and row.tenant in registry.arrivals.tenants():
        return False  # It may be about to arrive.
    return registry.owns(record_search.unit_of(manager, row, found) or "")


def _forks_first(found: Iterable[Found]) -> list[Found]:
    """A fork's unit is known only through its parent, so the parent's record goes last."""
    return sorted(found, key=lambda each: -each.row.created)


def _described(found: Found) -> GivenUp:
    return GivenUp(instance=found.row.name, id=found.row.id, last_used=found.row.last_used)
