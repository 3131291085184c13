"""Connects consistency groups to the lifecycle. `GroupHooks` says when each method is called."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.groups import (
    coherence,
    copies,
    credentials,
    relays,
    store_capture,
    store_inventory,
    store_restore,
)
from fleetspec.scheduler.lifecycle.hooks import GroupHooks, StoreCapture
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.state.rows import GroupState, InstanceRow


class Groups(GroupHooks):
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._relays = relays.Relays(manager)

    async def before_start(self, instance: LockedInstance) -> Callable[[], Awaitable[None]] | None:
        current = await coherence.check(self._manager, instance)
        return functools.partial(coherence.adopt, instance, current) if current else None

    def variables(self, instance: Instance) -> dict[str, bytes]:
        return credentials.variables(instance)

    def relays(self, instance: Instance, vm: RunningVm) -> dict[int, int]:
        return self._relays.ports(instance, vm)

    async def before_thaw(self, instance: Instance, vm: RunningVm) -> None:
        await credentials.deliver_prompts(self._manager, instance, vm)

    def lags(self, instance: Instance) -> bool:
        return coherence.lags(instance)

    async def catch_up(self, instance: LockedInstance) -> None:
        await coherence.catch_up(self._manager, instance)

    def capture(self, instance: Instance, *, lenient: bool, partial: bool) -> StoreCapture:
        return store_capture.GroupCapture(self._manager, instance, lenient=lenient, partial=partial)

    def verify(self, manifest: Manifest) -> None:
        for prompts in manifest.group.pins.prompts.values() if manifest.group else ():
            credentials.read_prompts(self._manager, prompts)

    def gaps(self, instance: Instance, manifest: Manifest) -> list[str]:
        return store_restore.gaps(instance.agent, instance.row, manifest)

    @contextlib.asynccontextmanager
    async def stage(self, instance: LockedInstance, manifest: Manifest) -> AsyncIterator[str]:
        async with store_restore.staged(self._manager, instance, manifest) as token:
            yield token

    def restored(self, instance: Instance, manifest: Manifest, token: str) -> GroupState | None:
        return store_restore.intent(instance.agent, instance.row, manifest, token)

    async def finish_restore(self, instance: LockedInstance) -> None:
        await store_restore.finish(self._manager, instance)

    def unseal(self, instance: Instance, manifest: Manifest, directory: Path) -> dict[str, Path]:
        return store_capture.unseal(instance.vault(), manifest, directory)

    async def before_fork(self, parent: LockedInstance, manifest: Manifest) -> None:
        await copies.revoke_credentials(self._manager, parent, manifest)

    async def seed(self, copy: LockedInstance, manifest: Manifest, files: dict[str, Path]) -> None:
        await store_restore.seed(self._manager, copy, manifest, files)

    async def before_erase(self, row: InstanceRow) -> None:
        await store_inventory.write_tombstone(self._manager, row.id)

    async def after_erase(self, row: InstanceRow) -> list[str]:
        return await store_inventory.erase(self._manager, row.id)

    async def retry_erasures(self) -> None:
        await store_inventory.erase_leftovers(self._manager)
