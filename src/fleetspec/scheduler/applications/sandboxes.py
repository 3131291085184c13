"""Carries out the operations of contract/sandboxes.py, each in the method of its name."""

import asyncio
import contextlib
import heapq
import time
from dataclasses import dataclass

from msgspec.structs import replace

from fleetspec.contract import api, control, guest, sandboxes
from fleetspec.contract.host import AgentConfig, Choices, Size
from fleetspec.contract.sandboxes import NewSandbox, Sandbox, Snapshot, Terms, View, Views
from fleetspec.scheduler.applications import copies, creation, sandbox_states
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.storage import new_id

_GUEST_SECONDS = 60
# The timeout begins once the sandbox has started. This ends one whose start a crash interrupted.
_START_SECONDS = 3600
_ROWS_AT_ONCE = 500


async def create(manager: InstanceManager, order: api.Order, wanted: NewSandbox) -> View:
    agent = manager.release.agents.get((order.tenant, wanted.agent))
    if agent and not agent.config.on_demand:
        raise OperationError("invalid", f"{wanted.agent} is no template; make it `on_demand`")
    if agent:
        wanted = replace(wanted, size=_size(agent.config, wanted))
    instance, is_new = await creation.prepare(manager, order, wanted)
    if is_new:
        async with manager.lock(instance) as locked:
            starting = Sandbox(terms=Terms(), ends=time.time() + _START_SECONDS)
            await locked.commit_or_retry(sandbox=starting)
    return await _begin(manager, instance, wanted.terms, wanted.variables, wanted.labels)


async def search(manager: InstanceManager, order: api.Order, wanted: sandboxes.Search) -> Views:
    """It reads every row of the tenant's `on_demand` agents, and lets other work run meanwhile."""
    manager.registry.require_membership()
    found = []
    for (tenant, name), agent in manager.release.agents.items():
        is_own = tenant == order.tenant and (not order.agents or name in order.agents)
        if is_own and agent.config.on_demand and wanted.agent in (None, name):
            for count, row in enumerate(manager.database.instances_of(tenant, name), 1):
                found += [_view(row, agent.config)] if _matches(row, wanted) else []
                if count % _ROWS_AT_ONCE == 0:
                    await asyncio.sleep(0)
    first = heapq.nsmallest if wanted.is_ascending else heapq.nlargest
    return Views(views=first(wanted.limit + 1, found, key=lambda view: (view.created, view.id)))


@dataclass(frozen=True)
class SandboxOperations:
    manager: InstanceManager
    instance: Instance

    async def create_sandbox(self, wanted: NewSandbox) -> View:
        """Start a fork from one of this sandbox's snapshots."""
        row, config = self.instance.row, self.instance.agent.config
        if not (row.sandbox and wanted.checkpoint in row.sandbox.snapshots):
            raise OperationError.public("unknown", "there is no such snapshot")
        if _size(config, wanted):
            raise OperationError("invalid", "a snapshot keeps its size; leave the size out")
        (fork,) = await copies.fork(self.manager, self.instance, checkpoint=wanted.checkpoint)
        return await _begin(self.manager, fork, wanted.terms, wanted.variables, wanted.labels)

    async def read_sandbox(self, _: api.Input) -> View:
        sandbox_states.require(self.instance)
        return _view(self.instance.row, self.instance.agent.config)

    async def sample_sandbox(self, _: api.Input) -> sandboxes.Sample:
        sandbox_states.require(self.instance)
        if (vm := self.instance.admitting()) is None:
            return sandboxes.Sample(usage=None)
        usage = await vm.link.call(guest.USAGE, control.Nothing(), _GUEST_SECONDS)
        return sandboxes.Sample(usage=usage)

    async def resume_sandbox(self, wanted: sandboxes.Resumption) -> View:
        await sandbox_states.resume(
            self.manager, self.instance, wanted.timeout, keeps_memory=wanted.keeps_memory
        )
        return _view(self.instance.row, self.instance.agent.config)

    async def pause_sandbox(self, wanted: sandboxes.Pause) -> bool:
        state: sandboxes.State = "paused" if wanted.keeps_memory else "paused-disk"
        return await sandbox_states.pause(self.manager, self.instance, state)

    async def set_sandbox_timeout(self, wanted: sandboxes.NewTimeout) -> View:
        async with self.manager.lock(self.instance) as locked:
            if sandbox_states.require(locked).state != "running":
                raise OperationError.public("unknown", "the sandbox is paused; connect to it first")
            await sandbox_states.change(locked, ends=time.time() + wanted.timeout)
        return _view(self.instance.row, self.instance.agent.config)

    async def kill_sandbox(self, _: api.Input) -> bool:
        sandbox_states.require(self.instance)
        return await sandbox_states.kill(self.manager, self.instance, "it was killed")

    async def fork_sandbox(self, wanted: sandboxes.Forks) -> Views:
        terms = replace(sandbox_states.require(self.instance).terms, timeout=wanted.timeout)
        forks = await copies.fork(self.manager, self.instance, wanted.count)
        return Views(views=[await _begin(self.manager, f, terms, {}, f.row.labels) for f in forks])

    async def snapshot_sandbox(self, wanted: Snapshot) -> Snapshot:
        sandbox_states.require(self.instance)
        info = await copies.checkpoint(self.manager, self.instance, "asked", f"e2b-{new_id()}")
        async with self.manager.lock(self.instance) as locked:
            await sandbox_states.change(locked, snapshots={**self._snapshots, info.id: wanted.name})
        return replace(wanted, id=info.id)

    async def delete_sandbox_snapshot(self, wanted: Snapshot) -> bool:
        manager, instance = self.manager, self.instance
        if wanted.id not in self._snapshots:
            raise OperationError.public("unknown", "there is no such snapshot")
        if any(each.info.id == wanted.id for each in manager.database.checkpoints(instance.row.id)):
            await copies.delete_checkpoint(manager, instance, wanted.id)
        async with manager.lock(instance) as locked:
            others = {each: name for each, name in self._snapshots.items() if each != wanted.id}
            await sandbox_states.change(locked, snapshots=others)
        is_killed = instance.row.sandbox and instance.row.sandbox.state == "killed"
        return not is_killed or await sandbox_states.kill(manager, instance, "it was killed")

    @property
    def _snapshots(self) -> dict[str, str]:
        return self.instance.row.sandbox.snapshots if self.instance.row.sandbox else {}


