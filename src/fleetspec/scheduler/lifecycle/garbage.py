"""Removes what nothing refers to. It runs after commits, and its failures block nothing."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fleetspec.contract import layout
from fleetspec.contract.host import AgentConfig, HostConfig
from fleetspec.scheduler.lifecycle import templates
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.snapshots.vault import PACKS, SNAPSHOTS
from fleetspec.scheduler.system import applying

DISK_PREFIX = "disk-"
ACTIONS = "actions"  # the directory of their sealed arguments and replies
PAYLOAD_DAYS = 30
SUPERSEDED_DAYS = 7  # for a returned host's copies of what was recovered elsewhere

# What is unused stays this long, because it is slow to make again and may be about to be used.
_GRACE = 86400


def sweep(host: Host, instance: Instance) -> None:
    """Within one instance's directory: spent, pruned and unfinished snapshots, and old disks."""
    row = instance.row
    checkpoints = host.database.checkpoints(row.id)
    needed = {row.disk, f"{SNAPSHOTS}/{row.sleep}"}
    for checkpoint in checkpoints:
        needed |= {f"{SNAPSHOTS}/{checkpoint.info.id}", *checkpoint.artifacts}
    with contextlib.suppress(OSError):
        present = [name for name in os.listdir(instance.directory) if name.startswith(DISK_PREFIX)]
        if row.disk not in present:
            present = []  # with its own disk missing, any other may be the only copy
        for part in (SNAPSHOTS, PACKS):
            present += [f"{part}/{name}" for name in os.listdir(instance.directory / part)]
        for name in set(present) - needed:
            host.storage.discard(instance.directory / name)


def drop_old_payloads(host: Host, instance: Instance) -> None:
    with contextlib.suppress(OSError):
        for path in (instance.directory / ACTIONS).iterdir():
            is_old = time.time() - path.stat().st_mtime > PAYLOAD_DAYS * 86400
            if is_old and path.stem not in host.ledger.open and not instance.quarantined:
                path.unlink()


def collect_shared(host: Host) -> None:
    """Templates and artifacts. Old Firecracker releases stay while any snapshot needs them."""
    for directory in host.storage.superseded.glob("*"):
        if time.time() - directory.stat().st_mtime > SUPERSEDED_DAYS * 86400:
            host.storage.discard(directory)
    if any(host.storage.arriving.glob("*")):
        return  # no row names their templates yet
    in_use: set[str | None] = set()
    needed: set[str] = set()
    for row in host.database.instances():
        checkpoints = host.database.checkpoints(row.id)
        in_use |= {row.template, *(c.template for c in checkpoints)}
        needed.update(*(c.prompts for c in checkpoints))
        needed.update(row.group.pins.artifacts if row.group else ())
        needed.add(row.boot.image if row.boot else "")
    for directory in host.storage.templates.iterdir():
        if directory.name not in in_use and time.time() - directory.stat().st_mtime > _GRACE:
            host.storage.discard(directory)
        elif directory.name in in_use or (directory / templates.RECORD).exists():
            # An unreadable record raises, since then nobody knows what may go.
            template = templates.read(directory)
            needed |= {template.firecracker, template.guest, template.image}
    if applying.holder() is not None:
        return  # it pushes artifacts before any release names them
    needed.update(_named_by_releases())
    needed.update(msgspec.structs.astuple(host.release.host.artifacts))
    for artifact in host.storage.artifacts.glob("[!.]*"):
        libraries = artifact.name.rpartition("-py")[0]
        unused = artifact.name not in needed and not (libraries and libraries in needed)
        if unused and time.time() - artifact.stat().st_ctime > _GRACE:
            host.storage.discard(artifact)


def _named_by_releases() -> Iterator[str]:
    for release in Path(layout.RELEASES).iterdir():
        config = msgspec.json.decode((release / layout.HOST_FILE).read_bytes(), type=HostConfig)
        yield from msgspec.structs.astuple(config.artifacts)
        for path in release.glob(f"{layout.agent_dir('*', '*')}/{layout.AGENT_FILE}"):
            yield from msgspec.json.decode(path.read_bytes(), type=AgentConfig).artifacts
