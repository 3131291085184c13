"""Artifacts that one machine builds and another applies, and machines that cannot build."""

import json
import platform
import subprocess
import sys

import pytest

from fleetspec import spec
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.images import archive, bundle, firecracker, guest, recipe, scheduler
from fleetspec.images.supply import Supply
from fleetspec.planning import hostplan
from fleetspec.planning.intent import Intent
from tests.support import command, specs
from tests.support.debian import KERNEL

pytestmark = pytest.mark.usefixtures("empty_cache")

# The command on a Mac, against a bare host. It ends by printing what the host was asked to run.
ON_A_MAC = """
import atexit, platform
from fleetspec.cli import main, provision
provision.prepare()
from fleetspec.ssh import connection
from tests.support.fake_ssh import FakeConnection

def connect(host):
    made = FakeConnection(host)
    atexit.register(lambda: print("ran", *(each.split()[0] for each in made.commands)))
    return made

platform.system, platform.machine = lambda: "Darwin", lambda: "arm64"
connection.Connection = connect
main.main()
"""
KEY = {"SALES_KEY": "9f2c4e71b8a35d06c1f7e94a2b6d8035e7c19a4f6b2d0e83"}


@pytest.fixture
def fleet(tmp_path):
    image = {"debian": {"packages": ["busybox"], "copy": {"./app": "/app"}}, "command": ["run"]}
    specs.write(tmp_path / "fleet", "print(1)", "app/main.py")
    return specs.write(tmp_path / "fleet", specs.document(images={"web": image}))


@pytest.fixture
def built(fleet, tmp_path, monkeypatch):
    """The folder that `build` writes. Slow builders are replaced; tests/container has real ones."""

    def write(target, *_, **__):
        archive.write_artifact(target, {"name": archive.File(target.name.encode())})

    with monkeypatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache of the builder"))
        for module in (guest, recipe, firecracker):
            patch.setattr(module, "build", write)
        patch.setattr(scheduler, "build_libraries", write)
        done = specs.run("build", "-f", fleet, "--out", tmp_path / "built")
    assert (done.returncode, done.stderr) == (0, "")
    return tmp_path / "built"


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")


def get(fleet, folder=None, python="3.13"):
    intent = Intent.of(spec.load(fleet), ())
    names = hostplan.artifacts(intent.desired["alpha"], python)
    return Supply(intent.fleet, intent.lock.inputs, folder).get(names, pytest.fail)


def on_a_mac(*arguments, **env):
    options = {"program": sys.executable, "cwd": command.CHECKOUT, "env": KEY | env}
    return command.fleetspec("-c", ON_A_MAC, *arguments, check=False, **options)


def test_a_mac_takes_what_any_supported_host_needs_from_the_folder(fleet, built, mac, monkeypatch):
    subprocess.run(["sha256sum", "--check", "--strict", bundle.DIGESTS], cwd=built, check=True)
    assert (built / "fleet.lock").read_text() == (fleet / "fleet.lock").read_text()
    monkeypatch.setenv("PATH", str(fleet))
    taken = {tar for each in ("3.11", "3.12", "3.13") for tar in get(fleet, built, each).values()}
    assert taken == set(built.glob("*.tar"))


def test_a_damaged_swapped_or_missing_artifact_is_refused(fleet, built):
    (image,), (system,) = built.glob("image-*"), built.glob("guest-*")
    for content in (image.read_bytes()[:-1], system.read_bytes()):
        image.write_bytes(content)
        with pytest.raises(FleetspecError, match=f"{image.name}: its SHA-256 is not the one"):
            get(fleet, built)
    image.unlink()
    with pytest.raises(FleetspecError, match=f"{image.name}: No such file .*download the folder"):
        get(fleet, built)
    (built / bundle.DIGESTS).unlink()
    with pytest.raises(UsageError, match="name the folder that `fleetspec build --out` wrote"):
        get(fleet, built)


def test_a_folder_that_was_built_from_other_files_is_refused(fleet, built):
    specs.write(fleet, "print(2)", "app/main.py")
    with pytest.raises(FleetspecError, match=r"lacks the image web \(image-\w+\), so it was built"):
        get(fleet, built)


def test_build_overwrites_nothing(fleet):
    before = specs.tree(fleet)
    for out in (fleet, fleet / "fleet.yaml"):
        done = specs.run("build", "-f", fleet, "--out", out)
        assert (done.returncode, "is not an empty folder" in done.stderr) == (2, True)
    assert specs.tree(fleet) == before


def test_a_mac_needs_no_folder_for_what_it_has_in_its_cache(fleet, built, mac, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(built.with_name("cache of the builder")))
    assert all(tar.is_file() for tar in get(fleet).values())


def test_every_missing_program_is_named_before_the_first_build(fleet, monkeypatch):
    specs.run("lock", "-f", fleet)
    monkeypatch.setenv("PATH", str(fleet))
    steps = "(?s)apt-get install mmdebstrap squashfs-tools-ng.*apply --artifacts DIR"
    with pytest.raises(FleetspecError, match=steps):
        get(fleet)


def test_apply_on_a_mac_stops_before_it_asks_builds_or_changes_anything(fleet, empty_cache):
    done = on_a_mac("apply", "-f", fleet)
    assert (done.returncode, done.stderr) == (
        1,
        "cannot build the guest's kernel and system drive, the image web: that needs x86-64 Linux, "
        "and this machine is macOS on arm64; run `fleetspec build --out DIR` on x86-64 Debian, "
        "such as in CI, and then `fleetspec apply --artifacts DIR` here\n",
    )
    assert done.stdout.endswith("ran fleetspec-lock fleetspec-observe\n")
    assert not (fleet / "fleet.lock").exists() and not empty_cache.exists()


def test_plan_notes_updates_and_what_a_mac_cannot_build(fleet, signer, tmp_path, monkeypatch):
    monkeypatch.setenv("FLEETSPEC_DEBIAN_MIRROR", signer.mirror(tmp_path))
    specs.run("lock", "-f", fleet)
    signer.publish(tmp_path / "debian-security", "trixie-security", {KERNEL: "2"})
    saved = tmp_path / "plan"
    done = on_a_mac("plan", "-f", fleet, "--json", "--out", saved, FLEETSPEC_NO_UPDATE_CHECK="")
    assert done.returncode == 0, done.stderr
    (notice,) = json.loads(done.stdout.rpartition("ran ")[0])["updates"]
    assert "the guest is behind the mirror in 1 Debian package (the kernel)" in notice
    assert f"note: {notice}\nwarning: `apply` would stop: cannot build the guest's" in done.stderr
    assert "updates" not in json.loads(saved.read_text())
