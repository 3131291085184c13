"""The vm lab's fleet, and quick ways to ask its host. Loops skip the command's start-up."""

import contextlib
import importlib
import json
import os
import shlex
import shutil
from pathlib import Path

from fleetspec import spec
from fleetspec.client import HostClient
from fleetspec.contract import control, layout

STORAGE = layout.DEFAULT_STORAGE
SCHEDULER = layout.SCHEDULER_UNIT
TOKEN = "planted-token-5f2c9a"
WEBHOOK_PORT = 9099
HERE = Path(__file__).parent


def declare(lab, stack, test_files):
    """Add every agent that these tests use, so that one apply serves them all.

    Each module in `parts` adds those of one subject, and puts the servers it needs on `stack`.
    One that is costly to apply names the files that need it, in `NEEDED_BY`.
    """
    shutil.copytree(HERE / "subject", lab.directory / "subject", dirs_exist_ok=True)
    secrets = lab.directory / "secrets"
    (secrets / "token").write_text(TOKEN)
    (secrets / "webhook").write_text(f"http://127.0.0.1:{WEBHOOK_PORT}/hook")
    if not (secrets / "other").exists():
        (secrets / "other").write_text(os.urandom(32).hex())
    token = {"API_TOKEN": {"file": "secrets/token"}}
    subject = {"image": "subject", "suspend": "manual", "env": {"MODE": "a"}, "secrets": token}
    notes = {"image": "notes", "suspend": "manual"}
    hook = 'echo "$0 $(cat /run/fleetspec/reason)" >> /data/hooks; test ! -e "/data/fail-$0"'
    hooks = {name: ["sh", "-c", hook, name] for name in ("quiesce", "after_restore", "verify")}
    with lab.edit() as fleet:
        fleet["storage"] = {"overcommit": 1000}
        rents = {"vcpu_hour": 0.04, "memory_gib_hour": 0, "storage_gib_month": 0.08}
        fleet["prices"] = {**rents, "host_month": 100}
        fleet["alerts"] = {"webhook": {"file": "secrets/webhook"}}
        fleet["images"]["subject"] = {
            "debian": {"packages": ["python3"], "copy": {"./subject": "/app"}},
            "command": ["python3", "/app/agent.py"],
            "start": "warm",
        }
        fleet["suspend_policies"] = {
            "manual": {"idle_after": "1h", "wake_timeout": "60s"},
            "impatient": {"idle_after": "1h", "wake_timeout": "8s"},
            "nap": {"idle_after": "2s"},
            "strict": {"idle_after": "1h", "verify_disk": "always"},
        }
        fleet["snapshot_policies"] = {
            "often": {"every": "4s", "keep": {"within": "1s"}, "drill": {"every": "1h"}}
        }
        fleet["tenants"]["demo"]["agents"].update(
            subject=subject,
            sleeper=subject,
            crowd={**subject, "count": 3},
            napper={**subject, "suspend": "nap"},
            impatient={**subject, "suspend": "impatient"},
            strict={**subject, "suspend": "strict"},
            scheduled={**subject, "snapshots": "often"},
            hooked={**notes, "hooks": hooks, "secrets": token, "health": "/"},
            hardy={**notes, "on_incompatible": "cold_boot"},
        )
        fleet["tenants"]["other"] = {
            "key": {"file": "secrets/other"},
            "agents": {
                "keeper": notes,
                "doomed": notes,
                "before": {**notes, "per_user": {"max": 1}},
            },
        }
        for path in sorted(HERE.glob("parts/[!_]*.py")):
            part = importlib.import_module(f"tests.vm.parts.{path.stem}")
            if test_files & getattr(part, "NEEDED_BY", test_files):
                part.declare(lab, fleet, stack)


