"""Two schedulers behind their real control API, moved between by the real operator's code.

Their instances have a disk, checkpoints and a ledger, but no VM: tests/fleet has those.
Run as a program, it is one of them, and is killed at a step.
"""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

from aiohttp import web
from typer.testing import CliRunner

from fleetspec.cli.main import app
from fleetspec.client import fleet as clients
from fleetspec.client import owners
from fleetspec.contract import control, layout
from fleetspec.contract.actions import Action, Intent
from fleetspec.errors import FleetspecError
from fleetspec.placement import ownership
from fleetspec.placement.lock import Lock
from fleetspec.placement.placer import place
from fleetspec.render.desired import desired_hosts
from fleetspec.rollout import transfer
from fleetspec.scheduler.actions import payloads
from fleetspec.scheduler.control import server
from fleetspec.scheduler.lifecycle import network_policy
from fleetspec.scheduler.system.storage import new_id
from fleetspec.ssh.control import Control
from fleetspec.ssh.errors import HostError
from tests.native.bare_scheduler import AtStep, Scheduler, force, give_disk, install
from tests.support import specs
from tests.support.command import CHECKOUT
from tests.support.stores import OPERATOR_PASSWORD, Minio

CLERK = "sales/clerk"


def allowed_destinations(host, instance):
    """Return the destinations that the network policy would open to an instance's VM."""
    vm = mock.Mock()
    network_policy._allow(host, instance, vm)
    return vm.egress.allow.call_args.args[1]


class _Line:
    """Stands where a command on an SSH connection would."""

    ended = False

    def __init__(self, path):
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect_ex(str(path))
        self.close, self.allow = self._socket.close, self._socket.settimeout

    def write(self, data):
        with contextlib.suppress(OSError):
            self._socket.sendall(data)

    def read(self, size):
        with contextlib.suppress(OSError):
            return self._socket.recv(size)
        return b""

    def finish(self):
        return SimpleNamespace(status=0)


