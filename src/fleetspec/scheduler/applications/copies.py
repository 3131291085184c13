"""Checkpoints and forks for callers who are no operators, and so need bounds."""

from collections import Counter

from fleetspec.contract import api
from fleetspec.contract.control import BY_AGENT, SnapshotInfo
from fleetspec.scheduler.lifecycle import checkpoints, erasure
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.rows import snapshot_info
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.tasks import uninterrupted

ASKED = ("asked", BY_AGENT)

_forking = Counter[str]()  # by the id of each family's first instance


async def checkpoint(
    manager: InstanceManager, instance: Instance, reason: str, name: str | None = None
) -> SnapshotInfo:
    async with manager.lock_to_save(instance) as locked:
        infos = [each.info for each in manager.database.checkpoints(instance.row.id)]
        if sum(info.reason in ASKED for info in infos) >= api.MAX_ASKED_CHECKPOINTS:
            message = (
                f"the instance has {api.MAX_ASKED_CHECKPOINTS} checkpoints that were asked for"
            )
            raise OperationError("limited", f"{message}; delete some")
        return snapshot_info(await uninterrupted(checkpoints.create(manager, locked, reason, name)))


async def delete_checkpoint(
    manager: InstanceManager, instance: Instance, wanted: str
) -> SnapshotInfo:
    async with manager.lock(instance) as locked:
        instance.refuse_if_quarantined()
        info = checkpoints.find(manager, instance, wanted).info
        if info.reason not in ASKED:
            message = f"the host took {wanted} ({info.reason}), so its snapshot policy prunes it"
            raise OperationError("conflict", message)
        await uninterrupted(checkpoints.prune(manager, locked, {info.id}))
        if any(each.info.id == info.id for each in manager.database.checkpoints(instance.row.id)):
            raise OperationError("conflict", f"{wanted} is needed by work under way; try again")
    return info


async def fork(
    manager: InstanceManager, parent: Instance, count: int = 1, checkpoint: str | None = None
) -> list[Instance]:
    root = parent
    while root.row.forked_from and (earlier := manager.registry.load_id(root.row.forked_from)):
        root = earlier
    family = root.row.id
    if len(list(erasure.family(manager, root))) - 1 + _forking[family] + count > api.MAX_FAMILY:
        raise OperationError("limited", f"the instance may have {api.MAX_FAMILY} forks; erase some")
    _forking[family] += count
    try:
        return await manager.fork(parent, count, checkpoint)
    finally:
        _forking[family] -= count
        if not _forking[family]:
            del _forking[family]
