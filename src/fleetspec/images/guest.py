"""What every VM boots: the kernel, its initramfs, and the system drive with the supervisor."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from fleetspec import resources
from fleetspec.contract import layout
from fleetspec.contract.host import fingerprint
from fleetspec.errors import FleetspecError
from fleetspec.images import archive, cache, debian, kernel, sources, squashfs, tools
from fleetspec.images.archive import Directory, Entry, File, Link

# Raise this with any change below that should reach hosts which have the artifact already.
_RECIPE = 1
HANDLE = "guest"  # for `lock --update`
SUITE = "trixie"
PACKAGES = ("python3", "busybox-static")
KERNEL_PACKAGE = "linux-image-cloud-amd64"
_MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_balloon",
    "vmw_vsock_virtio_transport",
    "squashfs",
    "overlay",
    "crc32c_generic",
    "ext4",
)
_CODE = "opt/fleetspec"
_MOUNT_POINTS = ("dev", "proc", "sys", "run", "tmp", "mnt/image", "mnt/disk", "mnt/agent")
_LINKS = {"bin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib64", "usr/bin/sh": "busybox"}
_UNUSED = ("usr/share/man", "usr/share/locale", "usr/share/info", "usr/lib/x86_64-linux-gnu/gconv")

# This fetches only the kernel's package. Its dependencies serve systems that boot from disk.
# The lock names the metapackage, which has the kernel's version.
_FETCH_KERNEL = f"""
set -e
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
cd "$1/.."
version=$(apt-cache show --no-all-versions {KERNEL_PACKAGE} | sed -n 's/^Version: //p')
for name in $(apt-cache depends {KERNEL_PACKAGE} | sed -n 's/.*Depends: linux-/linux-/p'); do
    apt-get download "$name=$version"
done
for package in linux-*.deb; do dpkg-deb --extract "$package" kernel; done
"""


def name(revision: str, versions: Mapping[str, str]) -> str:
    code = sources.digest(sources.package_files("guest"))
    return f"guest-{layer_name(revision, versions)}-{fingerprint((_LINKS, _MOUNT_POINTS, code))}"


def have_same_packages(one: str, other: str) -> bool:
    """Return whether two guests, given by name, differ at most in fleetspec's own code."""
    return one.split("-")[1:2] == other.split("-")[1:2]


def build(target: Path, mirror: str | None, revision: str, versions: Mapping[str, str]) -> None:
    tools.require("mmdebstrap", "tar2sqfs")
    scratch = target.parent
    layer = f"guest-{layer_name(revision, versions)}"
    parts = cache.entry("layers", layer, lambda path: _build_debian_parts(path, mirror, versions))
    code = scratch / "root" / _CODE
    for relative in sources.package_files("guest"):
        (code / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(resources.PACKAGE.parent / relative, code / relative)
    _compile(parts / "root", scratch / "root", _CODE)
    entries: dict[str, Entry] = {
        **{directory: Directory() for directory in _MOUNT_POINTS},
        **{link: Link(destination) for link, destination in _LINKS.items()},
        **sources.scan(scratch / "root/opt", "opt"),
    }
    squashfs.build(scratch / layout.SYSTEM_DRIVE, parts / "system.tar", entries)
    initrd = kernel.initramfs(
        (code / "fleetspec/guest/initramfs.sh").read_bytes(),
        (parts / "root/usr/bin/busybox").read_bytes(),
        {path.name[3:]: path.read_bytes() for path in sorted((parts / "modules").iterdir())},
    )
    drive, vmlinux = File(scratch / layout.SYSTEM_DRIVE), File(parts / layout.KERNEL)
    files = {layout.KERNEL: vmlinux, layout.INITRD: File(initrd), layout.SYSTEM_DRIVE: drive}
    archive.write_artifact(target, files)


def layer_name(revision: str, versions: Mapping[str, str]) -> str:
    inputs = (_RECIPE, SUITE, PACKAGES, KERNEL_PACKAGE, _MODULES, _UNUSED, revision)
    return fingerprint((*inputs, *sorted(versions.items())))


def fetch_packages(scratch: Path, mirror: str | None, versions: Mapping[str, str]) -> None:
    """Unpack the system into `scratch/root`, and the kernel's package into `scratch/kernel`."""
    debian.extract(
        scratch / "root",
        suite=SUITE,
        mirror=mirror,
        packages=PACKAGES,
        hook=_FETCH_KERNEL,
        doing="fetch the guest's kernel and system",
        locked=debian.Locked(HANDLE, versions),
    )


def _build_debian_parts(directory: Path, mirror: str | None, versions: Mapping[str, str]) -> None:
    root, unpacked = directory.parent / "root", directory.parent / "kernel"
    fetch_packages(directory.parent, mirror, versions)
    (directory / "modules").mkdir(parents=True)
    kernel.unpack(_only(unpacked, "boot/vmlinuz-*"), directory / layout.KERNEL)
    drivers = kernel.modules(_only(unpacked, "usr/lib/modules/*"), _MODULES)
    for number, (module, code) in enumerate(drivers.items()):
        (directory / "modules" / f"{number:02}-{module}").write_bytes(code)
    for unused in _UNUSED:
        shutil.rmtree(root / unused, ignore_errors=True)
    _compile(root, root, str(_only(root, "usr/lib/python3.*").relative_to(root)))
    archive.write(directory / "system.tar", sources.scan(root / "usr", "usr"))
    root.rename(directory / "root")


def _compile(system: Path, root: Path, directory: str) -> None:
    """Write .pyc files with the guest's own Python, run through its own loader: no chroot."""
    libraries = system / "usr/lib/x86_64-linux-gnu"
    tools.run(
        *(libraries / "ld-linux-x86-64.so.2", "--library-path", libraries),
        *((system / "usr/bin/python3").resolve(), "-S", "-B", "-P", "-m", "compileall", "-q"),
        # The drive is read-only, so they can never be stale, and no time needs to match.
        *("--invalidation-mode", "unchecked-hash", "-x", r"sitecustomize\.py"),
        *("-s", root, "-p", "/", root / directory),
        env={"PYTHONHOME": str(system / "usr")},
        doing="compile the guest's Python code",
        remedy="images are built on x86-64 Linux, in a cache that is not mounted noexec",
    )


def _only(root: Path, pattern: str) -> Path:
    found = list(root.glob(pattern))
    if len(found) != 1:
        raise FleetspecError(
            f"the guest's packages hold {len(found)} of /{pattern}, not one; check guest.mirror"
        )
    return found[0]