class Served(Scheduler):
    async def _begin(self):
        await super()._begin()
        self._runner = web.AppRunner(
            server.application(self.host, self._calls), shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.UnixSite(self._runner, f"{self.directory}.sock").start()

    def close(self):
        self.do(self._runner.cleanup())
        super().close()


class Site:
    def __init__(self, root, agent=None, **sections):
        self.root, self.schedulers = root, {}
        self.secrets = {"SALES_KEY": "k" * 32, "ID": Minio.ACCESS_KEY, "KEY": OPERATOR_PASSWORD}
        hosts = {name: specs.host(name, storage={"reserve": "0%"}) for name in ("alpha", "beta")}
        self.spec = specs.document({"clerk": agent or {}}, hosts, **sections)
        self.spec["hosts"]["beta"]["state"] = "draining"
        self.placement = place(specs.load(self.spec))
        self.spec["hosts"]["beta"]["state"] = "active"
        self.operator = None
        self.lock_hosts()

    def begin(self):
        self._install(self.placement)
        self.schedulers = {name: Served(self.root / name) for name in self.spec["hosts"]}
        return self

    def close(self):
        self.operator.close()
        for scheduler in self.schedulers.values():
            scheduler.close()

    def lock_hosts(self):
        if self.operator:
            self.operator.close()
        self.operator = open(layout.APPLY_LOCK, "w", buffering=1)  # noqa: SIM115
        fcntl.flock(self.operator, fcntl.LOCK_EX)
        print(new_id(), file=self.operator)

    def connect(self, name):
        return contextlib.closing(Control(self._way(name)))

    def _way(self, name):
        way = SimpleNamespace(host=SimpleNamespace(name=name))
        way.start = lambda *_: _Line(self.root / f"{name}.sock")
        return way

    def call(self, name, call, **fields):
        with self.connect(name) as scheduler:
            return scheduler.call(call, call.request(**fields))

    def command(self, *words, fails=False):
        """Of the command line, in this process."""

        class Client(Control, contextlib.closing):
            def __init__(client, host):
                super().__init__(self._way(host.name))
                client.host, client.thing = host, client

        (path := self.root / "fleet.yaml").write_text(json.dumps(self.spec))
        with (
            mock.patch.object(clients, "HostClient", Client),
            mock.patch.object(owners, "HostClient", Client),
        ):
            done = CliRunner().invoke(app, [*map(str, words), "-f", str(path)])
        if done.exception and not (fails and isinstance(done.exception, FleetspecError)):
            raise done.exception
        assert bool(done.exception) == fails
        return done

    def prepare(self, **states):
        """The first pass of an apply. Gives the ownership."""
        for name, state in states.items():
            self.spec["hosts"][name]["state"] = state
        fleet = specs.load(self.spec)
        self.placement = place(fleet, Lock(fleet.name, {}, self.placement))
        heard = {host.name: self._witness(host.name) for host in fleet.living_hosts}
        found = ownership.find(fleet, self.placement, heard)
        for name, taken in found.stale.items():
            self.call(name, control.VOUCH, as_lost=True, taken=taken)
        self._install(found.held, self.placement, heard)
        for name in heard:
            self.schedulers[name].reload()
        return found

    def move(self, moves):
        """Gives the failures."""
        targets = {
            name: SimpleNamespace(scheduler=lambda name=name: self.connect(name), say=lambda *_: 0)
            for name in self.spec["hosts"]
        }
        return list(filter(None, transfer.carry_out(moves, targets, lambda: False).values()))

    def apply(self, **states):
        failures = self.move(self.prepare(**states).moves)
        assert not failures, failures
        assert self.prepare().moves == ()
        for host in specs.load(self.spec).living_hosts:
            self.call(host.name, control.SETTLE)

    def recover(self, *, partial=False):
        """Of alpha."""
        units = tuple(move.unit for move in self.prepare(alpha="lost").moves)
        self.call("beta", control.FENCE, host="alpha")
        return self.call("beta", control.RECOVER, host="alpha", units=units, partial=partial)

    def back_up(self, name="alpha"):
        """Gives the bytes that it took."""
        before = self.call(name, control.STATUS).backup.uploaded_bytes
        status = self.call(name, control.BACK_UP)
        assert status.failure is None
        return status.uploaded_bytes - before

    def restart(self, name):
        self.schedulers[name].close()
        self.schedulers[name] = Served(self.root / name)

    @contextlib.contextmanager
    def dying(self, name, step):
        self.schedulers[name].close()
        command = [sys.executable, "-m", __name__, self.root / name, step, layout.APPLY_LOCK]
        with subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout.readline() == b"ready\n"
                yield
                assert process.wait(30) == -signal.SIGKILL
            finally:
                process.kill()
        self.schedulers[name] = Served(self.root / name)

    def owners(self, instance=CLERK):
        """The hosts that would serve it."""

        def serves(name):
            with contextlib.suppress(HostError):
                return self.call(name, control.INSTANCE, instance=instance).declared
            return False

        return list(filter(serves, self.schedulers))

    def start(self, instance=CLERK, host="alpha", **fields):
        async def give_state():
            here = self.schedulers[host].host
            if "forked_from" in fields:
                new = here.registry.create(*instance.split("/"), **fields)
            else:
                new = await here.registry.find(instance, new_user=True)
            async with here.lock(new):
                await give_disk(here, new, b"", **fields)
            return new.row.id

        return self.schedulers[host].do(give_state())

    def write(self, fact, instance=CLERK, host="alpha"):
        async def append(here, found):
            with found.disk.open("a") as disk:
                disk.write(f" {fact}")
            await force(found, state="stopped", generation=found.row.generation + 1)

        self.schedulers[host].on(instance, append)

    def facts(self, instance=CLERK, host="beta"):
        return self.schedulers[host].disk(instance).read_text().split()

    def act(self, state, tier="critical", *, witnessed=False):
        """Puts an action in alpha's ledger."""

        async def enter(here, found):
            row, intent = found.row, Intent(kind="http", body=b"planted arguments")
            ids = {"id": new_id(), "call": new_id(), "instance_id": row.id, "family": row.id}
            about = {"instance": row.name, "tenant": row.tenant, "what": "refund", "tier": tier}
            about |= {"digest": intent.digest, "fingerprint": "", "created": time.time()}
            action = Action(
                **ids, **about, state=state, approvers="f" * (tier == "critical") or None
            )
            await payloads.save(found, action.id, intent)
            if witnessed:
                await here.hooks.backup.replicate(found, action)
            return await here.ledger.add(action)

        return self.schedulers["alpha"].on(CLERK, enter)

    def _witness(self, name):
        host = self.schedulers[name].host
        agents = {"/".join(n): agent.config for n, agent in host.registry.as_applied.agents.items()}
        return ownership.HostReport(
            agents, {}, host.registry.handovers.owners, host.registry.membership
        )

    def _install(self, placement, coming=None, only=None):
        fleet = specs.load(self.spec)
        hosts = desired_hosts(fleet, placement, specs.ARTIFACTS, {"web": "image-1"}, coming)
        for name in only or hosts:
            shutil.rmtree(self.root / name, ignore_errors=True)
            install(self.root / name, hosts[name], self.secrets)
            path = self.root / name / layout.HOST_FILE
            storage = {"storage": f"{self.root}/{name}-storage"}
            path.write_text(json.dumps(json.loads(path.read_text()) | storage))


if __name__ == "__main__":
    directory, step, layout.APPLY_LOCK = sys.argv[1:]
    with AtStep(step, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        Served(directory)
        print("ready", flush=True)
        threading.Event().wait()
