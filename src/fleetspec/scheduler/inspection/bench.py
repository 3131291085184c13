"""Times scratch instances of an agent as they start, sleep and wake, for `host bench`.

Like a try-out's, each is a drill from start to end, so it has no egress, services or stores and
uses none of its tenant's budget. The benchmark takes at most half of the spare memory, and stops
where a real instance would have to sleep for it.
"""

import asyncio
import contextlib
import itertools
import re
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from fleetspec.contract import bench, layout
from fleetspec.policy import budgets
from fleetspec.scheduler.lifecycle import capacity, disks, erasure, loader, sleep, templates
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.rows import GroupState
from fleetspec.scheduler.stores import locations
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError, describe
from fleetspec.scheduler.system.release import PROBE_TENANT, Agent
from fleetspec.scheduler.system.storage import new_id

PROCESSES = Path("/proc")

# An agent gets this long to touch the memory that it needs while it is idle.
_SETTLE_SECONDS = 2
_LOG_POINTER = re.compile(r" \(see `fleetspec agent logs`\)|; see `fleetspec agent logs`")


async def measure(manager: InstanceManager, request: bench.Request) -> bench.Figures:
    if not manager.release.host.kvm:
        raise OperationError("conflict", "this host has `kvm: false`, so it boots no guests")
    run = _Run(manager, request)
    async with manager.audit.operation(None, "bench") as entry:
        entry.detail = request.agent or "the probe VM"
        try:
            return await run.figures()
        except (OperationError, OSError) as error:
            # The scratch instance's log is erased with it.
            cause = _LOG_POINTER.sub("", describe(error))
            raise OperationError("failed", f"cannot measure {entry.detail}: {cause}") from None
        finally:
            await run.erase()