class Host:
    def __init__(self, lab):
        self.lab = lab
        self.name = lab.hosts[0]
        self._client = None

    def connect(self):
        return HostClient(spec.load(self.lab.directory).hosts[self.name])

    @property
    def client(self):
        self._client = self._client or self.connect()
        return self._client

    def disconnect(self):
        if self._client:
            self._client.__exit__()
        self._client = None

    def call(self, call, **fields):
        return self.client.call(call, call.request(**fields), timeout=600)

    def sh(self, line, input=""):
        """As root, on the connection that is already open: a login is slow here."""
        done = self.client._connection.run(["bash", "-c", line], stdin=input.encode(), timeout=300)
        assert done.status == 0, (line, done)
        return done.stdout.decode().strip()

    def python(self, source, *args):
        return self.sh(shlex.join(["python3", "-", *map(str, args)]), input=source)

    def agent(self, name):
        return Agent(self, name)

    def restart_scheduler(self):
        self.sh(f"systemctl restart {SCHEDULER}")
        self.client.close()

    @contextlib.contextmanager
    def scheduler_with(self, settings):
        """The scheduler, restarted with more lines in its unit."""
        drop_in = f"/run/systemd/system/{SCHEDULER}.d"
        self.sh(
            f"mkdir -p {drop_in}; cat > {drop_in}/test.conf; systemctl daemon-reload",
            input=f"[Service]\n{settings}\n",
        )
        try:
            self.restart_scheduler()
            yield
        finally:
            self.sh(f"rm -r {drop_in}; systemctl daemon-reload")
            self.restart_scheduler()

    def faulty_scheduler(self):
        """One that obeys /run/fault, and is back at once when it is killed."""
        self.sh("cat > /run/faulty.py", input=(HERE / "faulty_scheduler.py").read_text())
        start = "ExecStart=\nExecStart=/usr/bin/python3 -IS /run/faulty.py\nNotifyAccess=all"
        return self.scheduler_with(start)

    def leftovers(self):
        """All on the host that belongs to no instance, or to one that should not have it."""
        instances = [i for i in self.call(control.INSTANCES) if i.id]
        expected = {f"instances/{i.id}" for i in instances}
        for instance in instances:
            if instance.pid:
                expected |= {f"jails/firecracker/{instance.id}", instance.id, str(instance.pid)}
            for snapshot in self.call(control.SNAPSHOTS, instance=instance.name):
                expected.add(f"instances/{instance.id}/snapshots/{snapshot.id}")
        present = self.sh(
            f"cd {STORAGE}; ls -d instances/* instances/*/snapshots/* jails/*/* scratch/*/ 2>&-; "
            "for i in instances/*; do ls -d $i/disk-* 2>&- | tail -n +2; done; "
            f"cd /sys/fs/cgroup/{layout.VMS_CGROUP}; ls -d */ | tr -d / | grep -vx holder; "
            "grep -lx firecracker /proc/[0-9]*/comm 2>&- | cut -d/ -f3; ip netns list 2>&-; true"
        )
        return set(present.split()) - expected


class Agent:
    def __init__(self, host, name):
        self.host = host
        self.name = name

    def ask(self, path="/", body=None, client=None):
        method, content = ("GET", None) if body is None else ("POST", str(body).encode())
        reply = (client or self.host.client).request(self.name, method, path, body=content)
        answer = reply.read()
        assert reply.status == 200, answer
        return json.loads(answer)

    def write(self, fact):
        return self.ask("/write", fact)

    def facts(self):
        """What it remembers, which must be the same in memory and on disk."""
        state = self.ask()
        assert state["memory"] == state["disk"]
        return state["memory"]

    def call(self, call, **fields):
        return self.host.call(call, instance=self.name, **fields)

    def sh(self, line):
        result = self.call(control.EXEC, command=("sh", "-c", line))
        assert result.status == 0, result
        return result.stdout.decode().strip()

    def sleep(self):
        info = self.call(control.SLEEP)
        assert (info.state, info.pid) == ("asleep", None)
        return info

    def checkpoint(self, name=None):
        return self.call(control.CHECKPOINT, snapshot=name)

    def checkpoints(self):
        return [s for s in self.call(control.SNAPSHOTS) if s.kind == "checkpoint"]

    def manifest(self, snapshot=None):
        """By default, of the sleep snapshot."""
        snapshot = snapshot or self.call(control.SNAPSHOTS)[-1].id
        return self.call(control.SHOW, snapshot=snapshot).manifest

    def events(self, action):
        return self.call(control.AUDIT, action=action)

    def erase(self):
        self.call(control.ERASURE)

    @property
    def info(self):
        return self.call(control.INSTANCE)

    @property
    def directory(self):
        return f"{STORAGE}/instances/{self.info.id}"
