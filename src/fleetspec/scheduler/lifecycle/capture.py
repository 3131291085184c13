"""Stopping a VM at one moment, and saying what was saved."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Any

from fleetspec.contract import guest
from fleetspec.contract.control import Consistency
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.lifecycle import activation, agent_output
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run, Snapshot
from fleetspec.scheduler.snapshots.vault import Payloads
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.refusal import Refused

DRAIN_SECONDS = 10

_FREEZE_SECONDS = 180
# A suspect guest gets no warning, and no chance to run.
_UNASKED = guest.Frozen(quiesced=False, failure="stopped by a quarantine", monotonic=0, log="")


@dataclass(frozen=True)
class Capture:
    snapshot: Snapshot
    paused_at: float
    described: dict[str, Any]  # its part of a manifest


async def drain(instance: Instance, run: Run) -> None:
    """Hold new requests, and give the open ones a while to finish, or to wait on the gateway."""
    run.held = True
    deadline = time.monotonic() + DRAIN_SECONDS
    while instance.working_requests and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


async def capture(host: Host, instance: Instance, run: Run, *, last: bool = False) -> Capture:
    """Leaves the VM paused. The caller ends it or calls `go_on`, also after a failure."""
    described = await freeze(host, instance, run)
    if last:
        run.egress.hang_up()  # or the agent would wake to connections that are silently dead
    return await take(host, run, described)


async def freeze(
    host: Host, instance: Instance, run: Run, *, abruptly: bool = False
) -> dict[str, Any]:
    """The first half of `capture`: the agent stops, and its kernel runs on."""
    hooks = host.agent(instance.row).config.hooks
    run.held = True
    interrupted = instance.working_requests
    if instance.quarantined:
        frozen = _UNASKED
    else:
        request = guest.Freeze(quiesce=hooks.quiesce, abruptly=abruptly)
        frozen = await run.vm.link.call(guest.FREEZE, request, _FREEZE_SECONDS)
    instance.frozen_at = time.time()
    instance.append_log(frozen.log)
    failpoints.reach("capture.frozen")
    note = frozen.failure
    if note and frozen is not _UNASKED:
        note = agent_output.report(host, instance, note)
    if interrupted:
        note = note or f"{interrupted} requests were still open"
    consistency: Consistency = "application" if frozen.quiesced and not note else "crash"
    return {
        "consistency": consistency,
        "note": note,
        "template": run.pages.template,
        "guest_uptime": frozen.monotonic,
    }


async def take(host: Host, run: Run, described: dict[str, Any]) -> Capture:
    paused_at = time.monotonic()
    await run.vm.api.pause()
    failpoints.reach("capture.paused")
    snapshot = await run.snapshot(host.storage)
    failpoints.reach("capture.taken")
    return Capture(snapshot, paused_at, described)


async def go_on(host: Host, instance: Instance, run: Run) -> None:
    # A failure is on the instance as its problem, and the next request tries again.
    with contextlib.suppress(Refused):
        await activation.carry_on(host, instance, run)


def new_manifest(host: Host, instance: Instance, payloads: Payloads, **fields: Any) -> Manifest:
    row = instance.row
    known: dict[str, Any] = {
        "fleet": host.release.host.fleet,
        "tenant": row.tenant,
        "instance": row.id,
        "instance_name": row.name,
        "generation": row.generation,
        "parent": row.parent,
        "created": time.time(),
        "boot": row.boot,
        "artifacts": payloads.artifacts,
        "stored_bytes": payloads.stored_bytes,
    }
    return Manifest(**(known | fields))


def described_by(manifest: Manifest) -> dict[str, Any]:
    """What a copy of a snapshot's memory takes over from its manifest."""
    names = ("consistency", "template", "guest_uptime")
    note = agent_output.stored_note(manifest.note)
    return {"note": note, **{name: getattr(manifest, name) for name in names}}
