"""One method for each call in contract/control.py."""

import asyncio
import contextlib

import msgspec

from fleetspec.contract import actions, control, guest, tryout
from fleetspec.contract.metering import ActivityPage, ActivityQuery, HostUse, Period
from fleetspec.scheduler.actions import approvers, deciding
from fleetspec.scheduler.backup.service import Backup
from fleetspec.scheduler.control import reports
from fleetspec.scheduler.control.transit import TransitCalls
from fleetspec.scheduler.lifecycle import (
    accounts,
    checking,
    checkpoints,
    closing,
    copies,
    displacement,
    erasing,
    journal,
    probing,
    quarantine,
    reconciling,
    restoring,
    sleeping,
    tryouts,
    waking,
    watching,
)
from fleetspec.scheduler.lifecycle.groups import coherence, comparing
from fleetspec.scheduler.lifecycle.groups.cuts import Cuts
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.state.rows import snapshot_info
from fleetspec.scheduler.system.refusal import Refused, harmless

_LONGEST_EXEC = 3600
_MOST_EVENTS = 100_000


class Calls(TransitCalls):
    def __init__(self, host: Host, backup: Backup) -> None:
        super().__init__(host, backup)
        self._cuts = Cuts(host)
        self._signatures = approvers.Signatures(host)

    async def health(self, _: control.Nothing) -> control.Health:
        return reports.health(self._host)

    async def reload(self, _: control.Nothing) -> control.Health:
        await self._departures.let_go()  # any hold is an earlier apply's
        await reconciling.reload(self._host)
        return reports.health(self._host)

    async def probe(self, _: control.Nothing) -> control.Probed:
        return await probing.probe(self._host)

    async def try_out(self, request: tryout.Tryout) -> tryout.TriedOut:
        return await tryouts.try_out(self._host, request)

    async def close(self, request: control.Close) -> dict[str, str]:
        return await closing.for_reboot(self._host, force=request.force)

    async def status(self, _: control.Nothing) -> control.HostStatus:
        return reports.status(self._host)

    async def audit(self, query: control.AuditQuery) -> list[control.AuditEvent]:
        if not 1 <= query.limit <= _MOST_EVENTS:
            raise Refused("invalid", f"--limit must be from 1 to {_MOST_EVENTS}")
        await self._host.database.settled()
        return self._host.database.events(query)

    async def use(self, period: Period) -> HostUse:
        return await accounts.use(self._host, period)

    async def activity(self, query: ActivityQuery) -> ActivityPage:
        return await self._host.meter.activity(query)

    async def instances(self, _: control.Nothing) -> list[control.InstanceInfo]:
        return await reports.instances(self._host)

    async def instance(self, target: control.Target) -> control.InstanceInfo:
        return reports.instance(self._host, (await self._host.find(target.instance)).row)

    async def sleep(self, target: control.Target) -> control.InstanceInfo:
        instance = await self._host.find(target.instance)
        await sleeping.on_request(self._host, instance)
        return reports.instance(self._host, instance.row)

    async def wake(self, wake: control.Wake) -> control.InstanceInfo:
        instance = await self._host.find(wake.instance, new_user=True)
        if wake.cold:
            async with instance.changing():
                await waking.bring_up(self._host, instance, cold=True)
        async with waking.admitted(self._host, instance, as_use=not wake.cold):
            return reports.instance(self._host, instance.row)

    async def exec(self, request: control.Exec) -> control.ExecResult:
        if not request.command or not 0 < request.timeout <= _LONGEST_EXEC:
            raise Refused("invalid", f"give a command, and a timeout of up to {_LONGEST_EXEC} s")
        host, instance = self._host, await self._host.find(request.instance)
        async with (
            displacement.inspecting(instance),
            waking.admitted(host, instance, to_inspect=True) as run,
            journal.audited(host, instance, "exec") as entry,
        ):
            result = await run.vm.link.call(guest.EXEC, request, request.timeout + 30)
            # Only the program: its arguments may hold a secret.
            entry.detail = f"{harmless(request.command[0], 200)}: status {result.status}"
            return result

    async def logs(self, target: control.Target) -> control.Logs:
        instance = await self._host.find_by_name_or_id(target.instance)
        if (run := instance.run) and run.booted and not run.held:
            with contextlib.suppress(Refused):
                await watching.observe(self._host, instance, run, 1.0)
        return control.Logs(text=instance.read_log())

    async def fork(self, fork: control.Fork) -> list[control.InstanceInfo]:
        forks = await copies.fork(self._host, await self._host.find(fork.instance), fork.count)
        return [reports.instance(self._host, copy.row) for copy in forks]

    async def erase(self, target: control.Target) -> list[str]:
        return list((await self.erasure(target)).names)

    async def erasure(self, target: control.Target) -> control.Erased:
        instance = await self._host.find(target.instance)
        agent = self._host.declared(instance.row)
        if agent and agent.config.protect and instance.row.key in agent.config.keys:
            message = f"{instance.row.name} has `protect: true`; remove that and apply first"
            raise Refused("conflict", message)
        async with instance.changing():
            return await erasing.erase_with_forks(self._host, instance)

    async def quarantine(self, request: control.Quarantine) -> control.InstanceInfo:
        instance = await self._host.find(request.instance)
        if request.release:
            async with instance.changing():
                await quarantine.end(self._host, instance)
        else:
            await quarantine.begin(self._host, instance)
        return reports.instance(self._host, instance.row)

    async def snapshots(self, target: control.Target) -> list[control.SnapshotInfo]:
        return reports.snapshots(self._host, await self._host.find(target.instance))

    async def show(self, target: control.SnapshotTarget) -> control.SnapshotDetail:
        host, instance = self._host, await self._host.find(target.instance)
        if target.snapshot and target.snapshot == instance.row.sleep:
            manifest = host.vault(instance).read_manifest(target.snapshot)
            info = snapshot_info(manifest)
        else:
            info = checkpoints.find(host, instance, target.snapshot).info
            manifest = host.vault(instance).read_manifest(info.id)
        return control.SnapshotDetail(
            info=info,
            manifest=msgspec.to_builtins(manifest),
            memory_refused=checking.refused_memory(host, instance, manifest),
        )

    async def checkpoint(self, target: control.SnapshotTarget) -> control.SnapshotInfo:
        instance = await self._host.find(target.instance)
        async with self._host.saving(instance):
            return snapshot_info(
                await checkpoints.create(self._host, instance, "asked", target.snapshot)
            )

    async def restore(self, request: control.Restore) -> control.Restored:
        host, instance = self._host, await self._host.find(request.instance)
        async with host.saving(instance):
            info = checkpoints.find(host, instance, request.snapshot).info
            if info.cut and not request.alone:
                raise Refused(
                    "conflict",
                    f"{info.id} is of a cut of {', '.join(info.cut.members)}; restore them all "
                    f"with `fleetspec snapshot restore {instance.row.name} {info.id}`, "
                    "or add --alone",
                )
            done = await restoring.restore(
                host,
                instance,
                info.id,
                partial=request.partial,
                allow_disk_only=request.allow_disk_only,
            )
        return self._restored(instance, *done)

    async def cut(self, step: control.CutStep) -> control.CutProgress:
        session = await self._cuts.advance(step)
        return control.CutProgress(
            reached=session.gates.reached,
            done=session.ended,
            checkpoints=tuple(map(snapshot_info, session.checkpoints)),
            restored=tuple(self._restored(*done) for done in session.restored),
        )

    async def abandon(self, cut: control.Cut) -> control.Nothing:
        self._cuts.abandon(cut)
        return control.Nothing()

    async def diff(self, request: control.Compare) -> control.Diff:
        return await comparing.compare(self._host, await self._host.find(request.instance), request)

    async def accept(self, target: control.Target) -> control.Accepted:
        instance = await self._host.find(target.instance)
        async with instance.changing():
            changes = await coherence.accept(self._host, instance)
        reconciling.refresh(self._host, instance)
        return control.Accepted(instance=instance.row.name, changes=tuple(changes))

    async def verify(self, target: control.SnapshotTarget) -> list[control.Verified]:
        host, instance = self._host, await self._host.find(target.instance)
        async with host.saving(instance), journal.audited(host, instance, "verify") as entry:
            asleep = [instance.row.sleep] if instance.row.sleep else []
            if target.snapshot is None:
                ids = [c.info.id for c in host.database.checkpoints(instance.row.id)] + asleep
            elif target.snapshot in asleep:
                ids = asleep
            else:
                ids = [checkpoints.find(host, instance, target.snapshot).info.id]
            results = await asyncio.to_thread(checking.examine, host, instance, ids)
            damaged = [result.snapshot for result in results if result.problem]
            entry.detail = " ".join(
                [f"{len(results) - len(damaged)} of {len(results)} sound", *damaged]
            )
            entry.outcome = "failed" if damaged else "ok"
        return results

    async def pin(self, pin: control.Pin) -> control.SnapshotInfo:
        instance = await self._host.find(pin.instance)
        async with instance.changing():
            return await checkpoints.pin(self._host, instance, pin.snapshot, pinned=pin.pinned)

    async def drill(self, target: control.SnapshotTarget) -> control.DrillResult:
        return await copies.drill(
            self._host, await self._host.find(target.instance), target.snapshot
        )

    async def approver(self, signed: actions.Signed) -> list[actions.Shown]:
        return await deciding.hear(self._host, *await self._signatures.open(signed))

    async def resolve(self, resolution: actions.Resolution) -> actions.Shown:
        return await deciding.resolve(self._host, resolution)

    async def actions(self, query: actions.Query) -> list[actions.Shown]:
        return deciding.search(self._host, query)

    def _restored(self, instance: Instance, snapshot: str, undo: str | None) -> control.Restored:
        info = reports.instance(self._host, instance.row)
        return control.Restored(instance=info, snapshot=snapshot, undo=undo)
