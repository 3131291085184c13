"""`fleetspec doctor`, on a PATH of stand-ins for programs."""

import json
import os
import platform
import shutil
import subprocess
import tempfile
from types import SimpleNamespace

import pytest

from fleetspec.images import apt, bundle, docker_build
from fleetspec.troubleshooting import machine_checks
from tests.support import specs

PROGRAMS = "git mmdebstrap tar2sqfs apt-get apt-cache apt-config dpkg unshare newuidmap newgidmap"
RESTRICTION = machine_checks.APPARMOR_RESTRICTION.name
SECRET = "planted-" + "4f9a1c07d2e8b635" * 2


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    path = tmp_path_factory.mktemp("ssh") / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path


class Machine:
    def __init__(self, root, key):
        self.root, self.bin = root, root / "bin"
        self.volume = SimpleNamespace(f_bavail=2**30, f_frsize=4096, f_flag=0)
        self.bin.mkdir()
        for name in PROGRAMS.split():
            self.install(name)
        for name in ("ssh", "ssh-keygen"):
            (self.bin / name).symlink_to(shutil.which(name))
        for name in ("keyring", "ids"):
            (root / name).write_text("1000:100000:65536\n")
        host_key = " ".join(key.with_suffix(".pub").read_text().split()[:2])
        hosts = {"alpha": specs.host("alpha", host_key=host_key, ssh={"key": str(key)})}
        self.spec = specs.document(hosts=hosts)

    def install(self, name, script=""):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def complaints(self, *, with_fleet=False):
        options = ["-f", specs.write(self.root / "fleet", self.spec)] * with_fleet
        done = specs.run("doctor", "--json", *options)
        found = [each for each in json.loads(done.stdout)["findings"] if each["level"] != "ok"]
        assert done.returncode == any(each["level"] == "problem" for each in found)
        assert SECRET not in done.stdout + done.stderr
        return "\n".join(f"{each['level']} {each['check']}: {each['text']}" for each in found)


@pytest.fixture
def machine(tmp_path, monkeypatch, key):
    """It has all that a build without root needs."""
    machine = Machine(tmp_path, key)
    for name, value in {"PATH": machine.bin, "HOME": tmp_path, "SALES_KEY": SECRET}.items():
        monkeypatch.setenv(name, str(value))
    for name in ("SSH_AUTH_SOCK", "FLEETSPEC_FLEET", bundle.VARIABLE, docker_build.ENGINE_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(apt, "DEBIAN_KEYRING", tmp_path / "keyring")
    monkeypatch.setattr(machine_checks, "SUBORDINATE_IDS", [tmp_path / "ids"])
    monkeypatch.setattr(machine_checks, "APPARMOR_RESTRICTION", tmp_path / RESTRICTION)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(os, "statvfs", lambda _: machine.volume)
    monkeypatch.chdir(tmp_path)
    return machine


def test_a_complete_machine_has_nothing_to_fix_and_is_not_changed(machine):
    assert machine.complaints() == machine.complaints(with_fleet=True) == ""
    assert not (machine.root / "cache").exists()
    assert specs.run("doctor").stdout.endswith("No problem, and 0 warnings.\n")


@pytest.mark.parametrize(
    ("missing", "start", "remedy"),
    [
        ("bin/tar2sqfs", "problem build tools", "apt-get install squashfs-tools-ng"),
        ("bin/git", "warning git", "apt-get install git"),
        ("bin/ssh", "warning ssh", "apt-get install openssh-client"),
        ("bin/newuidmap", "warning namespaces", "apt-get install uidmap"),
        ("ids", "warning namespaces", "usermod --add-subuids"),
        ("keyring", "problem archive keys", "apt-get install debian-archive-keyring"),
    ],
)
def test_what_is_missing_is_named_with_its_remedy(machine, missing, start, remedy):
    (machine.root / missing).unlink()
    (said,) = machine.complaints().splitlines()
    assert said.startswith(start) and remedy in said


def test_restricted_namespaces_are_a_problem_for_a_debian_image(machine):
    machine.install("unshare", "exit 1")
    (machine.root / RESTRICTION).write_text("1\n")
    said = machine.complaints(with_fleet=True)
    assert said.startswith("problem namespaces") and f"sysctl kernel.{RESTRICTION}=0" in said


def test_the_cache_and_the_temporary_directory_need_space_and_exec(machine):
    machine.volume.f_bavail = 2**19
    assert "warning cache" in machine.complaints()
    machine.volume.f_bavail = 2**10
    assert "run `fleetspec cache prune`" in machine.complaints().partition("problem cache")[2]
    machine.volume.f_flag = os.ST_NOEXEC
    assert f"{tempfile.gettempdir()} is mounted noexec" in machine.complaints()
    (machine.root / "cache").touch()
    assert "cannot create files in" in machine.complaints()


def test_a_mac_is_told_to_take_artifacts_and_not_to_install_debians_tools(machine, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    (machine.bin / "mmdebstrap").unlink()
    (said,) = machine.complaints().splitlines()
    assert "macOS" in said and "fleetspec build --out" in said
    monkeypatch.setenv(bundle.VARIABLE, str(machine.root))
    assert machine.complaints().startswith("problem artifacts")
    (machine.root / bundle.DIGESTS).touch()
    assert machine.complaints() == ""


def test_a_dockerfile_needs_an_engine_that_works(machine):
    specs.write(machine.root / "fleet", 'FROM scratch\nCMD ["/app"]\n', "web/Dockerfile")
    machine.spec["images"]["web"] = {"build": "./web"}
    assert "apt-get install buildah" in machine.complaints(with_fleet=True)
    machine.install("docker", "echo the daemon is down; exit 1")
    assert "the daemon is down" in machine.complaints(with_fleet=True)
    machine.install("podman")
    assert machine.complaints(with_fleet=True) == ""


def test_each_secret_and_key_that_is_lacking_is_named(machine):
    machine.install("vault", f"echo {SECRET}; exit 3")
    secrets = {"A": {"env": "NOT_SET_ANYWHERE"}, "B": {"command": ["vault", SECRET]}}
    machine.spec["tenants"]["sales"]["agents"]["clerk"]["secrets"] = secrets
    alpha = machine.spec["hosts"]["alpha"]
    machine.spec["hosts"]["beta"] = specs.host("beta", ssh=alpha["ssh"])
    alpha["ssh"] = {"key": "./lost-key"}
    said = machine.complaints(with_fleet=True)
    assert "NOT_SET_ANYWHERE is not set" in said and "vault failed with status 3" in said
    assert "beta: no host key is known" in said and "alpha: there is no key to log in" in said


def test_a_bad_spec_is_one_more_finding(machine):
    machine.spec["tenants"]["sales"]["agents"]["clerk"]["image"] = "wbe"
    (machine.bin / "git").unlink()
    said = machine.complaints(with_fleet=True)
    assert "warning git" in said and "problem spec" in said
