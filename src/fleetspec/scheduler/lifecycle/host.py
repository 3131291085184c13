"""What the lifecycle works with: the loaded release, the stores, and the instances in hand."""

import asyncio
import contextlib
import contextvars
import logging
import os
import sys
import time
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any

import msgspec

from fleetspec.contract import layout, transit, users
from fleetspec.contract.host import Boot, TenantConfig
from fleetspec.scheduler.lifecycle.alerts import Alerts
from fleetspec.scheduler.lifecycle.groups import places
from fleetspec.scheduler.lifecycle.instance import ROW_FILE, Instance
from fleetspec.scheduler.lifecycle.offsite import Offsite
from fleetspec.scheduler.lifecycle.pseudonyms import Pseudonyms
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.lifecycle.slots import Slots
from fleetspec.scheduler.snapshots.digests import Remembered
from fleetspec.scheduler.snapshots.keys import Keyring
from fleetspec.scheduler.snapshots.spares import Spares
from fleetspec.scheduler.snapshots.vault import Vault
from fleetspec.scheduler.state.database import Database
from fleetspec.scheduler.state.handovers import Handovers
from fleetspec.scheduler.state.ledger import Ledger
from fleetspec.scheduler.state.meter import Meter
from fleetspec.scheduler.state.rows import CheckpointRow, InstanceRow, ProblemKind, instance_name
from fleetspec.scheduler.stores.client import Stores
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.refusal import Refused
from fleetspec.scheduler.system.release import PROBE_TENANT, Agent, Release
from fleetspec.scheduler.system.storage import Storage, new_id
from fleetspec.scheduler.vm.vmm import Firecracker, Vmm

log = logging.getLogger(__name__)

_MIB = 2**20
_UNLIMITED = TenantConfig()
BARS: dict[transit.Standing, str] = {
    "lost": "this host was declared lost, so it runs no agent; to use it again, set its "
    "`state: active` and apply",
    "unsure": "this host has not reached the bucket since it booted, so it cannot tell whether it "
    "was declared lost, and runs no agent; mend the store, or vouch for it with `fleetspec apply`",
}


def home_of(row: InstanceRow, release: Release) -> Agent | None:
    """The agent under which a release declares an instance."""
    agent = release.agents.get((row.tenant, row.agent))
    is_copy = row.forked_from or row.scratch
    return (
        agent if agent and (is_copy or agent.config.declares(row.key, release.host.host)) else None
    )


