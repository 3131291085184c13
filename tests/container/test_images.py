"""The real artifacts, unpacked and run in a chroot. Booting them is left to tests/vm."""

import re
import subprocess
import sys

import pytest

from fleetspec import images, spec
from fleetspec.contract import layout
from fleetspec.errors import FleetspecError
from fleetspec.images import apt, packages
from tests.support.command import fleetspec

# Prints each module that Python had to compile because its .pyc was missing or stale.
COMPILED_ON_IMPORT = """
import sys
def report(event, args):
    if event == "compile" and str(args[1]).endswith(".py"):
        print(args[1])
sys.addaudithook(report)
sys.path.append("/opt/fleetspec")
import {modules}
"""


@pytest.fixture
def fleet(tmp_path):
    fleetspec("init", tmp_path / "fleet")
    return spec.load(tmp_path / "fleet")


def output(*command, **options):
    return subprocess.check_output(command, text=True, timeout=120, **options)


def unpack(fleet, name, directory, pins=None):
    directory.mkdir()
    output("tar", "-xf", images.build(fleet, name, pins=pins), cwd=directory)
    output("sha256sum", "--check", "--strict", layout.CHECKSUMS, cwd=directory)
    return directory


def unsquash(drive):
    root = drive.with_suffix(".root")
    root.mkdir()
    output("sh", "-c", 'sqfs2tar "$0" | tar -x', drive, cwd=root)
    return root


def compiled_on_import(root, modules):
    script = COMPILED_ON_IMPORT.format(modules=modules)
    return output("chroot", root, "/usr/bin/python3", "-ISB", "-c", script).split()


def test_the_guest_has_a_kernel_and_a_precompiled_python(fleet, tmp_path):
    pins = images.pins.resolve(fleet, {})
    guest = unpack(fleet, images.artifact_names(fleet, pins)[0].guest, tmp_path / "guest", pins)
    assert (guest / layout.KERNEL).read_bytes()[:4] == b"\x7fELF"
    system = unsquash(guest / layout.SYSTEM_DRIVE)
    assert compiled_on_import(system, "ctypes, json, socket, fleetspec.guest.supervisor") == []

    with (guest / layout.INITRD).open("rb") as initrd:
        names = output(system / "usr/bin/busybox", "cpio", "-t", stdin=initrd).split()
    assert {"init", "bin/busybox", "dev/console"} <= set(names)
    modules = [name.partition("-")[2] for name in sorted(names) if name.endswith(".ko")]
    assert modules.index("vsock.ko") < modules.index("vmw_vsock_virtio_transport.ko")


@pytest.mark.full
def test_an_image_has_its_locked_packages_its_files_and_nothing_of_the_builder(fleet, tmp_path):
    ((name, image),) = fleet.images.items()
    ((source, destination),) = ((each.source, each.destination) for each in image.debian.copy)
    (source / "__pycache__").mkdir()
    (source / "private.txt").touch(0o600)
    # These are the versions before any security update, so the mirror has later ones of some.
    _, locked = packages.package_sets(fleet)
    with apt.index(apt.sources(locked.suite, None)[:1]) as without_updates:
        pins = locked.lines("2020-01-01", locked.look_up(without_updates))
    artifact = unpack(fleet, images.artifact_names(fleet, pins)[1][name], tmp_path / "image", pins)
    root = unsquash(artifact / layout.IMAGE_DRIVE)

    status = (root / "var/lib/dpkg/status").read_text()
    installed = dict(re.findall(r"(?m)^Package: (\S+)\n(?:.+\n)*?Version: (\S+)$", status))
    assert installed == packages.versions(pins, packages.image_key(image.debian))

    copied = {p.name: p.stat().st_mode & 0o777 for p in (root / destination[1:]).iterdir()}
    assert copied == {"agent.py": 0o644, "private.txt": 0o644}
    assert compiled_on_import(root, "http.server, json") == []
    (root / "usr/lib/python3.13/json/decoder.py").touch()
    assert compiled_on_import(root, "json") == ["/usr/lib/python3.13/json/decoder.py"]
    assert not (root / "etc/resolv.conf").exists()
    assert not (root / "etc/hostname").exists()
    assert not list(root.glob("etc/apt/preferences.d/*"))


@pytest.mark.full
def test_an_unknown_package_is_named(fleet):
    file = fleet.directory / "fleet.yaml"
    file.write_text(file.read_text().replace("[python3]", "[python3-misspelt]"))
    misspelt = spec.load(file)
    (name,) = images.artifact_names(misspelt)[1].values()
    with pytest.raises(FleetspecError, match=r"(?s)check the package names.*python3-misspelt"):
        images.build(misspelt, name)


def test_the_scheduler_imports_with_only_its_libraries(fleet, tmp_path):
    common, _ = images.artifact_names(fleet)
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    code = unpack(fleet, common.scheduler, tmp_path / "code")
    libraries = unpack(fleet, layout.libraries_artifact(common.libraries, python), tmp_path / "lib")
    script = (
        "import sys; sys.path += sys.argv[1:]; import fleetspec.scheduler.daemon as d; print(d)"
    )
    assert str(code) in output(sys.executable, "-ISB", "-c", script, code, libraries)
