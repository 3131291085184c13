"""Keeps one jailed Firecracker waiting for the host's next load, which then skips the jailer.

The spare holds nothing of any instance. The jailer fixes a process's uid, so the VM that takes the
spare runs as the spare's uid instead of its instance's.
"""

import asyncio
import contextlib
import dataclasses
import random
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.host import JailerConfig
from fleetspec.scheduler import network
from fleetspec.scheduler.system.storage import Storage
from fleetspec.scheduler.vm.jail import Jail, Launch, Process


class Spare:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._jail = Jail(storage, layout.SPARE_JAIL)
        self._waiting: tuple[Launch, Process] | None = None
        self._lock = asyncio.Lock()
        self._is_closed = False

    async def prepare(self, firecracker: Path, config: JailerConfig, rules: bytes) -> None:
        """Start a spare, unless one with these settings is waiting."""
        launch = Launch(firecracker=firecracker, config=config, uid=0, inputs={}, rules=rules)
        async with self._lock:
            if self._is_closed or self._suits(launch):
                return
            self._waiting = None
            launch = dataclasses.replace(launch, uid=await asyncio.to_thread(self._unused_uid))
            await self._jail.make_fresh()
            try:
                self._waiting = launch, await self._jail.launch(launch)
            except BaseException:
                await self._jail.remove()
                raise

    async def move_into(self, jail: Jail, launch: Launch) -> Process | None:
        """Make the spare this launch's process, or return None if it does not suit."""
        if not launch.may_change_uid or launch.namespace or launch.config_file:
            return None
        if self._lock.locked() or not self._suits(launch):
            return None
        async with self._lock:
            assert self._waiting is not None
            process, self._waiting = self._waiting[1], None
            try:
                await jail.take_over(self._jail, process, launch)
            except BaseException:
                process.kill()
                raise
        return process

    async def close(self) -> None:
        """End the spare for good, since it would keep the storage from being unmounted."""
        self._is_closed = True
        async with self._lock:
            self._waiting = None
            await self._jail.remove()

    def _suits(self, launch: Launch) -> bool:
        if self._waiting is None or self._waiting[1].ended.done():
            return False
        return _fixed_settings(self._waiting[0]) == _fixed_settings(launch)

    def _unused_uid(self) -> int:
        used = set()
        for name in Jail.existing(self._storage):
            with contextlib.suppress(FileNotFoundError):
                used.add(Jail(self._storage, name).uid)
        while (uid := random.choice(layout.SPARE_UIDS)) in used:
            pass
        return uid


def _fixed_settings(launch: Launch) -> object:
    """Return what cannot change once the jailer has run. A cgroup's values can."""
    config, rules = launch.config, network.without_comments(launch.rules)
    cgroup = config.parent_cgroup, set(config.cgroups)
    return launch.firecracker, cgroup, config.resource_limits, rules