class _Run:
    def __init__(self, manager: InstanceManager, request: bench.Request) -> None:
        self._manager, self._request = manager, request
        self._tenant, self._agent = _subject(manager, request.agent)
        self._instances: list[Instance] = []
        available, total = manager.vmm.memory()
        self._spare_memory = max(0, available - int(total * budgets.LOW_MEMORY_SHARE))
        self._spare_storage = max(0, manager.storage.free_and_total()[0] - manager.reserve())

    async def figures(self) -> bench.Figures:
        manager, boot = self._manager, self._agent.config.boot
        boots = await self._boots()
        wakes, sleeps = await self._cycles()
        return bench.Figures(
            agent=self._request.agent,
            vcpus=boot.vcpus,
            memory=boot.memory,
            boot=_timing(boots),
            sleep=_timing(sleeps),
            wake=_timing(wakes),
            snapshot_bytes=max(instance.row.sleep_bytes for instance in self._instances),
            density=await self._density(),
            cpu=manager.vmm.platform.cpu,
            kernel=manager.vmm.platform.kernel,
            firecracker=manager.release.host.firecracker_version,
        )

    async def erase(self) -> None:
        async with contextlib.AsyncExitStack() as erasures:  # One failure spares no other.
            for instance in self._instances:
                erasures.callback(self._manager.registry.candidates.pop, instance.row.id)
                if not instance.erased:
                    erasures.push_async_callback(self._manager.erase, instance)

    async def _boots(self) -> list[float]:
        """Start the instances one by one, and leave them asleep."""
        registry, config = self._manager.registry, self._agent.config
        count = min(self._request.instances, self._spare_memory // 2 // config.boot.memory)
        if not count:
            raise OperationError(
                "unavailable",
                f"it needs twice its {config.boot.memory >> 20} MiB of memory to spare, and the "
                f"host has {self._spare_memory >> 20} MiB; try again when fewer agents are awake",
            )
        boots: list[float] = []
        spent = 0.0
        # Each instance will also cost a wake, so this part gets only a quarter of the time.
        while len(boots) < count and spent < self._request.seconds / 4:
            key = f"drill-{new_id()[:8]}"
            instance = registry.create(self._tenant, config.name, key, scratch=True, reason="drill")
            registry.candidates[instance.row.id] = self._agent
            self._instances.append(instance)
            async with self._manager.lock_to_save(instance) as locked:
                boots.append(await self._start(locked))
                spent += boots[-1] + await self._sleep(locked)
        return boots

    async def _cycles(self) -> tuple[list[float], list[float]]:
        wakes, sleeps = [], []
        deadline = time.monotonic() + self._request.seconds / 2
        for instance in itertools.islice(itertools.cycle(self._instances), self._request.cycles):
            async with self._manager.lock_to_save(instance) as locked:
                wakes.append(await self._wake(locked))
                sleeps.append(await self._sleep(locked))
            if time.monotonic() > deadline:
                break
        return wakes, sleeps

    async def _density(self) -> bench.Density:
        """Wake all at once, and erase them before their idle monitors can put them to sleep."""
        count = len(self._instances)
        directories = [instance.directory for instance in self._instances]
        asleep = max(1, await asyncio.to_thread(files.space_taken, *directories) // count)
        await asyncio.sleep(_SETTLE_SECONDS)  # The last sleep's background work ends meanwhile.
        async with self._manager.lock_many(self._instances) as locked:
            began = time.monotonic()
            ends = await asyncio.gather(*map(self._wake, locked), return_exceptions=True)
            seconds = time.monotonic() - began
            for error in (end for end in ends if isinstance(end, BaseException)):
                raise error
            await asyncio.sleep(_SETTLE_SECONDS)
            awake = max(1, await asyncio.to_thread(_resident_bytes, locked) // count)
            for instance in locked:
                await erasure.erase(self._manager, instance)
        return bench.Density(
            instances=count,
            wakes_per_second=round(count / max(seconds, 0.001), 2),
            awake_bytes=awake,
            asleep_bytes=asleep,
            idle=self._spare_memory // awake,
            full=self._spare_memory // self._agent.config.boot.memory,
            asleep=self._spare_storage // asleep,
        )

    async def _start(self, instance: LockedInstance) -> float:
        manager, agent, boot = self._manager, self._agent, self._agent.config.boot
        async with self._room_for(instance):
            await instance.store()
            if agent.config.group:
                pins = locations.declared_pins(agent, instance.row)
                await instance.commit(group=GroupState(pins=pins))
            warm = boot.start == "warm"
            template = await templates.obtain(manager, instance, agent, boot.disk, warm=warm)
            began = time.monotonic()  # A host bakes a template only once, so that is left out.
            await disks.give_disk(instance, manager.storage.templates / template.id / layout.DISK)
            await loader.load_template(manager, instance, "drill", template, boot)
        _require_coherent(instance)
        return time.monotonic() - began

    async def _wake(self, instance: LockedInstance) -> float:
        began = time.monotonic()
        async with self._room_for(instance):
            # Under the reason "wake", it would get its agent's egress and stores.
            await loader.load_sleep(self._manager, instance, "drill", lambda _: None)
        _require_coherent(instance)
        return time.monotonic() - began

    async def _sleep(self, instance: LockedInstance) -> float:
        began = time.monotonic()
        await sleep.on_request(self._manager, instance)
        return time.monotonic() - began

    @contextlib.asynccontextmanager
    async def _room_for(self, instance: Instance) -> AsyncIterator[None]:
        manager, memory = self._manager, self._agent.config.boot.memory
        manager.require_space("a scratch instance (`storage.reserve`)", manager.reserve() + memory)
        if not capacity.has_room(manager, instance):
            raise OperationError("unavailable", "the host ran short of memory; try again later")
        async with capacity.reserve(manager, instance):
            yield


def _subject(manager: InstanceManager, name: str | None) -> tuple[str, Agent]:
    if name is None:
        return PROBE_TENANT, manager.release.probe
    tenant, _, own = name.partition("/")
    if agent := manager.release.agents.get((tenant, own)):
        return tenant, agent
    raise OperationError("unknown", f"{name} is not on this host; name another, or apply first")


def _require_coherent(instance: Instance) -> None:
    if problem := instance.row.problems.get("wake"):
        raise OperationError(
            "failed",
            f"it was {problem}. A scratch instance has no egress, services or stores; "
            "if the agent needs those to start, name another with --agent",
        )


def _resident_bytes(instances: Sequence[Instance]) -> int:
    """Sum their VMs' memory. A page that several map counts once."""
    total = 0
    for instance in instances:
        if not (instance.vm and instance.is_running):
            raise OperationError("failed", "its VM ended; see the scheduler's journal")
        sizes = (PROCESSES / f"{instance.vm.process.pid}/smaps_rollup").read_text()
        total += sum(int(kib) * 1024 for kib in re.findall(r"(?m)^(?:Swap)?Pss: +(\d+)", sizes))
    return total


def _timing(samples: Sequence[float]) -> bench.Timing:
    return bench.Timing(
        samples=len(samples),
        median=round(statistics.median(samples), 4),
        mean=round(statistics.fmean(samples), 4),
        slowest=round(max(samples), 4),
    )
