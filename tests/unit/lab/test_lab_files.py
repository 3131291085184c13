"""What the lab does without starting a host. tests/container/test_lab.py has the rest."""

import hashlib
import os
import shutil
import subprocess

import pytest
from msgspec.structs import replace

from fleetspec import lab as labs
from fleetspec import spec
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.images import archive, cache, fallback
from fleetspec.images.firecracker import member_name
from fleetspec.lab import access, firecracker, fleet, processes, state
from fleetspec.spec import releases
from fleetspec.spec.fleet import Firecracker
from tests.support.web import serving

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "LABS", tmp_path / "labs")
    monkeypatch.delenv("SUDO_UID", raising=False)
    (tmp_path / "fleet").mkdir()
    return tmp_path / "fleet"


def write_fleet(directory, kind="vm", archive=None):
    lab = state.Lab(id="a1", directory=str(directory), made_directory=True, kind=kind, distro="")
    lab.save()
    access.make_key(lab.home / access.CLIENT_KEY)
    key = access.make_identity(lab, "lab-1")
    host = state.Host(name="lab-1", address="127.0.0.1", port=2222, host_key=key)
    lab = replace(lab, hosts=(host,))
    access.write_client_settings(lab)
    return fleet.write(lab, firecracker.Release("1.12.1" if archive else "1.16.2", archive))


