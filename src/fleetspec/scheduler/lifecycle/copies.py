"""Instances made from a checkpoint: forks, which stay, and drills, which do not."""

import asyncio
import contextlib
import dataclasses
import os
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from fleetspec.contract.control import MAX_FORKS, DrillResult
from fleetspec.contract.guest import Reason
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.lifecycle import (
    checking,
    checkpoints,
    disks,
    erasing,
    journal,
    loading,
    room,
    usage,
    waking,
)
from fleetspec.scheduler.lifecycle.groups import coherence, layers, lending, switching
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.state.rows import GroupState
from fleetspec.scheduler.system.refusal import Refused, describe, harmless
from fleetspec.scheduler.system.storage import new_id
from fleetspec.scheduler.vm import api

_DISK = "disk"


class _Origin(NamedTuple):
    """A checkpoint, unsealed for copies to start from."""

    manifest: Manifest
    disk: Path
    captures: dict[str, Path]
    source: loading.Source | None = None


async def fork(
    host: Host, parent: Instance, count: int, *, sandbox: bool = False
) -> list[Instance]:
    """All or none. Takes the parent's lock itself, and only while it is captured."""
    if not 1 <= count <= MAX_FORKS:
        raise Refused("invalid", f"--count must be from 1 to {MAX_FORKS}, not {count}")
    async with journal.audited(host, parent, "fork") as entry:
        host.require_space("a new instance (`storage.reserve`)", host.reserve())
        usage.require_growth(host, parent.row.tenant, count)
        with host.storage.borrowed() as scratch:
            async with host.saving(parent):
                parent.refuse_if_quarantined()
                if parent.row.state in ("new", "stopped"):
                    waking.require_coherent(parent, await waking.bring_up(host, parent))
                saved = await checkpoints.create(host, parent, "fork", keep_disk=scratch / _DISK)
                origin = await asyncio.to_thread(_unpack, host, parent, saved.id, scratch)
                # Unlike a drill, a fork may be refused for memory that cannot run here.
                waking.must_cold_start(host, parent, origin.manifest)
                await lending.revoke_credentials(host, parent, origin.manifest)
            forks = [
                _conceive(host, parent, origin.manifest, "fork", sandbox=sandbox)
                for _ in range(count)
            ]
            try:
                starts = (_start(host, copy, "fork", origin) for copy in forks)
                for failure in await asyncio.gather(*starts, return_exceptions=True):
                    if failure is not None:
                        raise failure
                await _publish(host, parent, forks)
            except BaseException:
                await _erase(host, forks)
                raise
        entry.detail = " ".join(copy.row.name for copy in forks)
    return forks


async def drill(host: Host, instance: Instance, wanted: str | None) -> DrillResult:
    """Restore into a sandbox and throw it away. Takes the lock itself, and wakes nothing."""
    snapshot = checkpoints.find(host, instance, wanted).info.id
    async with journal.audited(host, instance, "drill") as entry:
        host.require_space("a drill", host.reserve())
        booted, failure = await _try_out(host, instance, snapshot)
        detail = failure or checking.untested_memory(host, instance, snapshot)
        result = DrillResult(
            snapshot=snapshot, at=time.time(), booted=booted, coherent=not failure, detail=detail
        )
        entry.detail = f"{snapshot}: {detail or 'booted and coherent'}"
        entry.outcome = "failed" if failure else "ok"
    problem = f"the drill of {snapshot} failed: {failure}" if failure else None
    if problem:
        host.spawn(host.alerts.send(host.release, "drill failed", instance.row.name, problem))
    async with instance.changing():
        still_kept = (
            c for c in host.database.checkpoints(instance.row.id) if c.info.id == snapshot
        )
        marked = [checkpoints.with_info(checkpoint, drill=result) for checkpoint in still_kept]
        await host.commit(instance, *marked, drill=result)
        await host.set_problem(instance, "drill", problem)
    return result


