"""Takes the newest kernel off a lab host, and offers Debian's package of it as an update."""

import contextlib
import shutil
import subprocess

from fleetspec.images import apt, cache
from fleetspec.lab import rootfs
from tests.support import kernels

_MIRROR = "/srv/kernel-update"
_SOURCE = "/etc/apt/sources.list.d/kernel-update.list"
_META = "linux-image-cloud-amd64"
_APT_GET = "DEBIAN_FRONTEND=noninteractive apt-get -qq --yes"


def installed(lab, host):
    """Return the kernels that dpkg has installed, as `uname -r` names them."""
    query = "dpkg-query -W -f '${db:Status-Abbrev}${Package}\\n' 'linux-image-[0-9]*' || true"
    lines = lab.ssh(host, query).stdout.splitlines()
    return [line.removeprefix("ii linux-image-") for line in lines if line.startswith("ii ")]


@contextlib.contextmanager
def offering(lab, host):
    """Yield the kernel that the update brings. The host must be running an earlier one."""
    (release,) = installed(lab, host)
    built = cache.entry("lab", f"kernel-update-{release}", lambda at: _build(at, lab, release))
    kernels.unpack(lab, host, built, _MIRROR)
    lab.ssh(host, f"echo 'deb [trusted=yes] file:{_MIRROR} ./' > {_SOURCE}")
    try:
        remove = f"dpkg --install {_MIRROR}/{_META}_1_amd64.deb && dpkg -P linux-image-{release}"
        lab.ssh(host, remove, timeout=600)
        yield release
    finally:
        # Later tests boot this kernel, and need its modules even if this test failed.
        restore = f"{_APT_GET} update && {_APT_GET} install {_META} && rm -r {_MIRROR} {_SOURCE}"
        lab.ssh(host, restore, timeout=900)


def _build(archive, lab, release):
    mirror = archive.parent / "mirror"
    mirror.mkdir()
    with apt.index(apt.sources(rootfs.SUITES[lab.record.distro], None)) as index:
        download = ("apt-get", "download", f"linux-image-{release}")
        subprocess.run(download, cwd=mirror, env=index._env, check=True)
    # The mirror has only the latest version of Debian's metapackage, so both are built here.
    _build_meta(mirror, "1", "")
    _build_meta(mirror, "2", f"Depends: linux-image-{release}\n")
    listed = subprocess.check_output(("apt-ftparchive", "packages", "."), cwd=mirror)
    (mirror / "Packages").write_bytes(listed)
    subprocess.run(("tar", "-cf", archive, "-C", mirror, "."), check=True)


def _build_meta(mirror, version, depends):
    tree = mirror.parent / "meta"
    (tree / "DEBIAN").mkdir(parents=True)
    (tree / "DEBIAN/control").write_text(
        f"Package: {_META}\nVersion: {version}\nArchitecture: amd64\n{depends}"
        "Maintainer: fleetspec\nDescription: Brings a lab host its kernel\n"
    )
    subprocess.run(("dpkg-deb", "--build", tree, mirror), check=True)
    shutil.rmtree(tree)
