import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from fleetspec.contract import layout
from fleetspec.images import fallback
from fleetspec.lab import rootfs, state
from tests.container.harness import alone_with_the_labs
from tests.support import command
from tests.support.command import fleetspec
from tests.support.lab import Lab

CONTAINER = ("--kind", "container")


@pytest.fixture(autouse=True)
def alone():
    with alone_with_the_labs():
        yield


def traces():
    """All that labs can leave on this machine."""
    patterns = {
        "/run/netns": "fleetspec-lab-*",
        "/sys/class/net": "fleetlab*",
        "/sys/fs/cgroup": "fleetspec-lab-*",
        "/sys/fs/cgroup/unified": "fleetspec-lab-*",
        "/run/systemd/nspawn": "**/*lab*",
        state.LABS: "*",
    }
    found = {str(path) for top, pattern in patterns.items() for path in Path(top).glob(pattern)}
    found |= {line for line in Path("/proc/mounts").read_text().splitlines() if "-lab" in line}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            lab = re.search(r"fleetspec-lab-\w+", (process / "cgroup").read_text())
            if lab and (process / "cmdline").read_bytes():
                found.add(f"processes of {lab[0]}")
    return found


@pytest.fixture
def directory(tmp_path):
    """A directory for a lab. The test fails if its labs leave anything behind."""
    before = traces()
    yield tmp_path / "lab"
    left = traces() - before
    fleetspec("lab", "down", tmp_path / "lab")
    assert left == set()


class TestARunningLab:
    @pytest.fixture(scope="class")
    @staticmethod
    def pair(tmp_path_factory):
        awkward = tmp_path_factory.mktemp("lab") / ("it's a long, odd: $name %d " * 6).strip()
        with Lab.running(awkward, kind="container", hosts=2) as lab:
            yield lab

    def test_hosts_start_bare_and_sealed(self, pair):
        host = pair.testinfra("lab-2")
        assert host.check_output("hostname") == "lab-2"
        assert not [
            name for name in ("firecracker", "nft", "socat", "python3") if host.exists(name)
        ]
        assert not host.file(layout.CONFIG_ROOT).exists
        assert host.check_output("ip -4 route show default; ip -6 route show default") == ""
        assert host.check_output("systemctl is-system-running") == "running"

    @pytest.mark.full
    def test_ops_can_install_what_a_host_needs(self, pair):
        install = f"apt-get update && apt-get install -y {' '.join(layout.PACKAGES)}"
        pair.ssh("lab-1", f"su ops -c \"sudo -n sh -c '{install}'\"")
        assert "nftables" in pair.ssh("lab-1", "nft --version").stdout

    def test_ssh_passes_input_output_and_status(self, pair):
        line = "tr a-z A-Z; id -u >&2; exit 7"
        done = pair.run("lab", "ssh", ".", "lab-1", "--", line, input="hello", check=False)
        assert (done.returncode, done.stdout, done.stderr) == (7, "HELLO", "0\n")

    def test_ssh_keeps_several_arguments_as_given(self, pair):
        done = pair.run(
            "lab", "ssh", ".", "lab-1", "--", "printf", "[%s]", "a b", "$HOME", "--help"
        )
        assert done.stdout == "[a b][$HOME][--help]"

    def test_ssh_to_an_unknown_host_lists_the_known(self, pair):
        done = pair.run("lab", "ssh", ".", "lab-9", "--", "true", check=False)
        assert done.returncode == 2
        assert "lab-1, lab-2" in done.stderr

    def test_one_host_is_a_jump_host_for_another(self, pair):
        ssh = ["ssh", "-F", pair.ssh_config, "-J", "ops@lab-1", "ops@lab-2", "echo $SSH_CLIENT"]
        client = subprocess.check_output(ssh, text=True, timeout=60).split()[0]
        assert client == pair.record.host("lab-1").address

    @pytest.mark.full
    def test_only_a_lab_host_may_get_the_fallback_firecracker(self, pair):
        """lab-2 passes for a server while its login key is in the usual place instead."""
        keys, usual = f"/{rootfs.AUTHORIZED_KEYS}", ".ssh/authorized_keys"
        for home in ("/root", f"/home/{rootfs.USER}"):
            pair.ssh("lab-2", f"install -D -m 644 {keys} {home}/{usual}")
        pair.ssh("lab-2", f"rm {keys}")
        (pair.directory / "lab.tgz").touch()
        try:
            with pair.restoring_fleet():
                with pair.edit() as fleet:
                    fleet["firecracker"] = {
                        "version": fallback.VERSION,
                        "archive": "./lab.tgz",
                        "sha256": fallback.USUAL_SHA256,
                        "allow_unsupported": True,
                    }
                done = pair.run("plan", check=False)
        finally:
            pair.ssh("lab-2", f"cp /root/{usual} {keys}")
            (pair.directory / "lab.tgz").unlink()
        assert (done.returncode, done.stderr.count(fallback.REFUSAL)) == (1, 1)
        assert f"lab-2: {fallback.REFUSAL}" in done.stderr

    def test_a_second_up_is_refused_and_harms_nothing(self, pair):
        done = pair.run("lab", "up", ".", *CONTAINER, check=False)
        assert done.returncode == 2
        assert "has a lab already" in done.stderr
        pair.run("validate")
        pair.ssh("lab-1", "true")

    def test_another_lab_comes_and_goes_beside_it(self, pair, tmp_path):
        before = traces()
        try:
            fleetspec("lab", "up", tmp_path, *CONTAINER)
            assert Lab(tmp_path).record.hosts[0].address != pair.record.hosts[0].address
        finally:
            fleetspec("lab", "down", tmp_path)
        assert traces() == before
        assert list(tmp_path.iterdir()) == []
        pair.ssh("lab-1", "true")


