"""Real schedulers and ingresses on loopback, in real time, with the simulator's fake VMs.

Each scheduler has a thread of its own. One more has the workers, and a server that plays every
agent: a POST adds a note, and each reply has the instance's notes. It needs root.
"""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import http.client
import itertools
import json
import random
import shutil
import socket
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from aiohttp import web

from fleetspec.contract import control, layout
from fleetspec.contract.access import token_digest
from fleetspec.guest.services import Door
from fleetspec.placement.placer import place
from fleetspec.render.desired import desired_hosts
from fleetspec.scheduler import daemon, network, wiring
from fleetspec.scheduler.ingress import settings
from fleetspec.scheduler.vm import link
from tests.sim import releases, vmm
from tests.sim.guest import Behaviour
from tests.sim.machine import Hardware, World
from tests.support import specs, workers
from tests.support.databases import close_databases
from tests.support.ports import free_port
from tests.support.workers import FakeSystemd

_LISTENERS = settings.listeners


def token(name):
    """The value of the secret `{env: NAME}`."""
    return f"planted-{name}-{hashlib.sha256(name.encode()).hexdigest()[:24]}"


class Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__()
        self.thread = threading.Thread(target=self.run_forever, daemon=True)
        self.thread.start()

    def blocking_call(self):
        return asyncio.sleep(0)

    def do(self, work, seconds=120):
        return asyncio.run_coroutine_threadsafe(work, self).result(seconds)

    def halt(self):
        """Stop at once, and unwind nothing, as a process that is killed."""
        self.call_soon_threadsafe(self.stop)
        self.thread.join()


class _Namespace:
    """The agents' server knows a connection's VM by its port."""

    def __init__(self, fleet, machine):
        self._fleet, self.machine = fleet, machine

    def socket(self):
        line = socket.socket()
        line.bind(("127.0.0.1", 0))
        self._fleet.machines[line.getsockname()[1]] = self.machine
        return line

    @functools.cached_property
    def cookie(self):
        with socket.socket() as line:
            return network.cookie_of(line)

    def close(self):
        """It holds no descriptor."""


class Host:
    def __init__(self, fleet, name, address):
        self.fleet, self.name, self.address = fleet, name, address
        self.hardware, self.systemd = Hardware(fleet.world), FakeSystemd()
        self.current, self.storage = fleet.root / name / "current", fleet.root / name / "storage"
        self.url = f"http://{address}:{fleet.port}"
        self.link_path = f"{fleet.root}/{name}.sock"
        self.loop = self.scheduler = self.worker = None

    def start(self):
        self.loop = Loop()
        with mock.patch.object(layout, "INGRESS_SOCKET", self.link_path):
            self.loop.do(self._start())

    async def _start(self):
        fake = vmm.FakeVmm(self.hardware, None)
        fake.namespace = lambda vm: self.fleet.namespace(vm.machine)

        def with_storage(storage):
            fake._storage = storage
            return fake

        self.scheduler = wiring.Scheduler(self.current, "runtime", with_storage)
        self.manager = self.scheduler.manager
        self.listeners = daemon.Listeners(self.scheduler, self.systemd, "runtime")
        with mock.patch.object(daemon.gc, "freeze"):
            await self.listeners.start_scheduler()

    def crash(self):
        """Kill the scheduler. Its VMs, its ports and the ingress live on."""

        async def close():
            self.listeners.ingress.close()
            self.loop.stop()

        asyncio.run_coroutine_threadsafe(close(), self.loop)
        self.loop.thread.join()
        close_databases(self.manager)
        self.fleet.remains.append((self.loop, self.scheduler, self.listeners))

    def restart(self):
        self.crash()
        self.start()

    def start_worker(self):
        async def start():
            self.worker, self._working = workers.start_worker(self.link_path)

        self.fleet.loop.do(start())
        self.call(control.CHECK_INGRESS)

    def stop_worker(self):
        """End it as a kill would."""
        self.fleet.loop.do(workers.stop_worker(self._working, "/nonexistent"))
        for connection in list(self.worker._connections._serving):
            connection.cut()
        self.worker = None

    def call(self, call, **fields):
        return self.loop.do(getattr(self.scheduler.calls, call.name)(call.request(**fields)))

    def machine(self, instance_id):
        return next((each for each in self.hardware.machines if each.id == instance_id), None)

    def close_ports(self):
        while self.systemd.parked:
            with self.systemd.parked.pop() as listener:
                listener.shutdown(socket.SHUT_RDWR)


class Reply(SimpleNamespace):
    """`status`, `headers`, and `body` as JSON."""


