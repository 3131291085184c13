"""Restores a checkpoint into a scratch instance, to prove that the checkpoint works."""

import asyncio
import time

from fleetspec.contract.control import DrillResult
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.groups import coherence, copies, store_restore
from fleetspec.scheduler.lifecycle import checkpoints, forks, verification
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError, describe, harmless


async def drill(manager: InstanceManager, instance: Instance, wanted: str | None) -> DrillResult:
    """Restore into a sandbox and throw it away. It does not wake the instance."""
    snapshot = checkpoints.find(manager, instance, wanted).info.id
    async with manager.audit.operation(instance, "drill") as entry:
        manager.require_space("a drill", manager.reserve())
        booted, failure = await _try_out(manager, instance, snapshot)
        detail = failure or verification.untested_memory(manager, instance, snapshot)
        result = DrillResult(
            snapshot=snapshot, at=time.time(), booted=booted, coherent=not failure, detail=detail
        )
        entry.detail = f"{snapshot}: {detail or 'booted and coherent'}"
        entry.outcome = "failed" if failure else "ok"
    problem = f"the drill of {snapshot} failed: {failure}" if failure else None
    if problem:
        manager.alert("drill failed", instance.row.name, problem)
    async with manager.lock(instance) as locked:
        kept = manager.database.checkpoints(instance.row.id)
        marked = [checkpoints.with_info(c, drill=result) for c in kept if c.info.id == snapshot]
        await locked.commit(*marked, drill=result)
        await locked.set_problem("drill", problem)
    return result


async def _try_out(manager: InstanceManager, instance: Instance, snapshot: str) -> tuple[bool, str]:
    """Return whether the checkpoint booted, and why it is not coherent."""
    sandboxes: list[Instance] = []
    with manager.storage.temporary_directory() as scratch:
        try:
            async with manager.lock_to_save(instance), instance.write_log.lock:
                origin = await asyncio.to_thread(forks.unpack, manager, instance, snapshot, scratch)
            sandboxes.append(forks.create(manager, instance, origin, "drill"))
            async with copies.proxies(manager, sandboxes[0]):
                await forks.start(manager, sandboxes[0], origin)
            problem = sandboxes[0].row.problems.get("wake")
            return True, problem or await _misfit(manager, sandboxes[0], origin.manifest)
        except (OperationError, OSError) as error:
            booted = any(sandbox.vm and sandbox.vm.has_booted for sandbox in sandboxes)
            verdict = "booted but not coherent" if booted else "not booted"
            return booted, f"{verdict}: {describe(error)}"
        finally:
            for sandbox in sandboxes:
                await manager.erase(sandbox)


async def _misfit(manager: InstanceManager, sandbox: Instance, manifest: Manifest) -> str:
    """Describe what would stop a real restore, or block the instance after it."""
    agent = sandbox.agent
    found = store_restore.gaps(agent, sandbox.row, manifest)
    if agent.config.group:
        found += coherence.objections(sandbox, await coherence.look(manager, sandbox))
    return f"booted but not coherent: {harmless('; '.join(found))}" if found else ""
