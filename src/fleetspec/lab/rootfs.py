"""The bare system that every lab host starts from, built once and cached."""

import shutil
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.host import fingerprint
from fleetspec.images import cache, debian, tools

SUITES = {"debian-13": "trixie", "debian-12": "bookworm"}
USER = "ops"
HOST_KEY = "etc/ssh/ssh_host_ed25519_key"
# `apply` also tells a lab host by this file: see engine/shell/observe.sh.
AUTHORIZED_KEYS = "etc/ssh/lab_authorized_keys"

_INSTALLED = (
    "dbus",
    "iproute2",
    "kmod",
    "linux-image-cloud-amd64",
    "openssh-server",
    "procps",
    "sudo",
    "systemd-sysv",
    "udev",
)
# rsync is the floor that `apply` is measured against, and the rest are for encrypted storage.
_INSTALLABLE = (*layout.PACKAGES, "rsync", "cryptsetup-bin", "xfsprogs")
_APT_SOURCE = "srv/packages"
_ROOT_DISK_SIZE = "4G"

# Timers would take the one CPU at random, and the rest would act on a container's real kernel.
_MASKED = (
    "apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer "
    "e2scrub_reap.service fstrim.timer getty.target systemd-binfmt.service systemd-logind.service "
    "systemd-modules-load.service systemd-pstore.service sshd-keygen.service "
    "ldconfig.service systemd-hwdb-update.service systemd-journal-catalog-update.service"
)

# Debian's default initramfs holds every storage driver, and is slow to unpack under emulation.
_BEFORE_PACKAGES = """
mkdir -p "$1/etc/initramfs-tools/conf.d" "$1/usr/share/initramfs-tools/modules.d"
echo MODULES=list > "$1/etc/initramfs-tools/conf.d/lab"
printf '%s\\n' virtio_pci virtio_blk ext4 > "$1/usr/share/initramfs-tools/modules.d/lab"
"""
_AFTER_PACKAGES = f"""
set -e
mkdir -p "$1/{_APT_SOURCE}/partial"
APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" apt-get --yes --download-only \
    -o Dir::Cache::Archives="$1/{_APT_SOURCE}" install {" ".join(_INSTALLABLE)}
chroot "$1" useradd --create-home --shell /bin/bash {USER}
chroot "$1" systemctl mask {_MASKED}
chroot "$1" systemctl set-default multi-user.target
cd "$1/{_APT_SOURCE}"
rm -r partial lock
apt-ftparchive packages . > Packages
apt-ftparchive release . > ../Release
sed 's/^Date:.*/Date: Sat, 01 Jan 2000 00:00:00 UTC/' ../Release > Release
rm ../Release "$1"/etc/ssh/ssh_host_*
"""

_FILES = {
    "etc/apt/sources.list": f"deb [trusted=yes] file:/{_APT_SOURCE} ./\n",
    "etc/initramfs-tools/update-initramfs.conf": "update_initramfs=no\n",
    "etc/machine-id": "",
    "etc/resolv.conf": "",
    "etc/sudoers.d/lab": f"{USER} ALL=(ALL:ALL) NOPASSWD: ALL\n",
    "etc/ssh/sshd_config.d/lab.conf": (
        f"HostKey /{HOST_KEY}\n"
        f"AuthorizedKeysFile .ssh/authorized_keys /{AUTHORIZED_KEYS}\n"
        "PasswordAuthentication no\n"
        "MaxStartups 100\n"
    ),
    # The address is the one that QEMU's own network forwards to. There is no default route.
    "etc/systemd/system/lab-network.service": (
        "[Unit]\n"
        "Description=Lab network\n"
        "ConditionVirtualization=!container\n"
        "Wants=sys-subsystem-net-devices-eth0.device\n"
        "After=sys-subsystem-net-devices-eth0.device\n"
        "Before=ssh.service\n"
        "[Service]\n"
        "Type=oneshot\n"
        "RemainAfterExit=yes\n"
        "ExecStart=ip address add 10.0.2.15/24 dev eth0\n"
        "ExecStart=ip link set eth0 up\n"
    ),
}


def tree(distro: str, progress: cache.Progress) -> Path:
    """Return the system's root directory, and build it unless it is cached."""

    def build(root: Path) -> None:
        tools.require("mmdebstrap", "apt-ftparchive")
        progress(f"Building the {distro} lab image; later labs reuse it")
        debian.install(
            root,
            suite=SUITES[distro],
            mirror=None,
            packages=_INSTALLED,
            doing=f"build the {distro} lab image",
            variant="apt",
            options=(f"--setup-hook={_BEFORE_PACKAGES}", f"--customize-hook={_AFTER_PACKAGES}"),
        )
        root.chmod(0o755)
        for name, text in _FILES.items():
            (root / name).write_text(text)
            (root / name).chmod(0o440 if "sudoers" in name else 0o644)

    recipe = (SUITES[distro], _INSTALLED, _BEFORE_PACKAGES, _AFTER_PACKAGES, _FILES)
    return cache.entry("lab", f"{distro}-{fingerprint(recipe)}", build)


def bootable(system: Path) -> Path:
    """Return a directory with that system's `root.ext4`, `kernel` and `initrd`."""

    def build(directory: Path) -> None:
        directory.mkdir()
        shutil.copyfile(max(system.glob("boot/vmlinuz-*")), directory / "kernel")
        shutil.copyfile(max(system.glob("boot/initrd.img-*")), directory / "initrd")
        tools.run(
            *("mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", "-d", system),
            *(directory / "root.ext4", _ROOT_DISK_SIZE),
            doing="make the lab's root disk",
        )

    return cache.entry("lab", f"{system.name}-bootable", build)