async def _begin(
    manager: InstanceManager,
    instance: Instance,
    terms: Terms,
    variables: dict[str, str],
    labels: dict[str, str],
) -> View:
    """Start it, and then its timeout. After a failure it is erased, as nobody has its id."""
    try:
        await creation.start(manager, instance)
        if variables:
            async with manager.lease(instance) as vm:
                request = guest.Environment(env=variables)
                await vm.link.call(guest.ENVIRONMENT, request, _GUEST_SECONDS)
        async with manager.lock(instance) as locked:
            sandbox = Sandbox(terms=terms, ends=time.time() + terms.timeout)
            await locked.commit(sandbox=sandbox, labels=labels)
    except OperationError as error:
        if instance.stored:
            error.for_applications = "the sandbox did not start; see `fleetspec audit`"
            with contextlib.suppress(OperationError):
                await manager.erase(instance, "it did not start")
        raise
    return _view(instance.row, instance.agent.config)


def _size(config: AgentConfig, wanted: NewSandbox) -> str | None:
    """Raise if the agent cannot give what is wanted, and return the name of the size that does."""
    if wanted.is_offline and config.egress:
        message = f"the spec gives {config.name} `egress`, which one sandbox cannot give up"
        raise OperationError("invalid", f"{message}; use a template without it")
    if wanted.terms.is_public and not config.public_ports:
        message = f"the spec gives {config.name} no `public_ports`"
        raise OperationError("invalid", f"{message}; add them, or send the traffic access token")
    sizes = config.on_demand.sizes if config.on_demand else {}
    for name in (None, *sizes):
        size = sizes[name] if name else config.boot
        if wanted.vcpus in (None, size.vcpus) and wanted.memory in (None, size.memory):
            return name
    raise OperationError("invalid", f"{config.name} has no such size; add it to `on_demand.sizes`")


def _matches(row: InstanceRow, wanted: sandboxes.Search) -> bool:
    if row.sandbox is None or row.sandbox.state_at(time.time()) not in wanted.states:
        return False
    place = (row.created, row.id)
    is_later = wanted.after is None or (
        place > wanted.after if wanted.is_ascending else place < wanted.after
    )
    has_snapshots = row.sandbox.snapshots or not wanted.with_snapshots
    is_named = wanted.id in (None, row.id) and wanted.labels.items() <= row.labels.items()
    return bool(is_later and has_snapshots and is_named and row.created >= wanted.since)


def _view(row: InstanceRow, config: AgentConfig) -> View:
    assert row.sandbox is not None
    boot = row.boot or config.boot_with(row.choices or Choices())
    return View(
        id=row.id,
        agent=row.agent,
        labels=row.labels,
        created=row.created,
        expires=row.expires,
        size=Size(vcpus=boot.vcpus, memory=boot.memory, disk=boot.disk),
        sandbox=replace(row.sandbox, state=row.sandbox.state_at(time.time())),
    )
