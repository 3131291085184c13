"""Hosts with no Python: bad input changes nothing, and a first apply gets through."""

import re

import pytest

from tests.container.harness import (
    apply,
    assert_settled,
    footprint,
    kill_at,
    notes,
    on_host,
)
from tests.support.lab import Lab
from tests.support.waiting import fails

HOST = "lab-1"


@pytest.fixture(scope="module")
def one_host(tmp_path_factory):
    with Lab.running(tmp_path_factory.mktemp("bare") / "lab", kind="container") as lab:
        yield lab


@pytest.fixture
def bare(one_host):
    """Checks afterwards that the host is as it was."""
    before = footprint(one_host)
    with one_host.restoring_fleet():
        yield one_host
    assert footprint(one_host) == before
    one_host.ssh(HOST, "test ! -e /var/lib/fleetspec && ! command -v python3")


@pytest.fixture
def debian_12(tmp_path):
    with Lab.running(tmp_path / "lab", kind="container", distro="debian-12") as lab:
        yield lab


def test_plan_describes_a_first_apply(bare):
    said = fails(bare, "plan", "--check", status=3)
    assert "first apply" in said
    assert "added demo/notes" in said
    assert "no reflinks" in said
    assert not (bare.directory / "fleet.lock").exists()


@pytest.mark.full
def test_other_commands_say_that_it_is_not_provisioned(bare):
    assert "not provisioned" in fails(bare, "verify")
    assert "not provisioned" in fails(bare, "status")


def test_an_invalid_spec_is_refused(bare):
    with bare.edit() as fleet:
        notes(fleet)["image"] = "nodes"
    assert re.search(r"fleet.yaml:\d+: .*`notes`", fails(bare, "apply", "--yes", status=2))


def test_a_key_that_is_not_carried_out_is_refused_by_name(bare):
    with bare.edit() as fleet:
        notes(fleet)["env"] = {"WHO": "{instance}"}
    assert "env.WHO` with {instance} is not carried out" in fails(bare, "apply", "--yes", status=2)


def test_a_selector_that_matches_nothing_names_the_nearest(bare):
    assert "did you mean `default`?" in fails(
        bare, "apply", "--yes", "--group", "defualt", status=2
    )


@pytest.mark.full
def test_a_wrong_checksum_is_refused(bare):
    with bare.edit() as fleet:
        fleet["firecracker"]["sha256"] = "ab" * 32
    assert "ab" * 32 in fails(bare, "apply", "--yes")


@pytest.mark.full
def test_a_host_without_kvm_is_refused(bare):
    with bare.edit() as fleet:
        fleet["hosts"][HOST]["kvm"] = True
    assert "no KVM" in fails(bare, "apply", "--yes")


@pytest.mark.full
def test_every_unfit_mount_option_and_a_small_volume_are_named_at_once(bare):
    with bare.edit() as fleet:
        fleet["storage"] = {"path": "/mnt/fleet"}
    with on_host(bare, HOST, "mount -t tmpfs -o nodev,noexec,size=64m none /mnt", "umount /mnt"):
        said = fails(bare, "apply", "--yes")
    assert "without nodev" in said
    assert "without noexec" in said
    assert "64 MiB free" in said


@pytest.mark.full
def test_a_storage_volume_that_is_not_mounted_is_refused(bare):
    fstab = "echo 'none /var/lib/fleetspec tmpfs defaults' > /run/fstab"
    with on_host(bare, HOST, f"{fstab}; mount --bind /run/fstab /etc/fstab", "umount /etc/fstab"):
        assert "not mounted" in fails(bare, "apply", "--yes")


@pytest.mark.full
def test_a_directory_with_other_files_is_not_taken_over(bare):
    with bare.edit() as fleet:
        fleet["storage"] = {"path": "/var/lib/dpkg"}
    assert "not fleetspec's" in fails(bare, "apply", "--yes")


@pytest.mark.full
def test_every_missing_secret_is_named_before_anything_changes(bare):
    with bare.edit() as fleet:
        fleet["tenants"]["demo"]["key"] = {"env": "SHORT_KEY"}
        notes(fleet)["secrets"] = {"TOKEN": {"env": "NOT_EXPORTED"}}
    said = fails(bare, "apply", "--yes", env={"SHORT_KEY": "tiny"})
    assert "NOT_EXPORTED is not set" in said
    assert "too short" in said


@pytest.mark.full
def test_without_a_terminal_it_needs_yes(bare):
    assert "add --yes" in fails(bare, "apply", status=2, input="yes\n")
    assert not (bare.directory / "fleet.lock").exists()


def test_locked_refuses_to_write_the_lock_file(bare):
    assert "fleetspec lock" in fails(bare, "apply", "--yes", "--locked", status=2)


@pytest.mark.full
def test_a_first_apply_as_root_is_killed_at_each_stage_and_finished(debian_12):
    lab = debian_12
    with lab.edit() as fleet:
        fleet["ssh"]["user"] = "root"
    untouched = "cat /etc/ssh/sshd_config /etc/ssh/sshd_config.d/*; systemctl show -p MainPID ssh"
    packages = "dpkg-query -W -f '${Package}\\n'"
    sshd = lab.ssh(HOST, untouched).stdout
    installed = set(lab.ssh(HOST, packages).stdout.split())
    assert lab.ssh(HOST, "ip route show default 2>/dev/null", check=False).stdout == ""

    for stage in ("packages", "artifacts", "upload", "start", "scheduler", "gate"):
        kill_at(lab, stage)
    apply(lab)

    assert_settled(lab)
    assert lab.run("verify").stdout.endswith("8 passed, 0 failed, 2 skipped\n")
    assert lab.ssh(HOST, untouched).stdout == sshd
    assert set(lab.ssh(HOST, packages).stdout.split()) > installed
    assert lab.ssh(HOST, "nft list ruleset").stdout == ""
    assert lab.ssh(HOST, "find /var/lib/fleetspec/artifacts -maxdepth 1 -name '.*'").stdout == ""
