"""Quick ways to ask a vm lab host and its agents. They skip the command's start-up."""

import contextlib
import json
import shlex
from pathlib import Path

from fleetspec import spec
from fleetspec.client import HostClient
from fleetspec.contract import control, layout

STORAGE = layout.DEFAULT_STORAGE
SCHEDULER = layout.SCHEDULER_UNIT
TOKEN = "planted-token-5f2c9a"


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
        """Run a scheduler that obeys /run/fault, and is back at once when it is killed."""
        source = Path(__file__).with_name("faulty_scheduler.py")
        self.sh("cat > /run/faulty.py", input=source.read_text())
        start = "ExecStart=\nExecStart=/usr/bin/python3 -IS /run/faulty.py\nNotifyAccess=all"
        return self.scheduler_with(start)

    def firecracker(self):
        """Return the directory name of the Firecracker that new VMs on this host use."""
        config = json.loads(self.sh(f"cat {layout.CURRENT}/{layout.HOST_FILE}"))
        return config["artifacts"]["firecracker"]

    def leftovers(self):
        """All on the host that belongs to no instance, or to one that should not have it."""
        instances = [i for i in self.call(control.INSTANCES) if i.id]
        expected = {f"instances/{i.id}" for i in instances}
        expected |= {f"jails/firecracker/{layout.SPARE_JAIL}", layout.SPARE_JAIL}
        for instance in instances:
            if instance.pid:
                expected |= {f"jails/firecracker/{instance.id}", instance.id, str(instance.pid)}
            for snapshot in self.call(control.SNAPSHOTS, instance=instance.name):
                expected.add(f"instances/{instance.id}/snapshots/{snapshot.id}")
        present = self.sh(
            f"cd {STORAGE}; ls -d instances/* instances/*/snapshots/* jails/*/* scratch/*/ 2>&-; "
            "for i in instances/*; do ls -d $i/disk-* 2>&- | tail -n +2; done; "
            f"cd /sys/fs/cgroup/{layout.VMS_CGROUP}; ls -d */ | tr -d / | grep -vx holder; "
            "for pid in $(grep -lx firecracker /proc/[0-9]*/comm 2>&- | cut -d/ -f3); do "
            f"grep -qs '/{layout.SPARE_JAIL}$' /proc/$pid/cgroup || echo $pid; done; "
            "ip netns list 2>&-; true"
        )
        return set(present.split()) - expected


class Agent:
    def __init__(self, host, name, since=None):
        """`events` leaves out what happened under this name before `since`."""
        self.host = host
        self.name = name
        self.since = since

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
        return self.call(control.AUDIT, action=action, since=self.since)

    def erase(self):
        self.call(control.ERASURE)

    @property
    def info(self):
        return self.call(control.INSTANCE)

    @property
    def directory(self):
        return f"{STORAGE}/instances/{self.info.id}"
