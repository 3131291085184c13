"""Replaced storage and a shorter `expire_after`, through the real commands on one host."""

import contextlib
import subprocess

import pytest

from tests.container.harness import CANARY as HOST
from tests.container.harness import CURRENT, SCHEDULER, apply, assert_settled, kill_at
from tests.support.lab import Lab
from tests.support.stores import OPERATOR_PASSWORD, Minio
from tests.support.waiting import eventually, fails

pytestmark = pytest.mark.full

STORAGE = "/var/lib/fleetspec"
# Container hosts boot no guests, so this gives a user a disk, and a last use long ago.
PLANT = f"""
import asyncio, pathlib, sys
from fleetspec.scheduler.lifecycle import disks
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system import release

async def plant():
    manager = InstanceManager(release.load(pathlib.Path("{CURRENT}")))
    instance = await manager.registry.find(sys.argv[1], new_user=True)
    async with manager.lock(instance) as locked:
        await locked.store()
        (disk := manager.storage.scratch() / "disk").write_bytes(b"remembered")
        await disks.give_disk(locked, disk)
        locked.used = 1.0
        await locked.commit(state="stopped", boot=locked.wanted_boot)

asyncio.run(plant())
"""


@contextlib.contextmanager
def forwarded(lab, port):
    """This machine's loopback port, at the same port of the host's loopback."""
    options = ["-F", lab.ssh_config, "-oControlPath=none", "-oExitOnForwardFailure=yes"]
    line = ["ssh", *options, f"-R127.0.0.1:{port}:127.0.0.1:{port}", HOST, "echo ready && cat"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tunnel:
        assert tunnel.stdout.readline() == b"ready\n"
        yield


@pytest.fixture(scope="module")
def one_host(tmp_path_factory):
    directory = tmp_path_factory.mktemp("losses") / "lab"
    with Minio() as minio, Lab.running(directory, kind="container") as lab:
        keys = {"access_key": Minio.ACCESS_KEY, "secret_key": OPERATOR_PASSWORD}
        for name, value in keys.items():
            (lab.directory / "secrets" / name).write_text(value)
        with lab.edit() as fleet:
            files = {name: {"file": f"secrets/{name}"} for name in keys}
            fleet["backup"] = {"url": "s3://vault/fleet", "endpoint": minio.url, **files}
            for name in ("kept", "visitors"):
                agent = {"image": "notes", "per_user": {"max": 8}}
                fleet["tenants"]["demo"]["agents"][name] = agent
        with forwarded(lab, minio.port):
            apply(lab)
            yield lab


def plant(lab, name):
    launcher = lab.ssh(HOST, f"cat {CURRENT}/bin/fleetspec-host").stdout
    program = launcher.partition("if sys.argv")[0] + PLANT
    lab.ssh(HOST, f"systemctl stop {SCHEDULER} && python3 -IS - {name}", input=program)
    lab.ssh(HOST, f"systemctl start {SCHEDULER}")


def names(lab):
    return {each["name"] for each in lab.json("agent", "list")}


def test_an_emptied_volume_is_refused_and_then_recovered(one_host):
    lab, lock = one_host, one_host.directory / "fleet.lock"
    plant(lab, "demo/kept/ann")
    lab.run("host", "backup")
    assert f"storage {HOST} {lab.ssh(HOST, f'cat {STORAGE}/storage-id').stdout}" in lock.read_text()
    lab.ssh(HOST, f"systemctl stop {SCHEDULER} && find {STORAGE} -mindepth 1 -delete")

    assert f"`fleetspec host recover {HOST}`" in fails(lab, "apply", "--yes")
    assert lab.ssh(HOST, f"ls {STORAGE}").stdout == ""
    assert "demo/kept/ann" in lab.run("host", "recover", HOST, "--yes").stdout
    assert lab.ssh(HOST, f"cat {STORAGE}/instances/*/disk-*").stdout == "remembered"
    assert_settled(lab)
    apply(lab, "--locked")


def test_a_shorter_expire_after_needs_the_flag_and_waits_for_the_soak(one_host):
    lab, user = one_host, "demo/visitors/bob"
    plant(lab, user)
    with lab.edit() as fleet:
        fleet["tenants"]["demo"]["agents"]["visitors"]["per_user"]["expire_after"] = "10s"
        fleet["rollout"] = [{"group": "default", "soak": "1h"}]
    assert "give `--allow-destroy demo/visitors`" in fails(lab, "apply", "--yes")

    kill_at(lab, "done", "--allow-destroy", "demo/visitors")
    with lab.edit() as fleet:
        del fleet["rollout"]
    assert lab.json("plan")["hosts"][HOST]["expires"] == [user]
    apply(lab, "--allow-destroy", "demo/visitors")
    eventually(lambda: user not in names(lab))
    assert_settled(lab)
