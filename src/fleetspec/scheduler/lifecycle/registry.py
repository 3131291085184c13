"""Finds instances by name, and says what the current release declares about each."""

import asyncio
import contextlib
import math
import os
import time
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

from fleetspec.contract import layout, transit, users
from fleetspec.contract.host import Boot, TenantConfig
from fleetspec.contract.names import split_name
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.snapshots.keys import Keyring
from fleetspec.scheduler.state.database import Database
from fleetspec.scheduler.state.handovers import Handovers
from fleetspec.scheduler.state.rows import InstanceRow, instance_name
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.release import PROBE_TENANT, Agent, Release
from fleetspec.scheduler.system.storage import Storage, new_id

_UNLIMITED = TenantConfig()
# Why a host that is no member of its fleet runs no agent.
EXCLUSIONS: dict[transit.Standing, str] = {
    "lost": "this host was declared lost, so it runs no agent; to use it again, set its "
    "`state: active` and apply",
    "unsure": "this host has not reached the bucket since it booted, so it cannot tell whether it "
    "was declared lost, and runs no agent; fix the store, or vouch for it with `fleetspec apply`",
    "expired": "this host could not renew its host lease, so it runs no agent, and others may take "
    "over; it rejoins by itself once it reaches the bucket",
}


class Arrivals(Protocol):
    """The units that this host has taken over, while some of their instances have no row here."""

    def tenants(self) -> set[str]: ...

    async def by_name(self, tenant: str, agent: str, key: str) -> None:
        """Give the instance a row if the bucket has it. Raise if that is in doubt."""

    async def by_id(self, tenant: str, instance_id: str) -> None: ...


def declared_in(release: Release, row: InstanceRow) -> Agent | None:
    """The agent under which a release declares an instance, on the side that the instance is on."""
    agent = release.agents.get((row.tenant, row.agent))
    is_copy = row.forked_from or row.scratch
    if agent is None or not (is_copy or agent.config.declares(row.key, release.host.host)):
        return None
    if row.choices and agent.config.on_demand:
        return agent.chosen(row.choices)
    if (canary := agent.config.canary) is None:
        return agent
    if is_copy:  # It stays on the side of the instance whose memory it has.
        return agent.canary if row.boot and row.boot.image == canary.boot.image else agent
    return agent.canary if canary.includes(row.key) else agent


