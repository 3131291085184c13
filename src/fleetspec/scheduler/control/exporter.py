"""Serves Prometheus the counters, and gauges of what `status` would report."""

import asyncio
import math
import socket
from collections.abc import Iterator
from typing import get_args

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from fleetspec.contract.actions import OPEN
from fleetspec.contract.control import HostStatus, State
from fleetspec.scheduler.control import reports
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system import metrics
from fleetspec.scheduler.system.ports import Listener
from fleetspec.scheduler.system.release import Release

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MOST_CONNECTIONS = 32
_CONNECTION_SECONDS = 30
_RESOURCES = {
    "instances": ("instances", "Instances"),
    "awake": ("awake_instances", "Awake instances"),
    "memory": ("memory_bytes", "Memory of awake instances"),
    "storage": ("storage_bytes", "Storage"),
    "model_tokens_per_day": ("model_tokens", "Today's model tokens"),
}


class Exporter:
    def __init__(self, manager: InstanceManager, runtime: str) -> None:
        self._manager, self._runtime = manager, runtime
        self._server = web.Server(self._handle, access_log=None)
        self._connections = 0
        self._gauges = CollectorRegistry()
        self._gauges.register(self)
        ProcessCollector(registry=self._gauges)

    def listeners(self, release: Release) -> list[Listener]:
        config = release.host.metrics
        return [Listener("metrics", config.address, config.port, self._welcome)] if config else []

    def collect(self) -> Iterator[Metric]:
        manager = self._manager
        status = reports.status(manager, self._runtime)
        yield from gauges(status, manager.storage.free_and_total()[1], manager.reserve())

    def _welcome(self, connection: socket.socket) -> None:
        if self._connections >= _MOST_CONNECTIONS:
            connection.close()
        else:
            self._connections += 1
            self._manager.tasks.spawn(self._serve(connection))

    async def _serve(self, connection: socket.socket) -> None:
        """The page asks for no token, so no caller may stay long."""
        loop = asyncio.get_running_loop()
        try:
            transport, _ = await loop.connect_accepted_socket(self._server, connection)
            deadline = loop.time() + _CONNECTION_SECONDS
            while connection.fileno() >= 0 and loop.time() < deadline:
                await asyncio.sleep(0.25)
            if connection.fileno() >= 0:
                transport.abort()
        finally:
            self._connections -= 1

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/metrics":
            page = generate_latest(metrics.REGISTRY) + generate_latest(self._gauges)
            response = web.Response(body=page, headers={"Content-Type": _CONTENT_TYPE})
        else:
            response = web.Response(status=404, text="the metrics are at /metrics\n")
        response.force_close()
        return response


def gauges(status: HostStatus, storage_bytes: int, reserve_bytes: int) -> Iterator[Metric]:
    about = {
        "version": status.health.version,
        "firecracker": status.firecracker_version,
        "release": status.health.digest,
    }
    info = GaugeMetricFamily("fleetspec_info", "What this host runs.", labels=list(about))
    info.add_metric(list(about.values()), 1)
    yield info
    instances = GaugeMetricFamily("fleetspec_instances", "Instances, by state.", labels=["state"])
    for state in get_args(State):
        instances.add_metric([state], status.instances.get(state, 0))
    yield instances
    actions = GaugeMetricFamily("fleetspec_open_actions", "By state.", labels=["state"])
    for stage in OPEN:
        actions.add_metric([stage], status.open_actions.get(stage, 0))
    yield actions
    for name, meaning, value in (
        ("problems", "What `fleetspec status` lists as problems.", len(status.problems)),
        ("warnings", "What `fleetspec status` lists as warnings.", len(status.warnings)),
        ("crash_looping_instances", "Instances that keep crashing.", status.crash_looping),
        ("full_disk_instances", "Instances whose own disk is full.", status.full_disks),
        ("storage_size_bytes", "The size of the storage volume.", storage_bytes),
        ("storage_free_bytes", "Free space on it.", status.free_bytes),
        ("storage_reserve_bytes", "With less free, new instances are refused.", reserve_bytes),
        ("memory_size_bytes", "The host's memory.", status.memory_bytes),
        ("memory_available_bytes", "How much of it is available.", status.available_memory_bytes),
    ):
        yield GaugeMetricFamily(f"fleetspec_{name}", meaning, value)
    if backup := status.backup:
        meaning = "Seconds since the last whole backup began; infinite before the first."
        behind = math.inf if backup.behind is None else backup.behind
        yield GaugeMetricFamily("fleetspec_backup_behind_seconds", meaning, behind)
        yield GaugeMetricFamily("fleetspec_backup_every_seconds", "`backup.every`.", backup.every)
    for resource, (name, meaning) in _RESOURCES.items():
        for side, words in (("usage", "the tenant has here"), ("budget", "its budget allows here")):
            family = GaugeMetricFamily(
                f"fleetspec_tenant_{side}_{name}", f"{meaning} that {words}.", labels=["tenant"]
            )
            for tenant in status.tenants:
                if (amount := getattr(getattr(tenant, side), resource)) is not None:
                    family.add_metric([tenant.name], amount)
            yield family
