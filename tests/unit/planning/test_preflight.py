"""Storage that would not last, warnings about a host's tuning, and the units' limit on swap."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from fleetspec.contract import layout
from fleetspec.engine import scripts
from fleetspec.placement.placer import place
from fleetspec.planning import observed, preflight
from fleetspec.render.desired import desired_hosts
from tests.support import specs
from tests.support.plans import FIT


@pytest.fixture(scope="module")
def desired():
    fleet = specs.load(specs.document({"clerk": {}}, {"alpha": specs.host("alpha")}))
    return desired_hosts(fleet, place(fleet), specs.ARTIFACTS, {"web": "image-1"})["alpha"]


@pytest.mark.parametrize(
    ("filesystem", "path", "cause"),
    [
        ("tmpfs", "/var/lib/fleetspec", "a reboot would lose every agent"),
        ("ramfs", "/var/lib/fleetspec", "a reboot would lose every agent"),
        ("xfs", "/tmp/fleet", "the system deletes"),
        ("xfs", "/var/tmp/fleet", "the system deletes"),
    ],
)
def test_storage_that_would_not_last_fails_where_it_is_to_hold_agents(
    desired, filesystem, path, cause
):
    def problems(**changes):
        config = msgspec.structs.replace(desired.config, storage=path, **changes)
        machine = replace(FIT, filesystem=filesystem)
        return list(preflight.problems(machine, config, pushes_artifacts=True))

    (problem,) = problems()
    assert cause in problem
    assert problems(kvm=False) == problems(state="draining") == []


@pytest.mark.parametrize("unit", [layout.VMS_UNIT, layout.SCHEDULER_UNIT])
def test_neither_guests_nor_the_scheduler_may_swap(desired, unit):
    assert b"\nMemorySwapMax=0\n" in desired.files[f"systemd/{unit}"].content


def warnings(desired, *lines, **changes):
    machine = replace(FIT, tuning=observed.parse([*lines, "end yes"]).machine.tuning)
    return list(preflight.warnings(machine, msgspec.structs.replace(desired.config, **changes)))


def test_an_ubuntu_host_is_called_untested(desired):
    (warning,) = preflight.warnings(replace(FIT, system="ubuntu 24.04"), desired.config)
    assert "untested on Ubuntu" in warning
    unknown = replace(FIT, system="fedora 42")
    (problem,) = preflight.problems(unknown, desired.config, pushes_artifacts=False)
    assert "Ubuntu 24.04 (which is untested)" in problem


@pytest.mark.parametrize(
    ("flaw", "said"),
    [
        ("old_microcode Vulnerable", "is old; install intel-microcode"),
        ("mds Vulnerable: Clear CPU buffers attempted, no microcode; SMT disabled", "fix for mds"),
        ("srbds Vulnerable: No microcode", "fix for srbds"),
        ("srbds Mitigation: Microcode", None),
        ("spec_rstack_overflow Vulnerable: Microcode, no safe RET", None),
        ("old_microcode Unknown: running under hypervisor", None),
    ],
)
def test_old_microcode_gets_a_warning(desired, flaw, said):
    found = warnings(desired, f"cpu_flaw {flaw}")
    assert [said in each for each in found] == ([True] if said else [])


def test_the_microcode_of_a_virtual_machine_is_its_providers(desired):
    (warning,) = warnings(desired, "virtual yes", "cpu_flaw srbds Vulnerable: No microcode")
    assert "ask the provider" in warning


@pytest.mark.parametrize(
    ("state", "is_safe"),
    [("Not affected", True), ("KVM: Mitigation: Split huge pages", False), ("", False)],
)
def test_linux_6_1_is_told_to_drop_a_defence_only_where_the_cpu_needs_none(desired, state, is_safe):
    (warning,) = warnings(desired, "kernel 6.1.0-40-amd64", f"cpu_flaw itlb_multihit {state}")
    assert "remount,favordynmods" in warning
    assert ("nx_huge_pages=never" in warning) == is_safe


def test_a_tuned_host_another_kernel_and_a_host_without_vms_get_no_warning(desired):
    slow = "kernel 6.1.0-40-amd64"
    assert warnings(desired, slow, "cgroup_options rw,nsdelegate,favordynmods") == []
    assert warnings(desired, slow, "nx_huge_pages never") == []
    assert warnings(desired, "kernel 6.12.48+deb13-amd64") == []
    assert warnings(desired, slow, "cpu_flaw old_microcode Vulnerable", kvm=False) == []


def test_the_script_reads_this_machines_tuning(tmp_path):
    shell, flag, source, *arguments = scripts.script("observe", str(tmp_path))
    functions = source.partition("\nexec 2>/dev/null\n")[0]
    command = [shell, flag, f"{functions}\ntuning; say end yes", *arguments]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    tuning = observed.parse(said.splitlines()).machine.tuning
    assert tuning.kernel == os.uname().release
    flaws = Path("/sys/devices/system/cpu/vulnerabilities").glob("*")
    assert tuning.cpu_flaws == {path.name: path.read_text().strip() for path in flaws}