class Registry:
    def __init__(self, release: Release, storage: Storage, database: Database) -> None:
        self.storage, self.database = storage, database
        self.handovers = Handovers(storage.root / "handovers.json")
        self.standing: transit.Standing = "member"  # apart from its host lease
        self.deadline = math.inf  # when its host lease runs out, by the monotonic clock
        self.arrivals: Arrivals | None = None
        self.failovers = 0  # the serial of the last failover that it has followed
        self.takeovers: dict[str, str] = {}  # the lost host of each unit that it has taken over
        # A sleeping instance is only a row: its object goes when nothing refers to it.
        self.loaded: weakref.WeakValueDictionary[str, Instance] = weakref.WeakValueDictionary()
        self.unsaved: dict[Instance, str] = {}  # those ahead of their rows, and why
        self.migrating: dict[str, asyncio.Event] = {}  # units whose lookups wait for the event
        self.candidates: dict[str, Agent] = {}  # what each try-out's instance starts, by its id
        self._paused: dict[tuple[str, str], asyncio.Event] = {}  # the same for whole agents
        self._probe_keys = Keyring([os.urandom(32).hex().encode()])
        self.serve(release)

    def serve(self, release: Release) -> None:
        self.as_applied, self.release = release, self.handovers.over(release)
        self.keyrings = {name: Keyring(tenant.keys) for name, tenant in release.tenants.items()}
        self.keyrings[PROBE_TENANT] = self._probe_keys

    def hand_over(self, owners: Mapping[str, str]) -> None:
        """Commit the new owner of each of these units."""
        self.handovers.commit({**self.handovers.owners, **owners})
        self.release = self.handovers.over(self.as_applied)

    def owns(self, unit: str) -> bool:
        tenant, name, key = split_name(unit)
        agent, here = self.release.agents.get((tenant, name)), self.release.host.host
        return agent is not None and agent.config.route(here).owners.get(key) == here

    def unit_of(self, row: InstanceRow) -> str | None:
        row = self.database.first_ancestor(row)
        agent = self.release.agents.get((row.tenant, row.agent))
        return agent.config.unit(row.key) if agent else None

    @property
    def membership(self) -> transit.Standing:
        """It reads the clock, so that a scheduler that was paused serves nothing afterwards."""
        is_late = self.standing == "member" and time.monotonic() >= self.deadline
        return "expired" if is_late else self.standing

    def require_all_known(self, tenant: str | None = None) -> None:
        """Raise while an instance of the tenant, or of any, may be this host's without a row."""
        pending = self.arrivals.tenants() if self.arrivals else set()
        if tenant in pending or (pending and tenant is None):
            message = "this host is still listing the instances that it has taken over; try again"
            raise OperationError.public("unavailable", message)

    async def await_arrival(self, tenant: str, agent: str, key: str, instance_id: str = "") -> None:
        """If this host has taken that instance over, wait until it has a row."""
        if self.arrivals and tenant in self.arrivals.tenants():
            if instance_id:
                await self.arrivals.by_id(tenant, instance_id)
            else:
                await self.arrivals.by_name(tenant, agent, key)

    def require_membership(self) -> None:
        if self.membership != "member":
            raise OperationError("unavailable", EXCLUSIONS[self.membership])

    def declared(self, row: InstanceRow) -> Agent | None:
        if row.tenant == PROBE_TENANT:
            return self.release.probe
        return self.candidates.get(row.id) or declared_in(self.release, row)

    def agent(self, row: InstanceRow) -> Agent:
        if agent := self.declared(row):
            return agent
        raise OperationError(
            "conflict",
            f"{row.name} is no longer in the spec; put it back to use its state, "
            "or remove it with `fleetspec apply --allow-destroy`",
        )

    def boot(self, row: InstanceRow) -> Boot:
        """What an instance should run: the spec's boot, unless it rolled back from that one."""
        wanted = self.agent(row).config.boot
        return row.boot if row.boot and row.rejected == wanted else wanted

    def tenant(self, name: str) -> TenantConfig:
        return self.release.host.tenants.get(name, _UNLIMITED)

    def load(self, row: InstanceRow) -> Instance:
        instance = self.loaded.get(row.id)
        if instance is None:
            # The caller's row may have been read before the last change.
            current = self.database.instance(row.id)
            instance = self._add(current or row, stored=True)
            instance.erased = current is None
        return instance

    def load_id(self, instance_id: str) -> Instance | None:
        row = self.database.instance(instance_id)
        return self.load(row) if row else None

    def load_ids(self, ids: Collection[str]) -> Iterator[Instance]:
        """Load those that still exist, one at a time, so that the caller may wait between them."""
        return filter(None, map(self.load_id, sorted(ids)))

    def running(self) -> list[Instance]:
        """The instances that have a VM or are starting one."""
        return [each for each in self.loaded.values() if each.vm or each.reserved_memory]

    def create(self, tenant: str, agent: str, key: str, **fields: Any) -> Instance:
        """Make an instance in memory. It gets its uid only once it is stored."""
        now = time.time()
        blank: dict[str, Any] = {"uid": 0, "tenant_key": "", "created": now, "since": now}
        row = InstanceRow(id=new_id(), tenant=tenant, agent=agent, key=key, **blank, **fields)
        return self._add(row, stored=False)

    async def route(
        self, tenant: str, agent: str, key: str, *, to_forks: bool = False, to_create: bool = False
    ) -> Instance:
        """Find the instance that a request is for. Only `to_create` makes an `on_demand` one."""
        self.require_membership()
        await self.await_arrival(tenant, agent, key)
        if to_forks and users.is_fork_key(key) and not self.database.named(tenant, agent, key):
            raise OperationError("unknown", "there is no such fork here")
        instance = await self._find(tenant, agent, key, new_user=True, on_demand=to_create)
        if instance.declared is None:
            raise self._not_here(tenant, agent, key)
        if instance.agent.config.per_user and instance.row.forked_from and not to_forks:
            # Otherwise a user could pick a fork's key, and be given another user's memory.
            raise OperationError("conflict", "this key names a copy that only operators may call")
        return instance

    def with_id(self, tenant: str, agents: Collection[str], instance_id: str) -> Instance | None:
        """Find an instance of this tenant, and of one of `agents` unless that is empty."""
        instance = self.loaded.get(instance_id) or self.load_id(instance_id)
        if instance is None or instance.erased or instance.row.scratch or not instance.declared:
            return None
        is_own = instance.row.tenant == tenant and (not agents or instance.row.agent in agents)
        return instance if is_own else None

    async def by_id(self, tenant: str, agents: Collection[str], instance_id: str) -> Instance:
        """Like `with_id`, but it waits for a rename or a move, and raises."""
        self.require_membership()
        await self.await_arrival(tenant, "", "", instance_id)
        while instance := self.with_id(tenant, agents, instance_id):
            unit = self.unit_of(instance.row) if self.migrating else None
            pause = self.migrating.get(unit or "") or self._paused.get((tenant, instance.row.agent))
            if pause is None:
                return instance
            await pause.wait()
        raise OperationError("unknown", "there is no instance with that id here")

    async def find(self, name: str, *, new_user: bool = False) -> Instance:
        """`new_user` accepts a per-user instance that does not exist yet."""
        tenant, agent, key = split_name(name)
        return await self._find(tenant, agent, key, new_user=new_user)

    async def find_by_name_or_id(self, name: str) -> Instance:
        """Also takes TENANT/AGENT/ID. It is not for a user's key, which could be another's id."""
        try:
            return await self.find(name)
        except OperationError:
            row = self.database.instance(name.rpartition("/")[2])
            if row is None or name != instance_name(row.tenant, row.agent, row.id):
                raise
            return self.load(row)

    @contextlib.contextmanager
    def pausing_lookups(self, agents: Collection[tuple[str, str]]) -> Iterator[None]:
        """Make lookups of these agents wait while their rows change. It needs the reload lock.

        Halfway through a rename or an arrival, an instance would look like one that never ran.
        """
        resumed, earlier = asyncio.Event(), self._paused
        self._paused = dict.fromkeys(agents, resumed) | earlier
        try:
            yield
        finally:
            self._paused = earlier
            resumed.set()

    async def _find(
        self, tenant: str, name: str, key: str, *, new_user: bool, on_demand: bool = False
    ) -> Instance:
        if key and (why := users.why_not_a_key(key)):
            raise OperationError("invalid", why)
        await self.await_arrival(tenant, name, key)
        while resumed := self._pause_of(tenant, name, key):
            await resumed.wait()
        if row := self.database.named(tenant, name, key):
            if row.scratch:
                raise OperationError("unavailable", f"{row.name} is not ready; try again")
            return self.load(row)
        agent = self.release.agents.get((tenant, name))
        if agent is None or not agent.config.declares(key, self.release.host.host):
            raise self._not_here(tenant, name, key)
        for instance in self.loaded.values():
            row = instance.row
            if not instance.erased and (row.key, row.agent, row.tenant) == (key, name, tenant):
                return instance
        if agent.config.per_user and not (on_demand if agent.config.on_demand else new_user):
            raise self._not_here(tenant, name, key)
        return self.create(tenant, name, key)

    def _pause_of(self, tenant: str, name: str, key: str) -> asyncio.Event | None:
        agent = self.release.agents.get((tenant, name)) if self.migrating else None
        migration = self.migrating.get(agent.config.unit(key)) if agent else None
        return migration or self._paused.get((tenant, name))

    def _add(self, row: InstanceRow, *, stored: bool) -> Instance:
        instance = LockedInstance(self, row, self.storage.instances / row.id, stored=stored)
        self.loaded[row.id] = instance
        return instance

    def _not_here(self, tenant: str, name: str, key: str) -> OperationError:
        agent, shown = self.release.agents.get((tenant, name)), instance_name(tenant, name, key)
        route = self.release.host.routes.get(f"{tenant}/{name}")
        owner = agent and (agent.config.owner(key) or self.handovers.owners.get(shown))
        owner = owner or (route.owner(key) if route and route.per_user <= bool(key) else None)
        if owner and owner != self.release.host.host:
            message = f"{shown!r} belongs on the host {owner}"
            return OperationError("misdirected", message, owner=owner)
        advice = "see `fleetspec agent list`"
        if layout.could_be_instance_id(key):
            advice = "if that is an id, `fleetspec audit --instance` with it shows the name"
        return OperationError("unknown", f"there is no instance {shown!r} here; {advice}")
