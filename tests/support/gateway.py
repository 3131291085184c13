"""The real door, gateway, ledger and approvals, on loopback. This process stands where a VM would.

So nothing is checkpointed or restored here: tests/vm/test_actions.py does that.
"""

import asyncio
import contextlib
import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from ruamel.yaml import YAML

from fleetspec.contract import control, layout
from fleetspec.guest.services import Door
from fleetspec.scheduler import daemon
from fleetspec.scheduler.actions import monitor
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from tests.native.bare_scheduler import Scheduler, force, install
from tests.support import approvers, certificates, specs, workers
from tests.support.command import CHECKOUT
from tests.support.ports import free_port
from tests.support.services import CREDENTIAL, Service
from tests.support.waiting import eventually

CLIENT_TOKEN = "planted-token-of-an-application"
RULES = [
    {"kind": "model", "tier": "low"},
    {"method": "GET", "tier": "low"},
    {"path": "/quotes/*", "when": {"amount": {"max": 50}}, "tier": "medium"},
    {"path": "/deploy", "tier": "high"},
    {"tool": "search", "tier": "low"},
    {"tool": "write_file", "tier": "medium"},
]


class Site:
    def __init__(self, root, service, mcp_url="http://127.0.0.1:1/mcp", within="1h"):
        self.root, self.service, self.key = root, service, root / "approver"
        self.port, self.ca = free_port(), root / "ca.pem"
        self.pool = ThreadPoolExecutor(8)
        certificate, tls_key = certificates.issue()
        self.ca.write_bytes(certificate)
        self.secrets = {
            "SALES_KEY": "k" * 32,
            "BEARER": CREDENTIAL,
            "HOOK": f"{service.url}/hook",
            "APPROVER": approvers.TOKEN,
            "CLIENT": CLIENT_TOKEN,
            "CERT": certificate.decode(),
            "TLS": tls_key.decode(),
        }
        members = {
            "lead": {"public_key": approvers.ssh_key(self.key), "token": {"env": "APPROVER"}}
        }
        others = {"guest": {"public_key": approvers.ssh_key(root / "outsider")}}
        tenant = {
            "approvers": {
                "finance": {"members": members, "notify": {"webhook": {"env": "HOOK"}}},
                "legal": {"members": others},
            },
            "budget": {"model_tokens_per_day": 5000},
            "clients": {"web": {"tokens": {"env": "CLIENT"}}},
        }
        critical = {"approval": {"by": "finance", "within": within}}
        tiers = {"low": {}, "medium": {}, "high": {"checkpoint": "vm"}, "critical": critical}
        bearer = {"bearer": {"env": "BEARER"}}
        self.spec = specs.document(
            {"clerk": {"services": ["billing", "model", "crm"], "risk": "support"}},
            {"alpha": specs.host("alpha", address="127.0.0.1", storage={"reserve": "0%"})},
            tenant,
            services={
                "billing": {"kind": "http", "url": f"{service.url}/api", **bearer},
                "model": {"kind": "model", "url": f"{service.url}/v1", **bearer},
                "crm": {"kind": "mcp", "url": mcp_url},
            },
            risk_policies={"support": {"tiers": tiers, "rules": RULES}},
            ingress={
                "address": "127.0.0.1",
                "port": self.port,
                "tls": {"cert": {"env": "CERT"}, "key": {"env": "TLS"}},
            },
        )
        self._install()
        self.scheduler = Scheduler(root / "release")
        self.host = self.scheduler.host
        self.scheduler.do(self._begin())
        self.door = Door(lambda: (self.instance.row.id, 1), self._count, self._dial, port=0)
        self.url = f"http://127.0.0.1:{self.door.listener.getsockname()[1]}"

    def _install(self):
        specs.write(self.root, self.spec)
        install(self.root / "release", specs.desired(self.spec)["alpha"], self.secrets)
        path = self.root / "release" / layout.HOST_FILE
        path.write_text(json.dumps(json.loads(path.read_text()) | {"storage": f"{self.root}/s"}))

    def apply(self):
        self._install()
        self.scheduler.reload()

    def use_standard_policy(self):
        """Its rules, with this site's tiers, since there is no VM to checkpoint."""
        policies = YAML(typ="safe").load(CHECKOUT / "policies/risk.yaml")["risk_policies"]
        self.spec["risk_policies"]["support"]["rules"] = policies["standard"]["rules"]
        self.apply()

    async def _begin(self):
        host = self.host
        self._gateway = self.scheduler.wired.gateway
        self.instance = instance = await host.registry.find("sales/clerk")
        vm = mock.MagicMock()
        vm.jail.gateway_socket, vm.process.ended = self.root / "vsock", asyncio.Future()
        async with host.lock(instance):
            await instance.store()
            await instance.transition("start", reason="wake", boot=instance.wanted_boot)
            instance.vm = RunningVm(mock.Mock(), vm, mock.Mock(**{"template.memory": 0}))
        instance.vm.enter("ready")
        for hook in host.hooks.vm_started:
            hook(instance, instance.vm)
        self._minding = host.tasks.spawn(monitor.run(host))
        self._listeners = daemon.Listeners(self.scheduler.wired, workers.FakeSystemd(), "runtime")
        with workers.link_socket() as self._link, self._listeners.following(host.release):
            _, self._working = workers.start_worker(self._link)
        await self._listeners.ingress.require_serving()

    def force(self, **changes):
        self.scheduler.on("sales/clerk", lambda _, instance: force(instance, **changes))

    async def reset(self):
        """Break the guest's connections, as a snapshot does."""
        for call in self._gateway._open(self.instance).calls.values():
            call.hang_up()

    async def _end(self):
        self._minding.cancel()
        await workers.stop_worker(self._working, self._link)
        self._listeners.ingress.close()
        for client in self._gateway._upstream._clients.values():
            await client.close()
        with self._listeners.ports.switching([]):
            pass

    def _count(self, calls):
        (self.root / "open_calls").write_text(str(calls))

    def _dial(self):
        line = socket.socket(socket.AF_UNIX)
        line.connect(str(self.root / "vsock"))
        return line

    def open(self, method, target, body=None, headers=None):
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request(method, target, content, headers or {"Content-Type": "application/json"})
        return connection

    def ask(self, *request):
        reply = self.open(*request).getresponse()
        return reply.status, json.load(reply)

    def begin(self, *request):
        return self.pool.submit(self.ask, *request)

    def actions(self, state=None):
        found = self.scheduler.call(control.ACTIONS, closed=True)
        return [shown.action for shown in found if state in (None, shown.action.state)]

    def awaiting(self, state="pending"):
        eventually(lambda: self.actions(state), 60)
        return self.actions(state)[-1]

    def command(self, *words, key=None):
        """As an approver who has no shell account."""
        options = ("--no-ssh", "--ca", self.ca, "--key", key or self.key, "--fleet", self.root)
        return specs.run("action", *words, *options)

    def decide(self, decision, *more):
        done = self.command(decision, self.awaiting().id, "--yes", *more)
        assert done.returncode == 0, done
        return done.stdout

    @contextlib.contextmanager
    def undoing(self):
        """The ledger is told that a restore has undone the block."""
        moment = time.time()
        yield
        self.scheduler.do(self.host.ledger.restored(self.instance.row.id, moment))


@contextlib.contextmanager
def running(root, **options):
    with Service() as service:
        site = Site(root, service, **options)
        try:
            yield site
        finally:
            site.door.listener.close()
            site.pool.shutdown(wait=False)
            site.scheduler.do(site._end())
            site.scheduler.close()
