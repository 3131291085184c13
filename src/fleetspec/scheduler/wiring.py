"""Puts the scheduler's parts together, without the listeners and signals of its process.

Only the core is imported at the top. Any other package is loaded when the spec, the stored state
or a control call first needs it, and then stays. A late import reads the same code as an early
one: the launcher names artifacts that never change, and the garbage collector keeps them.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fleetspec.contract import risk, write_log
from fleetspec.scheduler.control.calls import Calls
from fleetspec.scheduler.controllers import startup
from fleetspec.scheduler.lifecycle import recovery
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.system import release
from fleetspec.scheduler.system.storage import Storage
from fleetspec.scheduler.vm.vmm import Firecracker, Vmm

if TYPE_CHECKING:
    from fleetspec.scheduler.backup.service import Backup
    from fleetspec.scheduler.gateway.server import Gateway

# These say that the host was declared lost, or that a bucket may still hold something to erase.
_BACKUP_STATE = ("standing.json", "backup.json", "buckets", "unerased")


class Scheduler:
    def __init__(
        self, current: Path, runtime: str, vmm: Callable[[Storage], Vmm] = Firecracker
    ) -> None:
        """`current` is the link to the release, which a reload reads again."""
        manager = self.manager = InstanceManager(release.load(current), vmm)
        self.calls = Calls(manager, self.load_for_moves, current, runtime)
        self.backup: Backup | None = None
        self.gateway: Gateway | None = None
        self._has_groups = self._has_actions = self._has_tracing = self._has_moves = False
        self._is_started = False
        self._loops: dict[str, Callable[[], Awaitable[None]]] = {}  # These wait for `start`.
        manager.hooks.vm_started.append(self._attach_services)
        manager.hooks.reload.append(self._load_for_reload)
        self._load_for_spec(manager.release)
        self._load_for_stored_state()

    async def start(self) -> None:
        """Adopt what an earlier scheduler left, and start the background loops."""
        manager = self.manager
        startup.watch_vms(manager)
        if self.backup and manager.registry.membership == "unsure":
            await self.backup.ask_standing()
        if self._has_actions:
            from fleetspec.scheduler.actions import monitor

            await monitor.recover(manager)
        await self.finish_moves()
        await recovery.recover(manager)
        if self.calls.failover and manager.registry.membership == "expired":
            await self.calls.failover.renew()
        startup.start_loops(manager)
        self._is_started = True
        self._supervise({})

    async def finish_moves(self) -> None:
        if self.manager.registry.handovers.owners or any(self.manager.storage.arriving.glob("*")):
            from fleetspec.scheduler.migration import destination, source

            self.load_for_moves()
            await source.finish(self.manager)
            await destination.finish(self.manager)

    def load_for_moves(self) -> Backup:
        """An instance from another host or a bucket may bring stores and open actions with it."""
        from fleetspec.scheduler.migration import completion

        self._load_groups()
        self._load_actions()
        if not self._has_moves:
            self._has_moves = True
            self._supervise(
                {"completion of moves": lambda: completion.finish_forever(self.manager)}
            )
        return self._load_backup()

    def _load_for_spec(self, spec: release.Release) -> None:
        if any(agent.config.group for agent in spec.agents.values()):
            self._load_groups()
        if any(agent.config.risk for agent in spec.agents.values()):
            self._load_gateway()
        if spec.host.backup:
            self._load_backup()
        if spec.host.failover:
            self._load_failover()
        if spec.host.tracing and not self._has_tracing:
            self._load_tracing()

    def _load_for_stored_state(self) -> None:
        storage, counts = self.manager.storage, self.manager.database.counts
        if counts.has_seen_group or storage.store_inventory.exists():
            self._load_groups()
        if self.manager.ledger.open or counts.waiting:
            self._load_actions()
        if any((storage.root / name).exists() for name in _BACKUP_STATE) or counts.cold:
            self._load_backup()
        if (storage.root / "failover.json").exists():
            self._load_failover()

    @contextlib.contextmanager
    def _load_for_reload(self, new: release.Release) -> Iterator[None]:
        """A package that this loads appends its own hook, which the same reload then enters."""
        self._load_for_spec(new)
        yield

    def _attach_services(self, instance: Instance, vm: RunningVm) -> None:
        """The guest's boot decides, since a sleeping guest may be older than the spec."""
        variables = instance.row.boot.env if instance.row.boot else {}
        if risk.GATEWAY_VARIABLE in variables:
            self._load_gateway().attach(instance, vm)
        if write_log.VARIABLE in variables:
            from fleetspec.scheduler.write_log.requests import LogRequests

            LogRequests(self.manager, instance, vm)

    def _load_groups(self) -> None:
        from fleetspec.scheduler.groups.hooks import Groups

        if not self._has_groups:
            self.manager.hooks.groups, self._has_groups = Groups(self.manager), True

    def _load_actions(self) -> None:
        from fleetspec.scheduler.actions import monitor

        if not self._has_actions:
            self._has_actions = True
            self._supervise({"action monitor": functools.partial(monitor.run, self.manager)})

    def _load_gateway(self) -> Gateway:
        from fleetspec.scheduler.gateway.server import Gateway

        self._load_actions()
        self.gateway = self.gateway or Gateway(self.manager)
        return self.gateway

    def _load_backup(self) -> Backup:
        from fleetspec.scheduler.backup.service import Backup

        if self.backup is None:
            backup = self.backup = Backup(self.manager)
            self._supervise(
                {"membership check": backup.watch_forever, "backup": backup.upload_forever}
            )
        return self.backup

    def _load_failover(self) -> None:
        from fleetspec.scheduler.failover.service import Failover

        if self.calls.failover is None:
            failover = self.calls.failover = Failover(self.manager, self.load_for_moves())
            self._supervise(
                {
                    "renewal of the host lease": failover.renew_forever,
                    "watch over peers": failover.watch_forever,
                    "check of the host lease": failover.enforce_forever,
                    "listing of instances taken over": failover.arrivals.list_forever,
                }
            )

    def _load_tracing(self) -> None:
        from fleetspec.scheduler.tracing import export, spans

        manager, self._has_tracing = self.manager, True
        exporter = export.Exporter(lambda: manager.release)
        manager.audit.tracer = spans.Tracer(exporter)
        manager.hooks.problems.append(exporter.problems)
        self._supervise({"export of traces": exporter.send_forever})

    def _supervise(self, loops: dict[str, Callable[[], Awaitable[None]]]) -> None:
        self._loops |= loops
        while self._is_started and self._loops:
            self.manager.tasks.supervise(*self._loops.popitem())