async def _try_out(host: Host, instance: Instance, snapshot: str) -> tuple[bool, str]:
    """Whether it booted, and why it is not coherent."""
    sandboxes: list[Instance] = []
    with host.storage.borrowed() as scratch:
        try:
            async with host.saving(instance):
                origin = await asyncio.to_thread(_unpack, host, instance, snapshot, scratch)
            sandboxes.append(_conceive(host, instance, origin.manifest, "drill"))
            async with lending.proxies(host, sandboxes[0]):
                await _start(host, sandboxes[0], "drill", origin)
            problem = sandboxes[0].row.problems.get("wake")
            return True, problem or await _misfit(host, sandboxes[0], origin.manifest)
        except (Refused, OSError) as error:
            booted = any(sandbox.run and sandbox.run.booted for sandbox in sandboxes)
            return (
                booted,
                f"{'booted but not coherent' if booted else 'not booted'}: {describe(error)}",
            )
        finally:
            await _erase(host, sandboxes)


async def _misfit(host: Host, sandbox: Instance, manifest: Manifest) -> str:
    """What would stop a real restore, or hold the instance after it."""
    agent = host.agent(sandbox.row)
    found = switching.gaps(agent, sandbox.row, manifest)
    if agent.config.group:
        found += coherence.objections(sandbox, await coherence.look(host, sandbox))
    return f"booted but not coherent: {harmless('; '.join(found))}" if found else ""


def _unpack(host: Host, instance: Instance, snapshot: str, scratch: Path) -> _Origin:
    vault = host.vault(instance)
    manifest = checking.verified(host, instance, vault, snapshot)
    cold = checking.incompatibility(host, manifest) or manifest.template is None
    if not (scratch / _DISK).exists():
        vault.unseal_disk(manifest, scratch / _DISK)
    origin = _Origin(manifest, scratch / _DISK, layers.unseal(vault, manifest, scratch))
    if cold:
        return origin
    source = loading.from_snapshot(host, vault, manifest, scratch)
    return origin._replace(source=dataclasses.replace(source, fill=source.fill().copy))


def _conceive(
    host: Host, parent: Instance, manifest: Manifest, reason: Reason, *, sandbox: bool = False
) -> Instance:
    """Always in the parent's own tenant and agent. No request finds it while it is scratch."""
    row = parent.row
    return host.conceive(
        row.tenant,
        row.agent,
        f"{reason}-{new_id()[:8]}",
        scratch=True,
        reason=reason,
        forked_from=row.id,
        sandboxed=sandbox or row.sandboxed,
        group=row.group and GroupState(tolerated=row.group.tolerated),
        former_agents=row.former_agents,
        generation=manifest.generation,
    )


async def _start(host: Host, copy: Instance, reason: Reason, origin: _Origin) -> None:
    source = origin.source

    async def share(directory: Path) -> loading.Source:
        # One file, mapped privately by each: the pages that none has changed exist once.
        assert source is not None
        os.link(source.memory, directory / api.MEMORY)
        return dataclasses.replace(source, memory=directory / api.MEMORY)

    async with copy.changing(), room.claim(host, copy):
        await host.store(copy)
        await disks.give_disk(host, copy, origin.disk)
        await switching.seed(host, copy, origin.manifest, origin.captures)
        if reason == "fork":
            await coherence.adopt(host, copy, await coherence.check(host, copy))
        if source is None:
            await waking.cold_start(host, copy, reason)
        else:
            await loading.load(host, copy, reason, share)
            await waking.renew_copy(host, copy)


async def _publish(host: Host, parent: Instance, forks: list[Instance]) -> None:
    async with contextlib.AsyncExitStack() as locks:
        # The parent's lock too, so that an erasure either finds these forks or stops them.
        for instance in (parent, *forks):
            await locks.enter_async_context(instance.changing())
        for copy in forks:
            if problem := copy.row.problems.get("wake"):
                raise Refused("failed", f"no fork was kept, because one was {problem}")
        rows = [msgspec.structs.replace(copy.row, scratch=False) for copy in forks]
        await host.database.save(*rows)
        for copy, row in zip(forks, rows, strict=True):
            copy.row = row
            host.copy_row(copy)


async def _erase(host: Host, copies: list[Instance]) -> None:
    for copy in copies:
        async with copy.changing():
            await erasing.erase(host, copy)
