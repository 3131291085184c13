"""Takes over one instance's record, and works out what the loss of its host means for it."""

import contextlib
import time
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from fleetspec.contract.actions import OPEN, UNSENT, Action
from fleetspec.contract.manifest import Manifest
from fleetspec.policy.timeline import Restore
from fleetspec.scheduler.backup import log_tail, records, salvage
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.record_search import Found
from fleetspec.scheduler.backup.records import Contents
from fleetspec.scheduler.lifecycle import garbage
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import destination, exports
from fleetspec.scheduler.migration.exports import Export
from fleetspec.scheduler.state.rows import InstanceRow, Notice
from fleetspec.scheduler.stores import locations
from fleetspec.scheduler.system.errors import OperationError

# The lost host may have used more generations after its last backup.
GENERATION_LEAP = 1_000_000


class Taken(NamedTuple):
    tenure: int
    contents: Contents
    sealed: bytes  # its export
    present: set[str]  # its objects

    @property
    def payloads(self) -> set[str]:
        """Those of actions that came after the export are among them."""
        return {name for name in self.present if name.startswith(f"{garbage.ACTIONS}/")}


async def take_record(manager: InstanceManager, bucket: Bucket, found: Found) -> Taken:
    """From here on the lost host can record nothing, and so sends no critical action."""

    def leap(contents: Contents) -> Contents:
        """The record keeps the leap, in case this host is lost before its first backup."""
        generation = contents.row.generation + GENERATION_LEAP
        leapt = msgspec.structs.replace(contents.row, generation=generation)
        return msgspec.structs.replace(contents, row=leapt)

    row = msgspec.structs.replace(found.row, tenure=destination.next_epoch(found.tenure))
    contents = await records.change(bucket, manager, row, found.keys, leap)
    prefix = records.objects_of(row.id)
    if contents.export is None:
        blank = Export(
            fleet=manager.release.host.fleet,
            platform=manager.vmm.platform,
            row=msgspec.structs.replace(row, log_index=0, log_jumps=()),
            head=None,
            inventory=contents.inventory,
        )
        sealed = exports.seal(blank, found.keys[0])
    elif stored := await bucket.get(f"{prefix}/{contents.export}", salvage.EXPORT_SECONDS):
        sealed = stored.content
    else:
        raise OperationError("damaged", f"{prefix}/{contents.export} is missing from the bucket")
    return Taken(row.tenure, contents, sealed, await bucket.list(prefix))


async def account_for(
    manager: InstanceManager,
    bucket: Bucket,
    instance: Instance,
    export: Export,
    taken: Taken,
    head: Manifest | None,
    lost: str,
) -> tuple[Export, dict[str, object]]:
    """Complete an instance's write log. Return its export's new ledger, and its row's changes."""
    now, contents = time.time(), taken.contents
    jumps = await log_tail.restore(
        bucket, instance, taken.present, export.log_last, contents.log_last
    )
    actions = tuple(map(_after_the_loss, merged(export.actions, contents.actions)))
    restores = (*export.restores, Restore(now, head.created if head else 0.0))
    changes = _changes(manager, export.row, head, lost, contents.row.generation)
    changes |= {"tenure": taken.tenure, "ledger_since": now, "log_jumps": jumps}
    return msgspec.structs.replace(export, actions=actions, restores=restores), changes


def _changes(
    manager: InstanceManager, row: InstanceRow, head: Manifest | None, lost: str, generation: int
) -> dict[str, object]:
    past = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(head.created)) if head else None
    text = f"its host {lost} was lost, and so is all it did" + (f" after {past}" if past else "")
    agent, owes_restore = manager.release.agents[row.tenant, row.agent], None
    if agent.config.write_log and agent.config.write_log.durable == "bucket":
        text += ", apart from what its write log replays"
    with contextlib.suppress(OperationError):
        if head and locations.own(agent, row):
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


def merged(packed: Iterable[Action], later: Iterable[Action]) -> list[Action]:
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
