"""Two vm hosts as one fleet, with an ingress on each and this machine's MinIO in their reach."""

import contextlib
import http.client
import json
import threading
from collections import defaultdict

from fleetspec.contract import control
from tests.support import lab_host, lab_ingress, lab_services
from tests.support.stores import OPERATOR_PASSWORD, Minio

BUCKET_PORT = 9000


class Member(lab_host.Host):
    """One host, with its tunnels, which do not outlive its power."""

    def __init__(self, lab, name, servers):
        super().__init__(lab)
        self.name, self._servers, self._tunnels = name, servers, contextlib.ExitStack()

    def plug_in(self):
        for port, url in self._servers.items():
            self._tunnels.enter_context(lab_services.forwarded(self.lab, port, url, self.name))
        self.app = self._tunnels.enter_context(lab_ingress.connected(self.lab, self.name))

    def unplug(self):
        self.disconnect()
        self._tunnels.close()

    def names(self):
        return {each.name for each in self.call(control.INSTANCES) if each.state != "new"}


def declare(lab, fleet):
    """Add an ingress and a backup. Return an agent that keeps facts and calls services."""
    declare_backup(lab, fleet)
    return lab_services.declare(lab, fleet)


def declare_backup(lab, fleet):
    lab_ingress.declare(lab, fleet)
    for name, value in (("id", Minio.ACCESS_KEY), ("secret", OPERATOR_PASSWORD)):
        (lab.directory / "secrets" / name).write_text(value)
    fleet["backup"] = {
        "url": "s3://vault/lab",
        "endpoint": f"http://127.0.0.1:{BUCKET_PORT}",
        "access_key": {"file": "secrets/id"},
        "secret_key": {"file": "secrets/secret"},
        "every": "1h",
    }


@contextlib.contextmanager
def applied(lab, servers=()):
    """Apply the fleet and yield its hosts. `servers` maps more ports on them to local URLs."""
    with contextlib.ExitStack() as stack:
        bucket = stack.enter_context(Minio())
        servers = {BUCKET_PORT: bucket.url, **dict(servers)}
        members = [Member(lab, name, servers) for name in lab.hosts]
        for member in members:
            member.bucket = bucket
            stack.callback(member.unplug)
            member.plug_in()
        lab.run("apply", "--yes")
        yield members


def set_state(member, state):
    with member.lab.edit() as fleet:
        fleet["hosts"][member.name]["state"] = state


def write(member, name, fact):
    member.app.ask(name, "/write", json.dumps({"fact": fact}))


def facts(member, name):
    state = member.app.ask(name, "/facts")
    assert state["memory"] == state["disk"]
    return state["memory"]


class Load:
    """Writes numbered facts to each instance in turn, through each door in turn."""

    def __init__(self, members, names, writers=2, pause=1):
        self.acknowledged, self.refused = defaultdict(list), []
        self._members, self._pause, self._done = members, pause, threading.Event()
        self._threads = [
            threading.Thread(target=self._write, args=(names[n::writers],)) for n in range(writers)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def missing(self, member):
        kept = {name: facts(member, name) for name in self.acknowledged}
        return [(n, f) for n, own in self.acknowledged.items() for f in own if f not in kept[n]]

    def _write(self, names):
        number = 0
        while not self._done.wait(self._pause):
            number += 1
            name, fact = names[number % len(names)], f"{id(self):x}-{number}"
            door = self._members[number // len(names) % len(self._members)]
            try:
                with door.app.send(name, "/write", json.dumps({"fact": fact})) as reply:
                    answer = json.load(reply)
            except (OSError, ValueError, http.client.HTTPException) as error:
                self.refused.append((name, repr(error)))
            else:
                if reply.status == 200:
                    self.acknowledged[name].append(fact)
                else:
                    self.refused.append((name, answer))