class LiveFleet(contextlib.ExitStack):
    def __init__(self, document, *, with_workers=True, agent_port=None):
        """The document's hosts get addresses and an ingress, and its agents a port."""
        super().__init__()
        self.root = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        self.port, self.machines, self.remains = free_port(), {}, []
        self._call_numbers = itertools.count(1)
        self.guests, self.loop = Behaviour(), Loop()
        kernel = SimpleNamespace(random=random.Random(0), wall_time=time.time, now=0.0)
        self.world = World(kernel, self.guests)
        self.agent_port = agent_port or self.loop.do(self._serve_agents())
        self._ingress = {"port": self.port, "peer_port": free_port()}
        names = enumerate(document["hosts"], 1)
        self.hosts = {name: Host(self, name, f"127.0.0.{number}") for number, name in names}
        self.host = next(iter(self.hosts.values()))
        for owner, name, value in (
            (layout, "GUEST_ADDRESS", "127.0.0.1"),
            (settings, "listeners", self._listeners),
            (link, "listen", self._listen_to_gateway),
        ):
            self.enter_context(mock.patch.object(owner, name, value))
        self.callback(self._close)
        self.install(document)
        for host in self.hosts.values():
            host.start()
            if with_workers:
                host.start_worker()

    def namespace(self, machine):
        return _Namespace(self, machine)

    def install(self, document):
        self.document = document
        spec = json.loads(json.dumps(document))
        spec["ingress"] = {**spec.get("ingress", {}), **self._ingress}
        for name, host in self.hosts.items():
            spec["hosts"][name] |= {"address": host.address, "storage": {"reserve": "0%"}}
        for tenant in spec["tenants"].values():
            for agent in tenant["agents"].values():
                agent.setdefault("port", self.agent_port)
        fleet = specs.load(spec)
        images = specs.image_names(fleet)
        for name, desired in desired_hosts(fleet, place(fleet), specs.ARTIFACTS, images).items():
            files = {path: file.content for path, file in desired.files.items()}
            for path, secret in desired.secrets.items():
                value = self.secret(secret.source[0])
                files[path] = token_digest(value) if secret.derived == "token" else value
            host = self.hosts[name]
            config = json.loads(files[layout.HOST_FILE]) | {"storage": str(host.storage)}
            files[layout.HOST_FILE] = json.dumps(config).encode()
            files[layout.RELEASE_FILE] = b'{"digest": "test"}'
            shutil.rmtree(host.current, ignore_errors=True)
            for path, content in files.items():
                (host.current / path).parent.mkdir(parents=True, exist_ok=True)
                (host.current / path).write_bytes(content)
            releases.push_artifacts(host.storage, images.values())

    def secret(self, variable):
        return token(variable).encode()

    def apply(self, document):
        self.install(document)
        for host in self.hosts.values():
            host.call(control.RELOAD)

    def open(self, method, path, body=None, *, by="WEB", host=None, headers=None):
        """`by` is the variable of a token, or else a token. A path without /v1 is the tenant's."""
        line = http.client.HTTPConnection((host or self.host).address, self.port, timeout=60)
        sent = {"Authorization": f"Bearer {token(by) if by.isupper() else by}"} if by else {}
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        path = path if path.startswith("/v1") else f"/v1/tenants/sales{path}"
        line.request(method, path, content, {"Connection": "close", **sent, **(headers or {})})
        return line.getresponse()

    def ask(self, *request, **options):
        with self.open(*request, **options) as reply:
            body = json.loads(reply.read() or b"null")
            return Reply(status=reply.status, headers=reply.headers, body=body)

    def ok(self, *request, **options):
        reply = self.ask(*request, **options)
        assert reply.status < 300, reply
        return reply.body

    def owner(self, instance):
        return next(h for h in self.hosts.values() if (h.storage / "instances" / instance).exists())

    async def agent(self, request):
        machine = self.machines[request.transport.get_extra_info("peername")[1]]
        if request.path == "/ticks":
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            while True:
                await response.write(b"data: tick\n\n")
                await asyncio.sleep(0.02)
        if note := await request.text():
            machine.guest.remember(note)
        said = {"id": machine.id, "notes": machine.guest.facts_on_disk(), "path": request.raw_path}
        return web.json_response(said, headers={"Set-Cookie": "planted=1"})

    async def _serve_agents(self):
        server = web.Server(lambda request: self.agent(request), handler_cancellation=True)
        self._agents = await self.loop.create_server(server, "127.0.0.1", 0, backlog=512)
        return self._agents.sockets[0].getsockname()[1]

    def _listeners(self, release):
        """All hosts are on one machine, so each listens on its own address alone."""
        address = self.hosts[release.host.host].address
        return {k: dataclasses.replace(v, address=address) for k, v in _LISTENERS(release).items()}

    def gateway_path(self, instance_id):
        return f"{self.root}/{instance_id}.gateway"

    def door(self, instance):
        """Return the guest's real end of the gateway, for the id that `instance()` gives."""

        def dial():
            line = socket.socket(socket.AF_UNIX)
            try:
                line.connect(self.gateway_path(instance()))
            except OSError:
                line.close()
                raise
            return line

        def identity():
            return instance(), self.owner(instance()).machine(instance()).generation

        self.callback((door := Door(identity, lambda _: None, dial, 0)).listener.close)
        door._numbers = self._call_numbers  # A real guest has one door, so no call's id repeats.
        return door

    def _listen_to_gateway(self, path, *_):
        path = self.gateway_path(path.parent.parent.name)
        Path(path).unlink(missing_ok=True)
        listener = socket.create_server(path, family=socket.AF_UNIX)
        listener.setblocking(False)
        return listener

    def _close(self):
        for host in self.hosts.values():
            if host.worker:
                host.stop_worker()
            if host.scheduler and host.loop.is_running():
                host.crash()
            host.close_ports()
        if hasattr(self, "_agents"):
            self.loop.call_soon_threadsafe(self._agents.close)
        self.loop.halt()
        for machine in list(self.world.machines):
            machine.die()
        _REMAINS.append(self)  # A collection would run the halted tasks' clean-up.


_REMAINS = []
