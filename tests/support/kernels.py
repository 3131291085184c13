"""Runs a vm lab host on an earlier patch of its kernel, so that its next reboot is an upgrade."""

import contextlib
import re
import shutil
import subprocess
import threading
from pathlib import Path

from fleetspec.images import apt, cache, kernel
from fleetspec.lab import access, processes, rootfs
from fleetspec.rollout.kernel_updates import newest
from tests.support import qmp

_BOOT_FILES = ("kernel", "initrd")
_ROOT_DRIVERS = ("virtio_pci", "virtio_blk", "crc32c_generic", "ext4")
_INIT = b"""#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t devtmpfs devtmpfs /dev
for module in /modules/*.ko; do insmod "$module"; done
until mount -t ext4 /dev/vda /system; do sleep 1; done
umount /dev
exec switch_root /system /sbin/init
"""


def running(lab, host):
    return lab.ssh(host, "uname -r").stdout.strip()


def unpack(lab, host, archive, directory):
    """Extract a tar archive of this machine into a directory of the host."""
    line = f"mkdir -p {directory} && tar -x -C {directory} && sync"
    with archive.open("rb") as content:
        command = access.ssh_command(lab.record, host, [line])
        subprocess.run(command, stdin=content, check=True, timeout=600)


@contextlib.contextmanager
def one_patch_behind(lab, host):
    """Boot the host, which must have no agents yet, on an earlier kernel than the one in /boot.

    A lab host has no boot loader, so a thread starts the newer kernel when the host reboots.
    """
    home, installed = lab.record.home / host, running(lab, host)
    earlier = cache.entry(
        "lab", f"kernel-before-{installed}", lambda at: _fetch(at, lab, installed)
    )
    unpack(lab, host, earlier / "modules.tar", "/usr/lib/modules")
    lab.cut_power(host)
    own = {name: (home / name).read_bytes() for name in _BOOT_FILES}
    try:
        for name in _BOOT_FILES:
            shutil.copyfile(earlier / name, home / name)
        lab.power_on(host)
    finally:
        for name, content in own.items():
            (home / name).write_bytes(content)
    with qmp.connected(lab, host) as send:
        send("set-action", reboot="shutdown")
    given_up = threading.Event()

    def load_after_reboot():
        while processes.running(home):
            if given_up.wait(0.2):
                lab.cut_power(host)
        lab.power_on(host)

    loader = threading.Thread(target=load_after_reboot)
    loader.start()
    try:
        yield
    finally:
        given_up.set()
        loader.join()


def _fetch(directory, lab, installed):
    directory.mkdir()
    scratch = directory.parent
    with apt.index(apt.sources(rootfs.SUITES[lab.record.distro], None)) as index:

        def run(*command):
            return subprocess.check_output(command, cwd=scratch, env=index._env, text=True)

        series = re.match(r"\d+\.\d+\.", installed)[0]
        listed = run("apt-cache", "pkgnames", f"linux-image-{series}")
        offered = re.findall(r"(?m)^linux-image-(\S+-cloud-amd64)$", listed)
        release = newest(each for each in offered if newest([each, installed]) != each)
        assert release, f"the mirror has no kernel before {installed}"
        run("apt-get", "download", f"linux-image-{release}")
    system = scratch / "system"
    run("dpkg-deb", "--extract", next(scratch.glob("*.deb")), system)
    modules = next(system.glob(f"**/lib/modules/{release}"))
    run("depmod", "--basedir", modules.parents[2], release)
    run("tar", "-cf", directory / "modules.tar", "-C", modules.parent, release)
    shutil.copyfile(system / f"boot/vmlinuz-{release}", directory / "kernel")
    busybox, drivers = Path("/bin/busybox").read_bytes(), kernel.modules(modules, _ROOT_DRIVERS)
    (directory / "initrd").write_bytes(kernel.initramfs(_INIT, busybox, drivers))
