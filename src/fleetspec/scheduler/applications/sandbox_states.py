"""Pauses, resumes and ends an instance that was made through E2B's API."""

import time
from typing import Any

from msgspec.structs import replace

from fleetspec.contract.sandboxes import DEFAULT_TIMEOUT, Sandbox, State
from fleetspec.scheduler.lifecycle import capture, sleep, wake
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.tasks import uninterrupted

# A killed sandbox is looked at this often, in case an operator has erased its forks.
_RECHECK_SECONDS = 3600


def require(instance: Instance) -> Sandbox:
    """Return the sandbox as it is at this moment, since its timeout is acted on a little later."""
    if (sandbox := instance.row.sandbox) and (state := sandbox.state_at(time.time())) != "killed":
        return replace(sandbox, state=state)
    raise OperationError.public("unknown", "there is no such sandbox")


async def change(instance: LockedInstance, **fields: Any) -> None:
    assert instance.row.sandbox is not None
    await instance.commit(sandbox=replace(instance.row.sandbox, **fields))


async def enter(manager: InstanceManager, instance: Instance, public_port: int) -> None:
    """Raise unless traffic may reach the sandbox now."""
    sandbox = require(instance)
    is_open = sandbox.terms.is_public is not False
    if public_port and not (is_open and public_port in instance.agent.config.public_ports):
        raise OperationError("unauthorized", "the port is not public")
    if sandbox.state == "paused" and sandbox.terms.auto_resume:
        await resume(manager, instance, max(sandbox.terms.timeout, DEFAULT_TIMEOUT))
    elif sandbox.state != "running":
        raise OperationError.public("unknown", "the sandbox is paused; connect to it first")


async def resume(
    manager: InstanceManager, instance: Instance, timeout: int, *, keeps_memory: bool = True
) -> None:
    """The timeout of a sandbox that runs is only ever extended."""
    async with manager.lock(instance) as locked:
        sandbox = require(instance)
        if sandbox.state != "running":
            is_cold = sandbox.state == "paused-disk" or not keeps_memory
            await uninterrupted(wake.bring_up(manager, locked, cold=is_cold))
        if sandbox.state != "running" or time.time() + timeout > sandbox.ends:
            await change(locked, state="running", ends=time.time() + timeout)


async def pause(manager: InstanceManager, instance: Instance, state: State) -> bool:
    async with manager.lock_to_save(instance) as locked:
        if require(instance).state != "running":
            return False
        await uninterrupted(_stop(manager, locked, state))
        return True


async def kill(manager: InstanceManager, instance: Instance, cause: str) -> bool:
    """Return whether all that had to go is gone. Its killed ancestors may go with it."""
    erased = await manager.erase(instance, cause, only_if=lambda: not _is_needed(manager, instance))
    if not erased.names:
        async with manager.lock_to_save(instance) as locked:
            recheck = time.time() + _RECHECK_SECONDS
            await uninterrupted(_stop(manager, locked, "killed", ends=recheck))
        return True
    parent = manager.registry.load_id(instance.row.forked_from or "")
    if parent and parent.row.sandbox and parent.row.sandbox.state == "killed":
        return await kill(manager, parent, cause) and not erased.unreached
    return not erased.unreached


async def act_on_timeout(manager: InstanceManager, instance: Instance) -> None:
    if not (sandbox := instance.row.sandbox) or not sandbox.due or sandbox.due > time.time():
        return
    if sandbox.state_at(time.time()) == "killed":  # From here on, nothing revives it.
        await kill(manager, instance, "its timeout passed")
        return
    async with manager.lock_to_save(instance) as locked:
        if instance.row.sandbox == sandbox:
            await uninterrupted(_stop(manager, locked, sandbox.terms.on_timeout))


def _is_needed(manager: InstanceManager, instance: Instance) -> bool:
    row = instance.row
    return bool((row.sandbox and row.sandbox.snapshots) or manager.database.forks_of(row))


async def _stop(
    manager: InstanceManager, instance: LockedInstance, state: State, **fields: float
) -> None:
    """Sleep despite open requests, and only then commit, so that a failure changes nothing."""
    instance.refuse_if_quarantined()
    if vm := instance.vm:
        await capture.drain(instance, vm)
        await sleep.sleep(manager, instance, vm, "asked")
    await change(instance, state=state, **fields)