def files_in(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", ["vm", "container"])
def test_the_fleet_is_one_that_apply_carries_out(directory, kind):
    lab = write_fleet(directory, kind)
    loaded = spec.load(directory)
    host = loaded.hosts["lab-1"]
    assert (host.host_key, host.ssh.user) == (lab.hosts[0].host_key, "ops")
    assert host.kvm == (kind == "vm")
    assert loaded.tenants["demo"].agents["notes"].suspend.idle_after == 30
    for secret in (host.ssh.key, directory / "secrets/demo/key"):
        assert secret.stat().st_mode & 0o777 == 0o600


def test_the_fallback_is_named_with_its_checksum(directory, tmp_path):
    (tmp_path / "release.tgz").write_bytes(b"release")
    write_fleet(directory, archive=tmp_path / "release.tgz")
    release = spec.load(directory).firecracker
    assert cache.sha256(release.archive) == release.sha256


def test_an_untouched_fleet_goes_with_the_lab(directory):
    lab = write_fleet(directory)
    (directory / "fleet.lock").touch()
    assert fleet.remove(lab) == []
    assert not directory.exists()


def test_what_the_user_wrote_stays(directory):
    (directory / "secrets/demo").mkdir(parents=True)
    (directory / "secrets/demo/key").write_text("mine")
    lab = write_fleet(directory)
    (directory / "notes/agent.py").write_text("edited")
    (directory / "notes/extra.py").write_text("new")
    assert fleet.remove(lab) == [directory / "notes/agent.py"]
    assert files_in(directory) == {"secrets/demo/key", "notes/agent.py", "notes/extra.py"}
    assert (directory / "secrets/demo/key").read_text() == "mine"


def test_an_edited_fleet_keeps_the_files_that_it_names(directory):
    lab = write_fleet(directory)
    with (directory / "fleet.yaml").open("a") as file:
        file.write("# mine\n")
    fleet.remove(lab)
    assert files_in(directory) >= {"fleet.yaml", "notes/agent.py", "secrets/demo/key"}
    assert not (directory / ".lab").exists()
    with pytest.raises(UsageError, match=r"holds a fleet already \(fleet.yaml\)"):
        fleet.refuse_foreign(directory)


def test_a_lab_follows_its_directory_but_not_a_copy(directory, tmp_path):
    lab = write_fleet(directory)
    shutil.copytree(directory, tmp_path / "copy", symlinks=True)
    assert state.find(tmp_path / "copy") is None
    directory.rename(tmp_path / "moved")
    assert state.find(tmp_path / "moved").id == state.find(directory).id == lab.id


def test_a_panic_on_the_console_is_reported(directory):
    lab = write_fleet(directory)
    (lab.home / "lab-1" / processes.CONSOLE).write_text("[9.1] Oops: int3: 0000\nRIP: here\n")
    with pytest.raises(FleetspecError, match=r"lab-1: its kernel crashed.*\n  Oops: int3"):
        access.require_alive(lab, "lab-1")


def test_without_root_nothing_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(FleetspecError, match="needs root; use sudo"):
        labs.up(tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_started_process_can_be_killed_twice(tmp_path):
    processes.start(tmp_path, ["sleep", "60"])
    assert processes.running(tmp_path)
    for _ in range(2):
        processes.kill(tmp_path)
        assert not processes.running(tmp_path)


def test_a_process_that_reuses_the_pid_is_spared(tmp_path):
    processes.start(tmp_path, ["sleep", "60"])
    processes.kill(tmp_path)
    boot_id, stat = (tmp_path / "process").read_text().splitlines()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        fields = stat.split()
        fields[0], fields[21] = str(stranger.pid), "1"
        (tmp_path / "process").write_text(f"{boot_id}\n{' '.join(fields)}\n")
        processes.kill(tmp_path)
    assert stranger.returncode == 0


def test_an_unreachable_release_is_not_asked_for_again():
    sha256 = hashlib.sha256(b"release").hexdigest()
    with serving({}) as site:
        assert [firecracker.obtainable(f"{site.url}/r", sha256) for _ in range(2)] == [False, False]
    assert site.requests == ["/r"]


def test_a_wrong_release_is_an_error_and_no_reason_to_fall_back():
    with serving({"/r": b"release"}) as site:
        with pytest.raises(FleetspecError, match="wrong checksum"):
            firecracker.obtainable(f"{site.url}/r", "ab" * 32)
        assert firecracker.obtainable(f"{site.url}/r", hashlib.sha256(b"release").hexdigest())


@pytest.fixture
def offline(monkeypatch, empty_cache):
    """The release page has nothing, and the fallback is in the cache."""
    monkeypatch.delenv(firecracker.VARIABLE, raising=False)
    cache.entry("lab", "firecracker-v1.12.1-x86_64.tgz", lambda path: path.touch())
    with serving({}) as site:
        monkeypatch.setattr(releases, "official_url", lambda version: f"{site.url}/release")
        yield site


def test_only_a_vm_lab_falls_back_by_itself(offline):
    assert firecracker.choose("vm", cache.silent).version == fallback.VERSION
    with pytest.raises(FleetspecError, match="set FLEETSPEC_LAB_FIRECRACKER=fallback"):
        firecracker.choose("container", cache.silent)
    assert offline.requests == ["/release"] * 2


def test_the_variable_gives_a_container_lab_the_fallback_with_no_download(offline, monkeypatch):
    monkeypatch.setenv(firecracker.VARIABLE, "fallback")
    assert firecracker.choose("container", cache.silent).version == fallback.VERSION
    assert offline.requests == []


def name_archive(monkeypatch, path, sha256=None):
    monkeypatch.setenv(firecracker.VARIABLE, f"{path}@sha256:{sha256 or cache.sha256(path)}")


def test_any_release_archive_is_taken_by_path_and_checksum(tmp_path, monkeypatch, offline):
    path = tmp_path / "my@build.tgz"
    archive.write(path, {member_name("firecracker", "1.17.0"): archive.File(b"a program")})
    name_archive(monkeypatch, path)
    assert firecracker.choose("container", cache.silent) == firecracker.Release("1.17.0", path)
    assert offline.requests == []
    name_archive(monkeypatch, path, "ab" * 32)
    with pytest.raises(FleetspecError, match="checksum"):
        firecracker.choose("vm", cache.silent)
    path.write_text("a page that says 404")
    name_archive(monkeypatch, path)
    with pytest.raises(FleetspecError, match="not a Firecracker release"):
        firecracker.choose("vm", cache.silent)
    path.unlink()
    with pytest.raises(FleetspecError, match="no such file"):
        firecracker.choose("vm", cache.silent)


@pytest.mark.parametrize(("more", "is_fallback"), [([], True), (["LICENSE"], False)])
def test_the_fallback_is_told_from_a_release_by_its_content(
    tmp_path, monkeypatch, more, is_fallback
):
    digests = dict.fromkeys(fallback.PROGRAMS, hashlib.sha256(b"program").hexdigest())
    monkeypatch.setattr(fallback, "PROGRAMS", digests)
    names = [f"release-v1.12.1-x86_64/{program}-v1.12.1-x86_64" for program in digests]
    path = tmp_path / "renamed.tar"
    archive.write(path, dict.fromkeys(names + more, archive.File(b"program")))
    assert fallback.is_named_by(Firecracker("1.12.1", path, cache.sha256(path))) == is_fallback
