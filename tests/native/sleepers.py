"""Sleepers with real sealed files and a real template directory, whose memory never ran."""

import os
import time

import msgspec

from fleetspec.contract import control
from fleetspec.contract.manifest import Disk, Template
from fleetspec.scheduler.lifecycle import capture, templates
from fleetspec.scheduler.snapshots import digests
from fleetspec.scheduler.snapshots.overlay import Overlay
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.storage import new_id
from tests.native.bare_scheduler import force
from tests.native.hosts import CLERK


def put_to_sleep(site, name=CLERK, *, consistency="application", note=None, **platform):
    """Give a started instance on alpha a sleep snapshot. Returns its template's memory file."""

    async def sleep(host, instance):
        template = _template(host, instance, platform)
        base = host.storage.templates / template.id / "memory"
        vault, snapshot, disk = instance.vault(), new_id(), instance.disk
        layer = vault.layers.seal(Overlay(base, None, []), [(0, files.PAGE)], files.PAGE)
        payloads = vault.seal_vmstate(snapshot, b"state", (layer,))
        in_place = Disk(
            size=disk.stat().st_size, digest=digests.of_sparse(disk), stamp=files.stamp(disk)
        )
        fields = {"id": snapshot, "kind": "sleep", "reason": "idle", "disk": in_place}
        fields |= {"consistency": consistency, "note": note, "template": template}
        vault.write_manifest(capture.new_manifest(host, instance, payloads, **fields))
        await force(instance, state="asleep", sleep=snapshot, template=template.id)
        return base

    return site.schedulers["alpha"].on(name, sleep)


def _template(host, instance, platform):
    directory = host.storage.templates / new_id()
    directory.mkdir()
    (directory / "memory").write_bytes(os.urandom(files.PAGE))
    (host.storage.artifacts / "firecracker-1").mkdir(parents=True, exist_ok=True)
    template = Template(
        id=directory.name,
        image="image-1",
        guest="guest-1",
        firecracker="firecracker-1",
        firecracker_version="1.14.2",
        platform=msgspec.structs.replace(host.vmm.platform, **platform),
        memory=files.PAGE,
        jailer=instance.agent.jailer,
        digests={f"templates/{directory.name}/memory": host.digests.of(directory / "memory")},
    )
    (directory / templates.RECORD).write_bytes(msgspec.json.encode(template))
    return template


def change_row(site, name=CLERK, **changes):
    site.schedulers["alpha"].on(name, lambda host, instance: force(instance, **changes))


def checkpoints(site, name=CLERK, host="alpha"):
    listed = site.call(host, control.SNAPSHOTS, instance=name)
    return [info for info in listed if info.kind == "checkpoint"]


def listen_for_alerts(site):
    """Returns a function that gives the events which alpha has alerted so far."""
    scheduler, events = site.schedulers["alpha"], []

    async def send(release, event, instance, detail):
        events.append(event)

    async def so_far():
        return list(events)  # it runs after every alert that was spawned before it

    scheduler.host.alerts.send = send
    return lambda: scheduler.do(so_far())


class Clock:
    """Moves the wall clock of this process, and so of its schedulers, ahead."""

    def __init__(self, monkeypatch):
        self._ahead, real = 0.0, time.time
        monkeypatch.setattr(time, "time", lambda: real() + self._ahead)

    def advance(self, seconds):
        self._ahead += seconds
