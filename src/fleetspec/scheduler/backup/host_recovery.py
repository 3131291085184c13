"""Recovers a lost host's units from the bucket."""

from collections import defaultdict
from collections.abc import Mapping

from fleetspec.contract import instance_keys
from fleetspec.contract.actions import UNSENT
from fleetspec.contract.names import split_name
from fleetspec.contract.transit import Recovered, Recovery, Shipment
from fleetspec.scheduler.backup import collector, loss, record_search, records
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.record_search import Found
from fleetspec.scheduler.lifecycle import verification
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import bundles, destination
from fleetspec.scheduler.system.errors import OperationError, describe, harmless


async def recover(manager: InstanceManager, bucket: Bucket, recovery: Recovery) -> list[Recovered]:
    """Recover each unit whole or not at all, unless the recovery is `partial`.

    Even then, no backup is abandoned for a failure that may pass, such as an outage.
    """
    wanted = [unit for unit in recovery.units if not manager.registry.owns(unit)]
    found, unreadable = await record_search.search(manager, bucket, recovery.host)
    here = manager.release.host.host
    reports = [_failed(here, f"the instance {each}", str(why)) for each, why in unreadable.items()]
    if not all(recovery.partial and _is_lasting(why) for why in unreadable.values()):
        return reports  # An unreadable record could belong to any unit.
    by_unit = _by_unit(manager, found)
    for unit in wanted:
        ready, outcomes, can_take = [], [], True
        for each in by_unit.get(unit, ()):
            try:
                outcomes.append(await _fetch(manager, bucket, unit, each, recovery.host))
                ready.append(each.row.id)
            except (OperationError, OSError) as error:
                outcomes.append(_failed(here, each.row.name, describe(error)))
                can_take = can_take and recovery.partial and _is_lasting(error)
        if can_take:
            await destination.mark_complete(manager, unit, ready)
            await destination.take(manager, unit)
            reports += outcomes or _without_backup(manager, unit)
        else:
            reports += (outcome for outcome in outcomes if outcome.failure)
    return reports


def _is_lasting(error: OperationError | OSError) -> bool:
    if isinstance(error, OSError):
        return isinstance(error, FileNotFoundError)  # a file that the bucket lacks
    return error.code != "unavailable"


def _by_unit(manager: InstanceManager, found: Mapping[str, Found]) -> dict[str, list[Found]]:
    """Group the records, whatever host they name: the bucket may have missed the last move."""
    # An instance that was created again outranks its abandoned predecessor.
    by_name = {
        (each.row.tenant, each.row.agent, min(instance_keys.aliases(each.row.key))): each
        for each in sorted(found.values(), key=lambda each: each.row.created)
    }
    by_unit = defaultdict(list)
    for each in by_name.values():
        if unit := record_search.unit_of(manager, each.row, found):
            for alias in instance_keys.unit_aliases(unit):
                by_unit[alias].append(each)
    return by_unit


async def _fetch(
    manager: InstanceManager, bucket: Bucket, unit: str, found: Found, lost: str
) -> Recovered:
    here, taken = manager.release.host.host, await loss.take_record(manager, bucket, found)
    instance_id, prefix = found.row.id, records.objects_of(found.row.id)
    shipment = Shipment(unit=unit, instance=instance_id, key=found.keys[1], parcel=taken.sealed)
    items = await destination.expect(manager, shipment)
    export = destination.expected(manager, unit, instance_id)
    await collector.claim(bucket, here, set(bundles.sources(manager, export.bundles)))
    for item in {*items, *taken.payloads}:
        if item in taken.present or item.isalnum():
            name = f"{records.BLOBS if item.isalnum() else prefix}/{item}"
            await bucket.download(name, destination.incoming_path(manager, unit, instance_id, item))
    head = await destination.check(manager, unit, export)
    staged = destination.staged_instance(manager, unit, export)
    known = loss.merged(export.actions, taken.contents.actions)
    export, changes = await loss.account_for(manager, bucket, staged, export, taken, head, lost)
    has_memory = head and head.template and not verification.incompatibility(manager, head)
    await destination.make_ready(manager, unit, export, head, restored=True, **changes)
    return Recovered(
        instance=export.row.name,
        host=here,
        saved=head.created if head else None,
        with_memory=bool(has_memory),
        voided=sum(bool(action.state in UNSENT and action.approvers) for action in known),
        unknown=sum(action.state == "unknown" for action in export.actions),
    )


def _without_backup(manager: InstanceManager, unit: str) -> list[Recovered]:
    """Report a unit that has no backup. A shard is left out, as its users are unknown."""
    tenant, agent, _ = split_name(unit)
    is_shard = manager.release.agents[tenant, agent].config.per_user
    return [] if is_shard else [Recovered(instance=unit, host=manager.release.host.host)]


def _failed(here: str, name: str, why: str) -> Recovered:
    return Recovered(instance=name, host=here, failure=harmless(why))