def test_down_leaves_nothing_and_can_be_repeated(directory):
    before = traces()
    fleetspec("lab", "up", directory, *CONTAINER, timeout=600)
    assert traces() > before
    assert "the lab is gone" in fleetspec("lab", "down", directory).stdout
    assert "no lab is up" in fleetspec("lab", "down", directory).stdout
    assert not directory.exists()


def test_down_finds_a_lab_whose_directory_was_deleted(directory):
    fleetspec("lab", "up", directory, *CONTAINER, timeout=600)
    shutil.rmtree(directory)
    assert "the lab is gone" in fleetspec("lab", "down", directory).stdout


@pytest.mark.full
@pytest.mark.parametrize("kind", ["container", "vm"])
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_up_leaves_nothing(directory, kind, ending):
    up = command.start("lab", "up", directory, "--kind", kind, "--hosts", 3)
    record = directory / state.RUN_LINK / "lab-1/process"
    while up.poll() is None and not record.exists():
        time.sleep(0.005)
    cmdline = Path("/proc", record.read_text().splitlines()[1].split()[0], "cmdline")
    os.killpg(up.pid, ending)
    assert command.finish(up, check=False).returncode != 0
    if ending == signal.SIGKILL:
        fleetspec("lab", "down", directory)
    assert not directory.exists()
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        assert cmdline.read_bytes() == b""


def test_a_failed_up_says_why_and_leaves_nothing(directory, tmp_path):
    broken = tmp_path / "systemd-nspawn"
    broken.write_text("#!/bin/sh\necho this kernel will not do >&2\n")
    broken.chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = fleetspec("lab", "up", directory, *CONTAINER, env=path, timeout=600, check=False)
    assert done.returncode == 1
    assert "lab-1: it is not running" in done.stderr
    assert "this kernel will not do" in done.stderr
    assert not directory.exists()


def test_up_refuses_a_directory_with_another_fleet(directory):
    fleetspec("init", directory)
    before = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    done = fleetspec("lab", "up", directory, *CONTAINER, check=False)
    assert done.returncode == 2
    assert "holds a fleet already" in done.stderr
    fleetspec("lab", "down", directory)
    assert {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()} == before
