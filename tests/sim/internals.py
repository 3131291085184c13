"""Every use that the simulator makes of the scheduler's private names. A rename ends here."""

import contextlib
from types import SimpleNamespace
from unittest import mock

from fleetspec.policy import compaction
from fleetspec.scheduler.backup import membership
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.lifecycle import sleep
from fleetspec.scheduler.lifecycle.checkpoints import prune
from fleetspec.scheduler.lifecycle.templates import FOREIGN
from fleetspec.scheduler.network.traffic import Traffic
from fleetspec.scheduler.snapshots.vault import peek
from fleetspec.scheduler.system import failpoints, files, release
from fleetspec.scheduler.system.errors import OperationError as Refused
from fleetspec.scheduler.system.storage import Storage
from fleetspec.scheduler.vm import api, link
from fleetspec.scheduler.vm.jail import RAM, CpuTime, Launch
from fleetspec.scheduler.vm.vmm import Firecracker
from fleetspec.scheduler.wiring import Scheduler

__all__ = [
    "FOREIGN",
    "RAM",
    "Bucket",
    "CpuTime",
    "Firecracker",
    "Launch",
    "Refused",
    "Scheduler",
    "Storage",
    "Traffic",
    "api",
    "failpoints",
    "files",
    "membership",
    "peek",
    "prune",
    "release",
]


@contextlib.asynccontextmanager
async def lease(scheduler, name):
    """Admit a request as the ingress does. Yield its VM's process and its caller's notice."""
    instance = await scheduler.manager.registry.find(name, new_user=True)
    async with scheduler.manager.lease(instance) as run:
        notice = instance.row.notice
        if notice and notice.generation == instance.row.generation:
            run.callers.told = notice
            yield run.process, notice.text
        else:
            yield run.process, None


async def read_cargo(scheduler, instance_id, item):
    """Return a file that a move sends, which the control socket would stream."""
    async with scheduler.calls._transit.departures.cargo(instance_id, item) as path:
        return path.read_bytes()


async def write_cargo(scheduler, unit, instance_id, item, content):
    async def pieces():
        yield content

    query = {"unit": unit, "instance": instance_id, "item": item}
    request = SimpleNamespace(query=query, content=SimpleNamespace(iter_any=pieces))
    await scheduler.calls.receive_cargo(request)


async def reserve(scheduler):
    return scheduler.manager.reserve()


def trusting_layers_for(seconds):
    return mock.patch.object(sleep, "_TRUST_SECONDS", seconds)


def without_disk_digests():
    return mock.patch.object(sleep, "hash_disk", mock.AsyncMock())


def compacting_beyond(layers):
    return mock.patch.object(compaction, "MOST_LAYERS", layers)


def without_gateway_socket():
    """The gateway listens for each VM on a real socket, outside the `Vmm` interface."""
    return mock.patch.object(link, "listen", lambda *_: SimpleNamespace(close=lambda: None))
