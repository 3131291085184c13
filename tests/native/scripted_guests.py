"""The real lifecycle over a host whose VMs are scripted: they only answer the guest's calls."""

import asyncio
import json
import shutil
from unittest import mock

from fleetspec.contract import control, guest, layout
from fleetspec.scheduler.controllers import guest_events
from fleetspec.scheduler.lifecycle import (
    capacity,
    handshake,
    loader,
    network_policy,
    reconciliation,
    running_vm,
    sleep,
    templates,
)
from tests.native.bare_scheduler import Scheduler, install
from tests.support import specs

CLERK = "sales/clerk"


class Guest:
    """One boot of an instance. It lasts through sleeps, as memory does."""

    def __init__(self, site):
        self.site, self.revision = site, site.revision
        self.began_with = self.secrets = None
        self.exits, self.failure, self.has_callbacks = (), None, False

    async def call(self, call, args, timeout):
        return getattr(self, call.name)(args)

    def handover(self, args):
        self.secrets = args.secrets
        self.began_with = args.secrets if self.began_with is None else self.began_with
        self.site.steps.append(args.reason)
        return guest.Uptime(monotonic=1)

    clock = prepare = staticmethod(lambda args: guest.Uptime(monotonic=1))

    def release(self, args):
        if not self.revision:
            return guest.Released(failure=self.failure)
        then, now = self.began_with, self.secrets
        stale = tuple(name for name in then | now if then.get(name) != now.get(name))
        exits, self.exits = self.exits, ()
        stale = () if args.hooks.after_restore else stale
        return guest.Released(failure=self.failure, revision=1, exits=exits, stale=stale)

    def stop(self, args):
        assert self.revision
        self._signalled("signal")
        return guest.Stopped(in_time=True)

    def schedule(self, args):
        assert self.revision
        self.site.steps.append(args.due)
        return guest.Scheduled(failure=self.site.hook_failure)

    def exec(self, args):
        if "kill" in args.command[-1]:
            self._signalled("signal by exec")
        status = "callbacks" in args.command[-1] and not self.has_callbacks
        return control.ExecResult(status=int(status), stdout=b"", stderr=b"")

    def _signalled(self, how):
        assert self.site.host.database.checkpoints(self.site.instance.row.id), "no checkpoint yet"
        assert self.site.instance.admitting() is None
        self.site.steps.append(how)

    def freeze(self, args):
        self.site.steps.append("sync")
        return guest.Frozen(quiesced=False, failure=None, monotonic=1, log="")


class Site:
    def __init__(self, root, monkeypatch, revision=1, **agent):
        self.root, self.revision = root, revision
        self.agent = {"secrets": {"TOKEN": {"env": "TOKEN"}}, **agent}
        self.secrets = {"SALES_KEY": "k" * 32, "TOKEN": "first"}
        self.steps, self.alerts, self.guest, self.hook_failure = [], [], None, None
        template = root / "storage/templates/blank"
        template.mkdir(parents=True)
        (template / layout.DISK).write_bytes(b"blank")
        monkeypatch.setattr(templates, "obtain", mock.AsyncMock(return_value=mock.Mock(id="blank")))
        monkeypatch.setattr(loader, "from_template", lambda *_: None)
        monkeypatch.setattr(loader, "load", self._load)
        monkeypatch.setattr(sleep, "sleep", self._sleep)
        monkeypatch.setattr(network_policy, "open_up", mock.AsyncMock())
        monkeypatch.setattr(capacity, "_shortage", mock.Mock(return_value=None))
        self.install()
        self.scheduler = Scheduler(root / "current")
        self.host = self.scheduler.host
        self.host.alerts.send = self._alert
        guest_events.begin(self.host)

    def install(self):
        current = self.root / "current"
        if current.exists():
            shutil.rmtree(self.root / "previous", ignore_errors=True)
            current.rename(self.root / "previous")
        hosts = {"alpha": specs.host("alpha", storage={"reserve": "0%"})}
        desired = specs.desired(specs.document({"clerk": self.agent}, hosts))["alpha"]
        install(current, desired, self.secrets)
        config = json.loads((current / layout.HOST_FILE).read_text())
        config["storage"] = str(self.root / "storage")
        (current / layout.HOST_FILE).write_text(json.dumps(config))

    def apply(self):
        async def refresh():
            for instance in list(self.host.registry.loaded.values()):
                reconciliation.refresh(self.host, instance)

        self.install()
        self.scheduler.reload()
        self.do(refresh())

    def do(self, work):
        """Also waits for all that it starts in the background."""

        async def finish():
            result = await work
            while self.host._tasks:
                await asyncio.wait(set(self.host._tasks))
            return result

        return self.scheduler.do(finish())

    def request(self, name=CLERK):
        """Gives the secrets in the environment of the process that would answer."""

        async def admit():
            self.instance = await self.host.registry.find(name, new_user=True)
            async with self.host.lease(self.instance):
                return self.guest.began_with

        return self.do(admit())

    def sleep(self):
        self.do(self.host.sleep(self.instance))

    def take_steps(self):
        steps, self.steps = self.steps, []
        return steps

    def events(self, action=None):
        return self.scheduler.call(control.AUDIT, action=action)

    def checkpoints(self):
        async def reasons():
            return [row.info.reason for row in self.host.database.checkpoints(self.instance.row.id)]

        return self.do(reasons())

    async def _alert(self, release, event, instance, detail):
        self.alerts.append((event, detail))

    async def _load(self, host, instance, reason, provide, *, settle=True):
        row = instance.row
        if row.sleep is None:
            self.guest = Guest(self)
        vm = mock.MagicMock(api=mock.AsyncMock(), link=mock.AsyncMock(), end=mock.AsyncMock())
        vm.link.call, vm.process.ended = self.guest.call, asyncio.Future()
        instance.run = running_vm.Run(mock.MagicMock(), vm, mock.Mock())
        boot = row.boot if row.sleep else host.registry.boot(row)
        changes = {"generation": row.generation + 1, "reason": reason, "boot": boot}
        await instance.commit(state="awake", sleep=None, **changes)
        for greet in host.hooks.vm_started:
            greet(instance, instance.run)
        await handshake.greet(host, instance, instance.run)
        if settle:
            await handshake.settle(host, instance, instance.run)

    async def _sleep(self, host, instance, running_vm, reason):
        instance.run = None
        await instance.commit(state="asleep", sleep="0" * 16)
