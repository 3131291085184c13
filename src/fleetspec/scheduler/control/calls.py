"""One method for each call in contract/control.py.

A call imports the packages outside the core that it needs, so that other hosts never load them.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from fleetspec.contract import actions, bench, control, guest, tryout
from fleetspec.contract.metering import (
    ActivityPage,
    ActivityQuery,
    HostSpending,
    HostUse,
    Period,
    SpendingQuery,
)
from fleetspec.contract.releases import SideReport
from fleetspec.contract.store_search import Ids, Search
from fleetspec.scheduler.control import accounts, crash_reports, reports
from fleetspec.scheduler.controllers import reload
from fleetspec.scheduler.lifecycle import (
    activity,
    checkpoints,
    displacement,
    reconciliation,
    shutdown,
    verification,
)
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.rows import snapshot_info
from fleetspec.scheduler.system.errors import OperationError, harmless

if TYPE_CHECKING:
    from fleetspec.scheduler.actions.approvers import Signatures
    from fleetspec.scheduler.backup.service import Backup
    from fleetspec.scheduler.control.migration_calls import MigrationCalls
    from fleetspec.scheduler.failover.service import Failover
    from fleetspec.scheduler.groups.cuts import Cuts
    from fleetspec.scheduler.write_log.point_in_time import Route

_LONGEST_EXEC = 3600
_MOST_EVENTS = 100_000


class Calls:
    def __init__(
        self, manager: InstanceManager, load: Callable[[], Backup], current: Path, runtime: str
    ) -> None:
        """`load` connects the packages that moves and backups need, and returns the backup."""
        self._manager, self._load = manager, load
        self._current, self._runtime = current, runtime
        self._find = manager.registry.find
        self.failover: Failover | None = None
        self.require_ingress: Callable[[], Awaitable[None]] | None = None

    def __getattr__(self, name: str) -> Callable[[Any], Awaitable[Any]]:
        """The calls that are not defined here are those for moves and backups."""

        async def call(request: Any) -> Any:
            reply = await getattr(self._transit, name)(request)
            return control.Nothing() if reply is None else reply

        return call

    @functools.cached_property
    def _transit(self) -> MigrationCalls:
        from fleetspec.scheduler.control.migration_calls import MigrationCalls

        return MigrationCalls(self._manager, self._load(), lambda: self.failover)

    @functools.cached_property
    def _cuts(self) -> Cuts:
        from fleetspec.scheduler.groups.cuts import Cuts

        return Cuts(self._manager)

    @functools.cached_property
    def _signatures(self) -> Signatures:
        from fleetspec.scheduler.actions.approvers import Signatures

        return Signatures(self._manager)

    async def health(self, _: control.Nothing) -> control.Health:
        return reports.health(self._manager, self._runtime)

    async def reload(self, _: control.Nothing) -> control.Health:
        if "_transit" in vars(self):
            await self._transit.departures.unlock()  # Any migration lock is an earlier apply's.
        await reload.reload(self._manager, self._current)
        return reports.health(self._manager, self._runtime)

    async def check_ingress(self, _: control.Nothing) -> control.Nothing:
        if self.require_ingress and self._manager.release.host.ingress:
            await self.require_ingress()
        return control.Nothing()

    async def probe(self, _: control.Nothing) -> control.Probed:
        from fleetspec.scheduler.inspection import probe

        return await probe.probe(self._manager)

    async def try_out(self, request: tryout.Tryout) -> tryout.TriedOut:
        from fleetspec.scheduler.inspection import tryouts

        agent = await tryouts.candidate(self._manager, self._current, request)
        if request.staged and agent.config.group:
            self._load()  # The release that is being served may have no use for groups.
        return await tryouts.try_out(self._manager, agent)

    async def bench(self, request: bench.Request) -> bench.Figures:
        from fleetspec.scheduler.inspection.bench import measure

        return await measure(self._manager, request)

    async def sides(self, _: control.Nothing) -> list[SideReport]:
        return reports.sides(self._manager, self._manager.release.agents.values())

    async def close(self, request: control.Close) -> dict[str, str]:
        return await shutdown.for_reboot(self._manager, force=request.force)

    async def status(self, _: control.Nothing) -> control.HostStatus:
        status = reports.status(self._manager, self._runtime)
        return crash_reports.with_output(self._manager, status)

    async def audit(self, query: control.AuditQuery) -> list[control.AuditEvent]:
        if not 1 <= query.limit <= _MOST_EVENTS:
            raise OperationError("invalid", f"--limit must be from 1 to {_MOST_EVENTS}")
        await self._manager.database.settled()
        return self._manager.database.events(query)

    async def use(self, period: Period) -> HostUse:
        return await accounts.use(self._manager, period)

    async def activity(self, query: ActivityQuery) -> ActivityPage:
        return await self._manager.metering.meter.activity(query)

    async def spending(self, query: SpendingQuery) -> HostSpending:
        from fleetspec.scheduler.control import spending

        return await spending.report(self._manager, query)

    async def search(self, wanted: control.Search) -> list[control.InstanceInfo]:
        from fleetspec.scheduler.control import search

        return await search.page(self._manager, wanted)

    async def instances(self, _: control.Nothing) -> list[control.InstanceInfo]:
        return [info async for page in reports.instances(self._manager) for info in page]

    async def instance(self, target: control.Target) -> control.InstanceInfo:
        instance = await self._manager.registry.find_by_name_or_id(target.instance)
        return reports.instance(self._manager, instance.row)

    async def stranded(self, _: control.Nothing) -> dict[str, str]:
        return await reports.stranded(self._manager)

    async def sleep(self, target: control.Target) -> control.InstanceInfo:
        instance = await self._find(target.instance)
        await self._manager.sleep(instance)
        return reports.instance(self._manager, instance.row)

    async def wake(self, wake: control.Wake) -> control.InstanceInfo:
        instance = await self._find(wake.instance, new_user=True)
        if wake.cold:
            await self._manager.cold_start(instance)
        async with self._manager.lease(instance, as_use=not wake.cold):
            return reports.instance(self._manager, instance.row)

    async def exec(self, request: control.Exec) -> control.ExecResult:
        if not request.command or not 0 < request.timeout <= _LONGEST_EXEC:
            message = f"give a command, and a timeout of up to {_LONGEST_EXEC} s"
            raise OperationError("invalid", message)
        manager, instance = self._manager, await self._find(request.instance)
        with displacement.inspecting(instance):
            async with (
                manager.lease(instance, to_inspect=True) as vm,
                manager.audit.operation(instance, "exec") as entry,
            ):
                result = await vm.link.call(guest.EXEC, request, request.timeout + 30)
                # Only the program is audited, since its arguments may hold a secret.
                entry.detail = f"{harmless(request.command[0], 200)}: status {result.status}"
                return result

    async def logs(self, query: control.LogQuery) -> control.Logs:
        instance = await self._manager.registry.find_by_name_or_id(query.instance)
        await activity.collect_log(self._manager, instance)
        return instance.log.read(query.after)

    async def fork(self, fork: control.Fork) -> list[control.InstanceInfo]:
        forks = await self._manager.fork(await self._find(fork.instance), fork.count)
        return [reports.instance(self._manager, copy.row) for copy in forks]

    async def erasure(self, target: control.Target) -> control.Erased:
        instance = await self._find(target.instance)
        instance.refuse_if_protected()
        return await self._manager.erase(instance)

    async def quarantine(self, request: control.Quarantine) -> control.InstanceInfo:
        instance = await self._find(request.instance)
        if request.release:
            await self._manager.lift_quarantine(instance)
        else:
            await self._manager.quarantine(instance)
        return reports.instance(self._manager, instance.row)

    async def snapshots(self, target: control.Target) -> list[control.SnapshotInfo]:
        return reports.snapshots(self._manager, await self._find(target.instance))

    async def show(self, target: control.SnapshotTarget) -> control.SnapshotDetail:
        manager, instance = self._manager, await self._find(target.instance)
        if target.snapshot and target.snapshot == instance.row.sleep:
            manifest = instance.vault().read_manifest(target.snapshot)
            info = snapshot_info(manifest)
        else:
            info = checkpoints.find(manager, instance, target.snapshot).info
            manifest = instance.vault().read_manifest(info.id)
        return control.SnapshotDetail(
            info=info,
            manifest=msgspec.to_builtins(manifest),
            memory_refused=verification.refused_memory(manager, instance, manifest),
        )

    async def checkpoint(self, target: control.SnapshotTarget) -> control.SnapshotInfo:
        instance = await self._find(target.instance)
        return snapshot_info(await self._manager.checkpoint(instance, "asked", target.snapshot))

    async def plan_replay(self, point: control.PointInTime) -> control.Replay:
        route = await self._route(await self._find(point.instance), point, point.to)
        return control.Replay(snapshot=route.checkpoint, entries=route.entries)

    async def restore(self, request: control.Restore) -> control.Restored:
        manager, instance = self._manager, await self._find(request.instance)
        route = None if request.to is None else await self._route(instance, request, request.to)
        info = checkpoints.find(
            manager, instance, route.checkpoint if route else request.snapshot
        ).info
        if info.cut and not request.alone:
            raise OperationError(
                "conflict",
                f"{info.id} is of a cut of {', '.join(info.cut.members)}; restore them all "
                f"with `fleetspec snapshot restore {instance.row.name} {info.id}`, or add --alone",
            )
        done = await manager.restore(
            instance,
            info.id,
            partial=request.partial,
            allow_disk_only=request.allow_disk_only,
            replay_to=route.to if route else None,
        )
        return self._restored(instance, *done)

    async def cut(self, step: control.CutStep) -> control.CutProgress:
        session = await self._cuts.advance(step)
        return control.CutProgress(
            reached=session.barrier.reached,
            done=session.ended,
            checkpoints=tuple(map(snapshot_info, session.checkpoints)),
            restored=tuple(self._restored(*done) for done in session.restored),
        )

    async def abandon(self, cut: control.Cut) -> control.Nothing:
        self._cuts.abandon(cut)
        return control.Nothing()

    async def diff(self, request: control.Compare) -> control.Diff:
        from fleetspec.scheduler.inspection import diffs

        return await diffs.compare(self._manager, await self._find(request.instance), request)

    async def accept(self, target: control.Target) -> control.Accepted:
        from fleetspec.scheduler.groups import coherence

        instance = await self._find(target.instance)
        async with self._manager.lock(instance) as locked:
            changes = await coherence.accept(self._manager, locked)
        reconciliation.refresh(self._manager, instance)
        return control.Accepted(instance=instance.row.name, changes=tuple(changes))

    async def search_stores(self, _: control.Nothing) -> Search:
        from fleetspec.scheduler.groups import store_search

        return await store_search.search(self._manager)

    async def held(self, request: Ids) -> list[str]:
        from fleetspec.scheduler.groups import store_search

        return list(await store_search.held(self._manager, request.ids))

    async def prune_stores(self, request: Ids) -> control.Erased:
        from fleetspec.scheduler.groups import store_search

        return await store_search.erase(self._manager, set(request.ids))

    async def verify(self, target: control.SnapshotTarget) -> list[control.Verified]:
        manager, instance = self._manager, await self._find(target.instance)
        async with (
            manager.lock_to_save(instance),
            manager.audit.operation(instance, "verify") as entry,
        ):
            asleep = [instance.row.sleep] if instance.row.sleep else []
            if target.snapshot is None:
                ids = [c.info.id for c in manager.database.checkpoints(instance.row.id)] + asleep
            elif target.snapshot in asleep:
                ids = asleep
            else:
                ids = [checkpoints.find(manager, instance, target.snapshot).info.id]
            results = await asyncio.to_thread(verification.examine, manager, instance, ids)
            damaged = [result.snapshot for result in results if result.problem]
            summary = f"{len(results) - len(damaged)} of {len(results)} sound"
            entry.detail = " ".join([summary, *damaged])
            entry.outcome = "failed" if damaged else "ok"
        return results

    async def pin(self, pin: control.Pin) -> control.SnapshotInfo:
        instance = await self._find(pin.instance)
        async with self._manager.lock(instance, fetch=False) as locked:
            return await checkpoints.pin(self._manager, locked, pin.snapshot, pinned=pin.pinned)

    async def drill(self, target: control.SnapshotTarget) -> control.DrillResult:
        from fleetspec.scheduler.inspection import drills

        return await drills.drill(self._manager, await self._find(target.instance), target.snapshot)

    async def approver(self, signed: actions.Signed) -> list[actions.Shown]:
        from fleetspec.scheduler.actions import decisions

        return await decisions.hear(self._manager, *await self._signatures.open(signed))

    async def resolve(self, resolution: actions.Resolution) -> actions.Shown:
        from fleetspec.scheduler.actions import decisions

        return await decisions.resolve(self._manager, resolution)

    async def actions(self, query: actions.Query) -> list[actions.Shown]:
        from fleetspec.scheduler.actions import decisions

        return decisions.search(self._manager, query)

    async def _route(self, instance: Instance, target: control.SnapshotTarget, to: float) -> Route:
        from fleetspec.scheduler.write_log import point_in_time

        return await point_in_time.find(self._manager, instance, to, target.snapshot)

    def _restored(
        self, instance: Instance, snapshot: str, undo: str | None, unreplayed: int
    ) -> control.Restored:
        info = reports.instance(self._manager, instance.row)
        return control.Restored(instance=info, snapshot=snapshot, undo=undo, unreplayed=unreplayed)
