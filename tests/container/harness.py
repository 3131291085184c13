"""What the rollout tests do to a lab, and ask of its hosts."""

import contextlib
import fcntl
import itertools
import os
import shutil
import signal
import subprocess
from pathlib import Path

from fleetspec import resources
from tests.support import command
from tests.support.relay import Relay

HERE = Path(__file__).parent
CANARY = "lab-1"
GROUPS = {"canary": [CANARY], "eu": ["lab-2", "lab-3"], "us": ["lab-4", "lab-5", "lab-6"]}
ONLY_CANARY = ("--group", "canary")
CURRENT = "/etc/fleetspec/current"
SCHEDULER = "fleetspec-scheduler.service"

_revisions = itertools.count(1)


@contextlib.contextmanager
def alone_with_the_labs():
    """No other worker's lab comes or goes meanwhile, which would look like a leak."""
    with open(__file__) as anchor:
        fcntl.flock(anchor, fcntl.LOCK_EX)
        yield


def divide_into_groups(lab):
    """Three groups, and an instance of demo/notes on each host."""
    with lab.edit() as fleet:
        fleet["groups"] = {group: {} for group in GROUPS}
        for group, hosts in GROUPS.items():
            for host in hosts:
                fleet["hosts"][host]["group"] = group
        fleet["rollout"] = [{"group": "canary"}, {"group": "eu", "batch": 1}, {"group": "us"}]
        notes(fleet)["count"] = 6


def notes(fleet):
    return fleet["tenants"]["demo"]["agents"]["notes"]


def revise(lab):
    """Make a change that reaches every host, and return its mark."""
    mark = f"revision-{os.getpid()}-{next(_revisions)}."
    with lab.edit() as fleet:
        notes(fleet)["env"] = {"REVISION": mark}
    return mark


def has(lab, host, mark):
    return mark in lab.ssh(host, f"cat {CURRENT}/agents/demo/*/agent.json").stdout


def release(lab, host=CANARY):
    return lab.ssh(host, f"readlink {CURRENT}").stdout.strip()


def main_pid(lab, unit, host=CANARY):
    return int(lab.ssh(host, f"systemctl show --value -p MainPID {unit}").stdout)


def footprint(lab, host=CANARY):
    """Every file that an apply could write, and the processes that it could restart."""
    return lab.ssh(
        host,
        "find /etc /usr /opt /var/lib/dpkg /var/lib/apt /var/lib/fleetspec/artifacts -xdev "
        r"-printf '%p %m %s %T@ %l\n' 2>&1 | sort | sha256sum; "
        "systemctl show -p InvocationID 'fleetspec-*'",
    ).stdout


def apply(lab, *args, **options):
    return lab.run("apply", "--yes", *args, **options)


def assert_settled(lab, *args, **options):
    assert lab.run("plan", "--check", *args, **options).stdout.endswith("No changes.\n")


@contextlib.contextmanager
def applying(lab, *args, until, env=None):
    """A running apply that has just printed `until`. It is killed after the block."""
    process = lab.start("apply", "--yes", *args, env=env)
    try:
        seen = ""
        for line in process.stdout:
            seen += line
            if until in line:
                break
        assert until in seen, seen + process.stderr.read()
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            command.finish(process, check=False)


def kill_at(lab, stage, *args, host=CANARY, env=None):
    with applying(lab, *args, until=f"{host}  {stage} ", env=env):
        pass


@contextlib.contextmanager
def on_host(lab, host, do, undo):
    lab.ssh(host, do)
    try:
        yield
    finally:
        lab.ssh(host, undo)


def reroute(lab, host, port):
    with lab.edit() as fleet:
        fleet["hosts"][host].update(address="127.0.0.1", ssh={"port": port})


def relay_to_canary(lab, **options):
    """Lets an apply in, but not the new connection of its health gate."""
    relay = Relay(lab.record.host(CANARY).address, connections=1, **options)
    reroute(lab, CANARY, relay.port)
    return relay


def other_version(directory, line, module="scheduler/__init__.py"):
    """The environment for a copy of fleetspec in which a module ends with `line`."""
    package = directory / "src/fleetspec"
    shutil.copytree(resources.PACKAGE, package)
    for name in ("deploys", "policies", "templates", "requirements"):
        (directory / name).symlink_to(resources.shipped(name))
    entry = package / module
    entry.write_text(f"{entry.read_text()}\n{line}\n")
    return {"PYTHONPATH": str(package.parent), "PYTHONDONTWRITEBYTECODE": ""}


def git(lab, *args):
    identity = ("-c", "user.name=test", "-c", "user.email=test@fleetspec.invalid")
    line = ["git", *identity, "-c", "commit.gpgsign=false", *args]
    return subprocess.run(
        line, cwd=lab.directory, check=True, capture_output=True, text=True
    ).stdout
