"""Recovers a lost host's units from the bucket."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping

import msgspec

from fleetspec.contract import instance_keys
from fleetspec.contract.actions import OPEN, UNSENT, Action
from fleetspec.contract.manifest import Manifest
from fleetspec.contract.transit import Recovered, Recovery, Shipment
from fleetspec.policy.timeline import Restore
from fleetspec.scheduler.backup import collector, record_search, records, salvage
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.record_search import Found
from fleetspec.scheduler.lifecycle import garbage, verification
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import bundles, destination, exports
from fleetspec.scheduler.migration.exports import Export
from fleetspec.scheduler.state.rows import InstanceRow, Notice
from fleetspec.scheduler.stores import locations
from fleetspec.scheduler.system.errors import OperationError, describe, harmless

# The lost host may have used more generations after its last backup.
GENERATION_LEAP = 1_000_000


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
    here, prefix = manager.release.host.host, records.objects_of(found.row.id)
    row = msgspec.structs.replace(found.row, tenure=destination.next_epoch(found.tenure))
    # From here on the lost host can record nothing, and so sends no critical action.
    contents = await records.change(bucket, here, row, found.keys, lambda same: same)
    if contents.export is None:
        fleet, platform = manager.release.host.fleet, manager.vmm.platform
        blank = Export(fleet=fleet, platform=platform, row=row, head=None)
        sealed = exports.seal(blank, found.keys[0])
    elif stored := await bucket.get(f"{prefix}/{contents.export}", salvage.EXPORT_SECONDS):
        sealed = stored.content
    else:
        raise OperationError("damaged", f"{prefix}/{contents.export} is missing from the bucket")
    shipment = Shipment(unit=unit, instance=row.id, key=found.keys[1], parcel=sealed)
    items, present = await destination.expect(manager, shipment), await bucket.list(prefix)
    export = destination.expected(manager, unit, row.id)
    await collector.claim(bucket, here, set(bundles.sources(manager, export.bundles)))
    for item in {*items, *(name for name in present if name.startswith(garbage.ACTIONS))}:
        if item in present or item.isalnum():
            name = f"{records.BLOBS if item.isalnum() else prefix}/{item}"
            await bucket.download(name, destination.incoming_path(manager, unit, row.id, item))
    head = await destination.check(manager, unit, export)
    saved, now = head.created if head else 0.0, time.time()
    known = _merged(export.actions, contents.actions)
    actions = tuple(map(_after_the_loss, known))
    restores = (*export.restores, Restore(now, saved))
    export = msgspec.structs.replace(export, actions=actions, restores=restores)
    changes = _changes(manager, export.row, head, lost)
    changes |= {"tenure": row.tenure, "ledger_since": now}
    has_memory = head and head.template and not verification.incompatibility(manager, head)
    await destination.make_ready(manager, unit, export, head, restored=True, **changes)
    return Recovered(
        instance=export.row.name,
        host=here,
        saved=saved or None,
        with_memory=bool(has_memory),
        voided=sum(bool(action.state in UNSENT and action.approvers) for action in known),
        unknown=sum(action.state == "unknown" for action in actions),
    )


def _changes(
    manager: InstanceManager, row: InstanceRow, head: Manifest | None, lost: str
) -> dict[str, object]:
    generation = row.generation + GENERATION_LEAP
    past = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(head.created)) if head else None
    text = f"its host {lost} was lost, and so is all it did" + (f" after {past}" if past else "")
    owes_restore = None
    with contextlib.suppress(OperationError):
        if head and locations.own(manager.release.agents[row.tenant, row.agent], row):
            owes_restore = head.id
    return {
        "generation": generation,
        "notice": Notice.now(text, generation + 1),
        "owes_restore": owes_restore,
        "awaited_calls": (),
        "interrupted": row.state == "awake" or row.interrupted or bool(row.awaited_calls),
        "checkpointed": head.created if head else 0.0,
        "problems": {},
    }


def _merged(packed: Iterable[Action], later: Iterable[Action]) -> list[Action]:
    actions = {action.id: action for action in packed}
    for action in later:
        if action.id not in actions or actions[action.id].state in OPEN:
            actions[action.id] = action
    return list(actions.values())


def _after_the_loss(action: Action) -> Action:
    """A replicated action reaches the bucket before it is sent. Any other may have been sent."""
    # Not every release that wrote a backup replicated a high action that needed no approval.
    if action.state in UNSENT and (action.tier == "critical" or action.approvers is not None):
        return msgspec.structs.replace(action, state="withdrawn", detail="its host was lost")
    if action.state in (*UNSENT, "dispatching"):
        state = "unknown" if action.needs_an_outcome else "interrupted"
        sent = action.sent or action.created
        return msgspec.structs.replace(action, state=state, sent=sent, detail="its host was lost")
    return action


def _without_backup(manager: InstanceManager, unit: str) -> list[Recovered]:
    """Report a unit that has no backup. A shard is left out, as its users are unknown."""
    tenant, agent, *_ = unit.split("/")
    is_shard = manager.release.agents[tenant, agent].config.per_user
    return [] if is_shard else [Recovered(instance=unit, host=manager.release.host.host)]


def _failed(here: str, name: str, why: str) -> Recovered:
    return Recovered(instance=name, host=here, failure=harmless(why))
