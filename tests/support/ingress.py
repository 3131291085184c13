"""The real ingress on loopback. A server in this process stands where a VM would, so that a test
can make the wake or the agent slow, broken or absent."""

import asyncio
import contextlib
import functools
import inspect
import math
import socket
import ssl
import time
from types import SimpleNamespace
from unittest import mock

import aiohttp
from aiohttp import web
from yarl import URL

from fleetspec.contract import control, layout
from fleetspec.contract.host import Client, IngressConfig, TenantConfig
from fleetspec.ingress.throttle import Throttle
from fleetspec.scheduler import network
from fleetspec.scheduler.ingress.service import IngressService
from fleetspec.scheduler.lifecycle.callers import Callers
from fleetspec.scheduler.lifecycle.hooks import Hooks
from fleetspec.scheduler.state.counts import InstanceCounts
from fleetspec.scheduler.state.due_times import DueTimes
from fleetspec.scheduler.system.ports import Ports
from fleetspec.scheduler.system.release import Tenant
from fleetspec.scheduler.system.tasks import Tasks
from fleetspec.scheduler.telemetry import audit
from fleetspec.scheduler.telemetry.pseudonyms import Pseudonyms
from fleetspec.scheduler.telemetry.spans import Tracer
from fleetspec.scheduler.telemetry.tallies import Tally
from tests.support import certificates, workers
from tests.support.ports import free_port

WEB, NEXT, KIOSK, OTHER = (f"planted-token-of-{name}" for name in ("web", "next", "kiosk", "other"))
AGENT = "/v1/agents/demo/notes/-"


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class Site:
    def __init__(self, directory):
        self.directory, self.port, self.systemd = directory, free_port(), workers.FakeSystemd()
        self.awake = asyncio.Event()
        self.awake.set()
        self.refusal, self.routed, self.woken, self.open = None, [], 0, 0
        with socket.socket() as line:
            here = {"socket": socket.socket, "cookie": network.cookie_of(line)}
        self.callers, self.notice = Callers(SimpleNamespace(**here)), None
        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self.peers, self.peer_keys = None, {}
        nothing = SimpleNamespace(named=lambda *_: None, counts=InstanceCounts(DueTimes()))
        self.pseudonyms = Pseudonyms(nothing, lambda: self.release, list)
        self.tally, self.tasks, self.hooks, self.now = Tally(), Tasks(), Hooks(), time.monotonic
        self.registry = self.audit = self.tallies = self  # It stands for the manager's parts.
        self.tracer, self.deadline = Tracer(), math.inf
        self.ports, self.throttle = Ports(self.systemd), Throttle(lambda: self.now())
        with workers.link_socket() as self._link:
            self.service = IngressService(self, self, self.ports, self.systemd, "runtime")
        self.worker, self._working = workers.start_worker(self._link, throttle=self.throttle)
        self.install(*certificates.issue())

    async def aclose(self):
        await self.session.close()
        await workers.stop_worker(self._working, self._link)
        self.service.close()
        with self.ports.switching([]):
            pass

    async def agent(self, request):
        return web.json_response({"path": request.raw_path, "headers": dict(request.headers)})

    async def health(self, _):
        return control.Health(version="", digest="", runtime="")

    async def route(self, *address, **_):
        self.routed.append((*address, audit.actor.get()))
        if self.refusal:
            raise self.refusal
        notice = self.notice if self.notice and self.notice.generation == 2 else None
        boot = SimpleNamespace(port=self.agent_port)
        row = SimpleNamespace(id="0" * 16, agent=address[1], boot=boot, current_notice=notice)
        return SimpleNamespace(row=row, refuse_if_portless=lambda: None)

    async def admit(self, _):
        await self.awake.wait()
        self.woken += 1
        return SimpleNamespace(callers=self.callers, port=None)

    @contextlib.contextmanager
    def count_request(self, *_):
        self.open += 1
        yield
        self.open -= 1

    def for_requests(self, _):
        return self.tally

    def install(self, certificate, key):
        (self.directory / layout.TLS_CERT_FILE).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / layout.TLS_CERT_FILE).write_bytes(certificate)
        (self.directory / layout.TLS_KEY_FILE).write_bytes(key)

    async def reload(self, web=(WEB, NEXT), address="127.0.0.1", port=None, **settings):
        clients = {"web": Client(tokens=len(web)), "kiosk": Client(tokens=1, agents=("guide",))}
        tokens = {"web": [f"{token}\n".encode() for token in web], "kiosk": [KIOSK.encode()]}
        other = TenantConfig(clients={"app": Client(tokens=1)})
        config = IngressConfig(address=address, port=port or self.port, tls=True, **settings)
        release = self.release = SimpleNamespace(
            directory=self.directory,
            host=SimpleNamespace(
                host="here",
                ingress=config,
                peers=self.peers,
                routes={},
                operators={},
                tenants={},
                tracing=None,
            ),
            operator_tokens={},
            agents={},
            tenants={},
            peer_keys=self.peer_keys,
            callers={
                "demo": Tenant(TenantConfig(clients=clients), [], tokens),
                "other": Tenant(other, [], {"app": [OTHER.encode()]}),
            },
        )
        with self.service.following(release, is_reload=True) as own, self.ports.switching(own):
            pass
        await self.service.require_serving()
        self.port = config.port
        self.trust = ssl.create_default_context(cafile=self.directory / layout.TLS_CERT_FILE)

    def url(self, path):
        return URL(f"https://127.0.0.1:{self.port}{path}", encoded=True)

    def request(self, path=f"{AGENT}/", method="GET", token=WEB, headers=None, **options):
        headers = {"Authorization": f"Bearer {token}", **(headers or {})}
        return self.session.request(
            method, self.url(path), headers=headers, ssl=self.trust, **options
        )

    async def ask(self, *args, **options):
        async with self.request(*args, **options) as reply:
            return reply.status, await reply.json()

    def websocket(self, **options):
        headers = {"Authorization": f"Bearer {WEB}"}
        return self.session.ws_connect(self.url(AGENT), headers=headers, ssl=self.trust, **options)

    async def connect(self, sending=""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, ssl=self.trust)
        writer.write(sending.encode())
        return reader, writer


def head(method="GET", *lines):
    start = [f"{method} {AGENT}/ HTTP/1.1", "Host: here", f"Authorization: Bearer {WEB}"]
    return "\r\n".join([*start, *lines, "", ""])


def with_site(test):
    """Runs `async def test(site, ...)`. Its other arguments are pytest's."""

    async def run(directory, arguments):
        site = Site(directory)
        agent = web.Server(lambda request: site.agent(request), access_log=None)
        server = await asyncio.get_running_loop().create_server(agent, "127.0.0.1", 0)
        site.agent_port = server.sockets[0].getsockname()[1]
        with mock.patch.object(layout, "GUEST_ADDRESS", "127.0.0.1"):
            await site.reload()
            async with contextlib.aclosing(site), asyncio.timeout(60):
                await test(site, **arguments)
        server.close()

    @functools.wraps(test)
    def wrapper(tmp_path, **arguments):
        asyncio.run(run(tmp_path, arguments))

    first, *rest = inspect.signature(test).parameters.values()
    wrapper.__signature__ = inspect.Signature([first.replace(name="tmp_path"), *rest])
    return wrapper
