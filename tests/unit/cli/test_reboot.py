"""`host reboot`, on stand-ins for hosts."""

import re
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from fleetspec.contract import control
from fleetspec.errors import HostLockedError
from fleetspec.rollout import host_reboot, kernel_updates, reboot_waves, reboots
from fleetspec.ssh.connection import Result
from fleetspec.ssh.errors import RefusedError, UnreachableError
from tests.support import specs

OLD, PATCHED, NEXT_SERIES = "6.12.9+deb13-amd64", "6.12.48+deb13-amd64", "6.18.1+deb13-amd64"
NAMES = ("a", "b", "c", "d")


@dataclass
class Machine:
    """It stands in for the connection to a host, for its lock and for its scheduler."""

    name: str
    log: list
    kernel: str = OLD
    installed: list = field(default_factory=lambda: [OLD])
    offered: str | None = None
    boots: int = 0
    mark: str = ""
    stranded: dict = field(default_factory=dict)
    faults: set = field(default_factory=set)
    alive = True

    def __enter__(self):
        if "unreachable" in self.faults:
            raise UnreachableError(self.name, "cannot reach it")
        return self

    def __exit__(self, *_):
        pass

    close = release = __exit__

    @property
    def host(self):
        return self

    def locked(self):
        if "locked" in self.faults:
            raise HostLockedError(f"{self.name}: locked by another")
        return self

    def fenced(self, argv):
        return argv

    def run(self, argv, timeout=None):
        step, *arguments = argv[4:] if argv[0] == "bash" else argv[1:]
        step = "read" if step == "boot" else step
        if step in self.faults:
            return Result(100, b"", b"E: the mirror is down")
        return Result(0, (getattr(self, f"_{step}")(*arguments) or "").encode(), b"")

    def call(self, call, request=None, timeout=None):
        if call is control.PROBE and self.boots and "probe" in self.faults:
            raise RefusedError(self.name, "failed", "KVM is gone")
        is_broken = bool(self.boots and "agent" in self.faults)
        clerk = control.InstanceInfo(
            name="sales/clerk",
            tenant="sales",
            agent="clerk",
            key="",
            host=self.name,
            state="awake",
            pid=7,
            generation=self.boots,
            coherent=not is_broken,
            problem="its hook failed" if is_broken else None,
        )
        health = control.Health(version="", digest="", runtime="")
        replies = {"instances": [clerk], "health": health, "stranded": self.stranded}
        return replies.get(call.name, {})

    def _read(self):
        lines = [f"id {self.boots}", f"kernel {self.kernel}", "uptime 40", f"mark {self.mark}"]
        return "\n".join(lines + [f"installed vmlinuz-{each}" for each in self.installed])

    def _pending(self):
        return self.offered and f"Inst linux-image-{self.offered} (1)\nInst linux-image-amd64 (1)"

    def _patch(self):
        self.log.append(f"patch {self.name}")
        self.installed, self.offered = [*self.installed, self.offered], None

    def _mark(self, text):
        self.mark = text

    def _unmark(self):
        self.mark = ""

    def _show(self, *_):
        return f"InvocationID={self.boots}"

    def _reboot(self):
        self.log.append(self.name)
        self.boots += 1
        if "boot loader" not in self.faults:
            self.kernel = self.installed[-1]
        if "microcode" in self.faults or self.kernel == NEXT_SERIES:
            self.stranded = {"sales/clerk": "it was saved under something else"}


