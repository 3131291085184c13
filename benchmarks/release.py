"""Applies an unstartable image, a canary, its promotion and a rollback while users write.

Run it with `make bench NAME=release`. Its last line is JSON; docs/performance.md has the method.

The users' agent is a small one from a Dockerfile, because an emulated host takes a minute to
restart a FastAPI agent. Builds, first requests and wakes are timed with examples/chat.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

from fleetspec import images, spec
from fleetspec.contract import control
from fleetspec.errors import FleetspecError
from tests.support import command, lab_host, oci, releases
from tests.support.lab import Lab

CHAT = {
    "debian": {"pip": "./chat/requirements.txt", "copy": {"./chat": "/app"}},
    "command": ["uvicorn", "--app-dir=/app", "--host=0.0.0.0", "--port=8080", "main:app"],
    "start": "warm",
}
_PAUSE_SECONDS = 5


class Users:
    """Each user writes numbered facts, over one of four connections."""

    def __init__(self, host, count):
        self.host, self.names = host, [f"demo/facts/user-{n}" for n in range(count)]
        self.acknowledged = defaultdict(list)
        self.refused, self.versions = set(), defaultdict(set)

    def write_all(self, names=None, client=None):
        for name in names or self.names:
            fact = os.urandom(4).hex()
            try:
                answer = self.host.agent(name).ask(releases.FACTS, fact, client)
            except (FleetspecError, AssertionError):
                self.refused.add(name)
            else:
                self.acknowledged[name].append(fact)
                self.versions[name].add(answer["version"])

    @contextlib.contextmanager
    def writing(self):
        """`refused` and `versions` are then of this block alone. It ends with a write by all."""
        self.refused, self.versions, done = set(), defaultdict(set), threading.Event()

        def write(names):
            with self.host.connect() as client:
                while not done.wait(_PAUSE_SECONDS):
                    self.write_all(names, client)

        threads = [threading.Thread(target=write, args=(self.names[n::4],)) for n in range(4)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            done.set()
            for thread in threads:
                thread.join()
        self.write_all()

    def on(self, version):
        return {name for name, seen in self.versions.items() if version in seen}

    def lost_writes(self):
        kept = {name: self.host.agent(name).ask(releases.FACTS)["facts"] for name in self.names}
        return sum(f not in kept[name] for name, own in self.acknowledged.items() for f in own)


def timed(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


def builds(lab):
    """The first build begins with an empty cache."""
    fleet = spec.load(lab.directory)
    pins = images.pins.resolve(fleet, {})

    def build():
        images.build(fleet, images.artifact_names(fleet, pins)[1]["chat"], pins=pins)

    code, cache = lab.directory / "chat/main.py", images.cache.root()
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        first = timed(build)
        code.write_text(code.read_text().replace("helpful", "friendly"))
        changed = timed(build)
    os.environ["XDG_CACHE_HOME"] = str(cache.parent)
    return {
        "code_change_over_first_build": round(changed / first, 3),
        "build_seconds": {"first": round(first, 1), "code_change": round(changed, 1)},
    }


def first_requests(host, runs):
    """The first new user comes straight after the apply. Later ones take turns with wakes."""
    firsts, wakes = [], []
    for number in range(runs):
        user = host.agent(f"demo/chat/user-{number}")
        firsts.append(timed(lambda user=user: user.ask("/history")))
        user.sleep()
        wakes.append(timed(lambda user=user: user.ask("/history")))
        user.erase()
    wake = statistics.median(wakes)
    return {
        "first_request_over_wake": round(firsts[0] / wake, 2),
        "later_first_requests_over_wake": round(statistics.median(firsts[1:]) / wake, 2),
        "wake_seconds": round(wake, 2),
    }


def roll_out(lab, host, count):
    users, refusals = Users(host, count), {}
    users.write_all()

    def apply(step, status=0, **keys):
        print(f"applying {step}", flush=True)
        with lab.edit() as fleet:
            agent = fleet["tenants"]["demo"]["agents"]["facts"]
            agent.pop("canary", None)
            agent.update(keys)
        with users.writing():
            done = lab.run("apply", "--yes", timeout=3600, check=not status)
        assert done.returncode == status, done.stdout
        refusals[step] = len(users.refused)

    def restarted():
        return {event.instance for event in host.call(control.AUDIT, action="restart")}

    apply("unstartable", status=1, image="broken")
    hit = users.refused | restarted()
    apply("canary", image="v1", canary={"image": "v2", "share": "20%", "keys": ["user-0"]})
    members = {each.name for each in host.call(control.INSTANCES) if each.canary}
    outside = (users.on(2) | restarted()) - members
    assert members <= users.on(2)
    apply("promotion", image="v2")
    assert users.on(2) == set(users.names)
    apply("rollback", image="v1")
    assert users.on(1) == set(users.names)
    return {
        "lost_writes": users.lost_writes(),
        "users_hit_by_unstartable": len(hit),
        "users_hit_outside_canary": len(outside),
        "writes": sum(map(len, users.acknowledged.values())),
        "users": count,
        "canary_users": len(members),
        "users_refused": refusals,
    }


def measure(lab, base, options):
    shutil.copytree(command.CHECKOUT / "examples/chat", lab.directory / "chat")
    with lab.edit() as fleet:
        fleet["storage"] = {"overcommit": 1000}
        fleet["suspend_policies"] = {"manual": {"idle_after": "1h", "wake_timeout": "120s"}}
        fleet["images"] = {"chat": CHAT, "broken": releases.boxed_image(lab, base, 9, broken=True)}
        fleet["images"].update({f"v{n}": releases.boxed_image(lab, base, n) for n in (1, 2)})
        common = {"per_user": {"max": 100}, "suspend": "manual", "snapshots": "none"}
        fleet["tenants"]["demo"]["agents"] = {
            "chat": {**common, "image": "chat", "hooks": {"after_restore": ["true"]}},
            "facts": {**common, "image": "v1", "memory": "128MiB", "persist": ["/data"]},
        }
    print("timing builds", flush=True)
    result = builds(lab)
    lab.run("apply", "--yes", timeout=1800)
    host = lab_host.Host(lab)
    host.call(control.HEALTH)  # The login is not part of the first request.
    result |= first_requests(host, options.runs)
    print(json.dumps(result), flush=True)
    return roll_out(lab, host, options.users) | result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=20)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as work,
        Lab.running(Path(work, "lab")) as lab,
        oci.registry() as registry,
    ):
        result = measure(lab.only(lab.hosts[0], reset=True), releases.push_base(registry), options)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