class Host:
    def __init__(
        self,
        release: Release,
        runtime: str,
        vmm: Callable[[Storage], Vmm] = Firecracker,
        current: Path = Path(layout.CURRENT),
    ) -> None:
        self.current = current
        self.runtime = runtime
        self.storage = Storage(release.host.storage)
        self.database = Database(self.storage.database)
        self.ledger = Ledger(self.storage.ledger)
        self.meter = Meter.open(self.storage.meter)
        self.digests = Remembered(self.storage.root)
        self.spares = Spares(self.storage)
        self.vmm = vmm(self.storage)
        self.platform = self.vmm.platform
        self.slots = Slots(os.cpu_count() or 1)
        self.pseudonyms = Pseudonyms(
            self.database, lambda: self.release, lambda: (i.row for i in self.in_hand.values())
        )
        self.alerts = Alerts(self.pseudonyms)
        self.stores = Stores(self._store_clients)
        # Each is entered before a new release is served, and may refuse it; it is left after.
        self.followers: list[Callable[[Release], contextlib.AbstractContextManager[None]]] = []
        self.greeters: list[Callable[[Instance, Run], None]] = []  # of each VM, before it runs
        self.handovers = Handovers(self.storage.root / "handovers.json")
        self.held_units: dict[str, asyncio.Event] = {}  # for a move, until the event
        self.backup: Offsite | None = None
        self.standing: transit.Standing = "member"
        self.stopping = False
        self.closed_until = 0.0  # no VM starts before this, by the monotonic clock
        self.reloading = asyncio.Lock()
        self.renaming = asyncio.Lock()
        self.baking: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        # A sleeping instance is only a row: its object goes when nothing refers to it.
        self.in_hand: weakref.WeakValueDictionary[str, Instance] = weakref.WeakValueDictionary()
        self.misfits: set[str] = set()  # ids that the release dropped, or that have an older key
        self._tasks: set[asyncio.Task[Any]] = set()
        self._probe_keys = Keyring([os.urandom(32).hex().encode()])
        self.serve(release)

    def serve(self, release: Release) -> None:
        self.as_applied, self.release = release, self.handovers.over(release)
        self.keyrings = {name: Keyring(tenant.keys) for name, tenant in release.tenants.items()}
        self.keyrings[PROBE_TENANT] = self._probe_keys

    def hand_over(self, owners: Mapping[str, str]) -> None:
        self.handovers.commit({**self.handovers.owners, **owners})
        self.release = self.handovers.over(self.as_applied)

    def owns(self, unit: str) -> bool:
        tenant, name, key = [*unit.split("/"), "", ""][:3]
        agent, here = self.release.agents.get((tenant, name)), self.release.host.host
        return agent is not None and agent.config.route(here).owners.get(key) == here

    def unit_of(self, row: InstanceRow) -> str | None:
        while row.forked_from and (parent := self.database.instance(row.forked_from)):
            row = parent
        agent = self.release.agents.get((row.tenant, row.agent))
        return agent.config.unit(row.key) if agent else None

    def take_standing(self, standing: transit.Standing) -> None:
        self.standing = standing
        self.stores.bar(BARS.get(standing))

    def require_standing(self) -> None:
        if self.standing != "member":
            raise Refused("unavailable", BARS[self.standing])

    def spawn(
        self, work: Coroutine[Any, Any, object], context: contextvars.Context | None = None
    ) -> asyncio.Task[Any]:
        """Run in the background, by default on the scheduler's own account."""
        task = asyncio.create_task(work, context=context or contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._finish)
        return task

    def declared(self, row: InstanceRow) -> Agent | None:
        if row.tenant == PROBE_TENANT:
            return self.release.probe
        return home_of(row, self.release)

    def agent(self, row: InstanceRow) -> Agent:
        if agent := self.declared(row):
            return agent
        raise Refused(
            "conflict",
            f"{row.name} is no longer in the spec; put it back to use its state, "
            "or remove it with `fleetspec apply --allow-destroy`",
        )

    def destinations(self, row: InstanceRow) -> tuple[str, ...]:
        """Where an instance may connect to today, in the form of `egress`."""
        agent = self.declared(row)
        if agent is None:
            return ()
        egress = () if row.reason == "drill" or row.sandboxed else agent.config.egress
        return (*egress, *places.destinations(agent, row))

    def checkpoints_in_use(self, row: InstanceRow) -> set[str | None]:
        return row.checkpoints_in_use | {a.checkpoint for a in self.ledger.open_of(row.id)}

    def vault(self, instance: Instance, keyring: Keyring | None = None) -> Vault:
        row = instance.row
        if row.tenant not in self.keyrings:
            self.agent(row)
        keyring = keyring or self.keyrings[row.tenant]
        return Vault(instance.directory, self.release.host.fleet, row.tenant, keyring)

    def boot(self, row: InstanceRow) -> Boot:
        """What it should run: the spec's, unless it has tried that and gone back."""
        wanted = self.agent(row).config.boot
        return row.boot if row.boot and row.rejected == wanted else wanted

    def tenant(self, name: str) -> TenantConfig:
        return self.release.host.tenants.get(name, _UNLIMITED)

    async def route(self, tenant: str, agent: str, key: str) -> Instance:
        """The instance that an application's request is for."""
        self.require_standing()
        instance = await self._find(tenant, agent, key, new_user=True)
        declared = self.declared(instance.row)
        if declared is None:
            raise self._not_here(tenant, agent, key)
        if declared.config.per_user and instance.row.forked_from:
            # Otherwise a user could pick a fork's key, and be given another user's memory.
            raise Refused("conflict", "this key names a copy that only operators may call")
        return instance

    async def find(self, name: str, *, new_user: bool = False) -> Instance:
        """`new_user` accepts a per-user instance that does not exist yet."""
        tenant, _, rest = name.partition("/")
        agent, _, key = rest.partition("/")
        return await self._find(tenant, agent, key, new_user=new_user)

    async def find_by_name_or_id(self, name: str) -> Instance:
        """Also takes TENANT/AGENT/ID. It is not for a user's key, which could be another's id."""
        try:
            return await self.find(name)
        except Refused:
            row = self.database.instance(name.rpartition("/")[2])
            if row is None or name != instance_name(row.tenant, row.agent, row.id):
                raise
            return self.take(row)

    async def _find(self, tenant: str, name: str, key: str, *, new_user: bool) -> Instance:
        if key and (why := users.why_not_a_key(key)):
            raise Refused("invalid", why)
        if self.held_units and (known := self.release.agents.get((tenant, name))):
            while ended := self.held_units.get(known.config.unit(key)):
                await ended.wait()
        # Halfway through a rename, either name would look like an instance that never ran.
        async with self.renaming:
            if row := self.database.named(tenant, name, key):
                if row.scratch:
                    raise Refused("unavailable", f"{row.name} is not ready; try again")
                return self.take(row)
            agent = self.release.agents.get((tenant, name))
            if agent is None or not agent.config.declares(key, self.release.host.host):
                raise self._not_here(tenant, name, key)
            for instance in self.in_hand.values():
                row = instance.row
                if not instance.erased and (row.key, row.agent, row.tenant) == (key, name, tenant):
                    return instance
            if agent.config.per_user and not new_user:
                raise self._not_here(tenant, name, key)
            return self.conceive(tenant, name, key)

    def _not_here(self, tenant: str, name: str, key: str) -> Refused:
        agent, shown = self.release.agents.get((tenant, name)), instance_name(tenant, name, key)
        route = self.release.host.routes.get(f"{tenant}/{name}")
        owner = agent and (agent.config.owner(key) or self.handovers.owners.get(shown))
        owner = owner or (route.owner(key) if route and route.per_user <= bool(key) else None)
        if owner and owner != self.release.host.host:
            return Refused("misdirected", f"{shown!r} belongs on the host {owner}", owner=owner)
        advice = "see `fleetspec agent list`"
        if layout.could_be_instance_id(key):
            advice = "if that is an id, `fleetspec audit --instance` with it shows the name"
        return Refused("unknown", f"there is no instance {shown!r} here; {advice}")

    def take(self, row: InstanceRow) -> Instance:
        instance = self.in_hand.get(row.id)
        if instance is None:
            # The caller's row may have been read before the last change.
            current = self.database.instance(row.id)
            instance = Instance(current or row, self.storage.instances / row.id, stored=True)
            instance.erased = current is None
            self.in_hand[row.id] = instance
        return instance

    def conceive(self, tenant: str, agent: str, key: str, **fields: Any) -> Instance:
        now = time.time()
        row = InstanceRow(
            id=new_id(),
            tenant=tenant,
            agent=agent,
            key=key,
            uid=0,  # until it is stored: a request that is refused must not use one up
            tenant_key="",
            created=now,
            since=now,
            **fields,
        )
        instance = self.in_hand[row.id] = Instance(
            row, self.storage.instances / row.id, stored=False
        )
        return instance

    async def store(self, instance: Instance) -> None:
        """Give a new instance its directory, its key and its row."""
        keyring = self.keyrings[instance.row.tenant]
        try:
            await asyncio.to_thread(self.vault(instance, keyring).create)
            await self.commit(instance, tenant_key=keyring.newest.id, uid=self.database.new_uid())
        except BaseException:
            self.storage.discard(instance.directory)
            raise
        instance.stored = True

    async def commit(self, instance: Instance, *also: CheckpointRow, **changes: object) -> None:
        if "state" in changes:
            changes["since"] = time.time()
        row = msgspec.structs.replace(instance.row, used=instance.used, **changes)
        await self.database.save(row, *also)
        instance.row = row
        self.copy_row(instance)

    def copy_row(self, instance: Instance) -> None:
        """With this copy and the manifests, a lost database can be rebuilt."""
        with contextlib.suppress(OSError):
            content = msgspec.json.encode(instance.row)
            files.replace(instance.directory / ROW_FILE, content, durable=False)

    async def note(self, instance: Instance, **changes: object) -> None:
        """Commit what is true whether or not a full disk lets it be written down."""
        if instance.stored:
            try:
                return await self.commit(instance, **changes)
            except Refused as error:
                log.error("%s: %s", instance.row.name, error)
        instance.row = msgspec.structs.replace(instance.row, **changes)
        return None

    async def set_problem(self, instance: Instance, kind: ProblemKind, text: str | None) -> None:
        if instance.row.problems.get(kind) != text:
            others = {k: v for k, v in instance.row.problems.items() if k != kind}
            await self.note(instance, problems={**others, kind: text} if text else others)

    @contextlib.asynccontextmanager
    async def saving(self, instance: Instance) -> AsyncIterator[None]:
        """A slot for heavy writes, then the instance's lock."""
        while instance.is_changing:
            await instance.next_change()
        async with self.slots.save(instance.row.tenant), instance.changing():
            yield

    def reserve(self) -> int:
        config = self.release.host
        return max(
            config.reserve_bytes, int(self.storage.free_and_total()[1] * config.reserve_fraction)
        )

    def require_space(self, what: str, needed: int) -> None:
        free = self.storage.free_and_total()[0]
        if free < needed:
            raise Refused(
                "unavailable",
                f"{self.storage.root} has {free // _MIB} MiB free, and {what} needs "
                f"{needed // _MIB} MiB; free some space or grow the volume",
            )

    def _store_clients(self) -> list[Path]:
        """A release without groups names none, and may still have an erasure to finish."""
        wanted = self.release.host.artifacts.stores or "stores-*"
        pattern = layout.libraries_artifact(wanted, "{}.{}".format(*sys.version_info))
        return sorted(self.storage.artifacts.glob(pattern))[:1]

    def _finish(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            expected = isinstance(error, Refused | OSError)
            log.error("%s", error, exc_info=None if expected else error)