class Site(dict):
    def __init__(self, directory):
        self.directory, self.log = directory, []
        super().__init__({name: Machine(name, self.log) for name in NAMES})
        self.roll_out(batch=1)

    def roll_out(self, **stage):
        hosts = {name: specs.host(name, group="eu") for name in NAMES}
        rollout = [{"group": "eu", **stage}]
        specs.write(self.directory, specs.document(hosts=hosts, groups={"eu": {}}, rollout=rollout))

    def reboot(self, *options, yes=True):
        self.log.clear()
        return specs.run("host", "reboot", *options, *["--yes"] * yes, "-f", self.directory)

    def soak(self, seconds):
        self.log.append(f"soak {seconds:g}")


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path)
    for module in (host_reboot, reboots):
        monkeypatch.setattr(module, "Connection", lambda host: site[host.name])
        monkeypatch.setattr(module, "Control", lambda machine: machine)
    monkeypatch.setattr(host_reboot, "HostLock", Machine.locked)
    monkeypatch.setattr(reboots, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(reboot_waves, "time", SimpleNamespace(sleep=lambda s: site.soak(s)))
    return site


def test_a_group_reboots_in_its_waves_and_soaks_after_each(site):
    site.roll_out(batch="50%", soak="5m")
    done = site.reboot("--group", "eu")
    assert done.returncode == 0, done.stderr
    assert [set(site.log[:2]), site.log[2]] == [{"a", "b"}, "soak 300"]
    assert [set(site.log[3:5]), *site.log[5:]] == [{"c", "d"}, "soak 300"]
    assert "Rebooted 4 of 4 hosts" in done.stdout
    assert not any(machine.mark for machine in site.values())


def test_patching_installs_just_before_each_reboot_and_skips_hosts_with_nothing_new(site):
    site["a"].offered = site["d"].offered = PATCHED
    site["b"].installed.append(PATCHED)
    planned = site.reboot("--group", "eu", "--patch", "--dry-run")
    assert (site.log, re.findall(r"Wave \d \(eu\): (\w)", planned.stdout)) == ([], list("abd"))
    done = site.reboot("--group", "eu", "--patch")
    assert site.log == ["patch a", "a", "b", "patch d", "d"]
    assert f"from {OLD} to {PATCHED}, so none loses its memory" in done.stdout
    assert (site.reboot("--group", "eu", "--patch").returncode, site.log) == (0, [])


@pytest.mark.parametrize("target", [["a"], ["--group", "eu"]])
def test_it_asks_first_and_says_whether_the_kernel_loses_memory(site, target):
    assert (site.reboot(*target, yes=False).returncode, site.log) == (2, [])
    site["a"].offered = NEXT_SERIES
    asked = site.reboot(*target, "--patch", yes=False)
    assert (asked.returncode, site.log) == (2, [])
    assert "lose their memory to a new kernel: 1\n" in asked.stdout
    assert (site.reboot(*target, "--patch").returncode, site.log) == (0, ["patch a", "a"])


def test_a_kernel_that_appears_after_the_survey_is_not_booted_unasked(site):
    site.roll_out(batch=1, soak="1s")
    site.soak = lambda _: site["b"].installed.append(NEXT_SERIES)
    done = site.reboot("--group", "eu")
    assert site.log == ["a"]
    assert "b: not rebooted, as the kernel" in done.stderr


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("probe", "the probe VM failed: KVM is gone"),
        ("microcode", "the memory of 1 sleeper cannot run"),
        ("agent", "did not come back (its hook failed)"),
        ("boot loader", f"it booted the kernel {OLD}, and not {PATCHED}"),
        ("patch", "E: the mirror is down"),
    ],
)
def test_a_failure_stops_the_waves(site, fault, cause):
    for machine in site.values():
        machine.offered = PATCHED
    site["b"].faults.add(fault)
    done = site.reboot("--group", "eu", "--patch")
    assert (done.returncode, site["c"].boots, site["c"].offered) == (1, 0, PATCHED)
    assert cause in done.stderr
    assert "its max_failures is 0. Not attempted: c, d." in done.stderr


@pytest.mark.parametrize("fault", ["probe", "microcode"])
def test_a_rerun_goes_on_only_once_the_failed_host_is_healthy(site, fault):
    site["b"].faults.add(fault)
    site.reboot("--group", "eu")
    assert (site.reboot("--group", "eu").returncode, site.log) == (1, [])
    site["b"].faults, site["b"].stranded = set(), {}
    assert (site.reboot("--group", "eu").returncode, site.log) == (0, ["c", "d"])
    assert (site.reboot("--group", "eu").returncode, site.log) == (0, list(NAMES))


def test_a_rerun_after_an_interruption_finishes_the_soak_and_reboots_no_host_twice(site):
    def interrupt(_):
        raise KeyboardInterrupt

    site.roll_out(batch=3, soak="100s")
    site.soak = interrupt
    assert "Run the command again" in site.reboot("--group", "eu").stderr
    del site.soak
    assert site.reboot("--group", "eu").returncode == 0
    assert site.log == ["soak 60", "d", "soak 100"]


def test_a_host_that_is_down_already_counts_before_any_other_goes_down(site):
    site["d"].faults.add("unreachable")
    assert (site.reboot("--group", "eu").returncode, site.log) == (1, [])
    site.roll_out(batch=1, max_failures=1)
    assert (site.reboot("--group", "eu").returncode, site.log) == (1, ["a", "b", "c"])


def test_a_locked_host_stops_it_before_anything_changes(site):
    site["c"].faults.add("locked")
    assert (site.reboot("--group", "eu").returncode, site.log) == (4, [])


@pytest.mark.parametrize(
    "options", [[], ["a", "--group", "eu"], ["--group", "us"], ["--group", "eu", "--wait", "0"]]
)
def test_a_wrong_command_line_reboots_nothing(site, options):
    assert (site.reboot(*options).returncode, site.log) == (2, [])


def test_kernels_are_read_from_the_names_of_packages():
    updates = kernel_updates.Updates(
        (
            "linux-image-generic",
            "linux-headers-6.8.0-200-generic",
            "linux-image-6.8.0-200-generic-dbg",
            "linux-image-unsigned-6.8.0-100-generic",
            "linux-image-6.8.0-99-generic-unsigned",
        )
    )
    assert updates.kernels == ["6.8.0-100-generic", "6.8.0-99-generic"]
    assert kernel_updates.newest(updates.kernels) == "6.8.0-100-generic"
