"""The built-in deploys on a real kernel: LUKS on a loop device, and the firewall after a reboot."""

import base64

import pytest

from fleetspec.images import debian
from fleetspec.lab import rootfs
from tests.support import lab_firewall
from tests.support.waiting import fails

pytestmark = pytest.mark.full

STORAGE, DISK, IMAGE = "/srv/encrypted", "/dev/loop7", "/var/lib/fleetspec/disk.img"
KEY = {"STORAGE_KEY": "planted passphrase; $(of) the 'volume'"}
KEPT_KEY = "/etc/cryptsetup-keys.d/fleetspec.key"
ATTACH = f"modprobe loop; losetup {DISK} {IMAGE}"
# A real disk is there at every boot.
DISK_UNIT = f"""
[Unit]
DefaultDependencies=no
RequiresMountsFor={IMAGE}
[Service]
Type=oneshot
ExecStart=sh -c '{ATTACH}'
[Install]
WantedBy=sysinit.target
"""
OFFER = """
set -e
mkdir -p /srv/offered; cd /srv/offered
base64 -d > it.deb
{ dpkg-deb -f it.deb; echo "Filename: ./it.deb"; stat -c 'Size: %s' it.deb; } > Packages
echo "SHA256: $(sha256sum it.deb | cut -c -64)" >> Packages
echo 'deb [trusted=yes] file:/srv/offered ./' > /etc/apt/sources.list.d/offered.list
"""
UNDO = f"""
systemctl stop 'fleetspec-sched*'
echo 1 > /sys/fs/cgroup/system.slice/fleetspec-vms.service/cgroup.kill
umount {STORAGE}; cryptsetup close fleetspec; losetup -d {DISK}; rm -f {IMAGE}
sed -i '/mapper.fleetspec/d' /etc/fstab
rm -f /etc/crypttab {KEPT_KEY}; find /etc/systemd/system -name lab-disk.service -delete
systemctl daemon-reload; systemctl stop systemd-cryptsetup@fleetspec
dpkg --purge systemd-cryptsetup; rm -rf /srv/offered /etc/apt/sources.list.d/offered.list
"""


@pytest.fixture
def lab(site):
    """A bare host, and a fleet that wants its storage on DISK."""
    lab = site.bare()
    (host,) = lab.hosts
    with lab.edit() as fleet:
        fleet["hosts"][host]["kvm"] = False
        fleet["storage"] = {"path": STORAGE}
        fleet["deploys"] = {"before": ["encrypted-storage"], "after": ["firewall"]}
        fleet["deploys"]["data"] = {"storage_disk": DISK}
        fleet["deploys"]["secrets"] = {"storage_key": {"env": "STORAGE_KEY"}}
    with lab_firewall.removed_afterwards(lab):
        lab.ssh(host, f"truncate -s 8G {IMAGE}; {ATTACH}")
        yield lab
        lab.ssh(host, UNDO)


def offer(lab, package, work):
    """Give the host an apt source with a package that the lab's own source lacks."""
    file, suite = work / "offered.deb", rootfs.SUITES[lab.record.distro]
    keep = f'cp "$1"/var/cache/apt/archives/{package}_*.deb {file}'
    wanted = {"suite": suite, "mirror": None, "packages": [package]}
    latest = debian.Locked(package, {})
    debian.extract(work / "root", **wanted, locked=latest, doing=f"fetch {package}", hook=keep)
    lab.ssh(lab.hosts[0], OFFER, input=base64.b64encode(file.read_bytes()).decode())


def test_a_volume_is_made_on_an_empty_disk_alone_and_unlocked_after_a_reboot(lab):
    (host,) = lab.hosts
    lab.ssh(host, f"mkswap {DISK}")
    assert f"{DISK} is not empty" in fails(lab, "apply", "--yes", env=KEY)
    lab.ssh(host, f"wipefs --all {DISK}")
    done = lab.run("apply", "--yes", "-v", env=KEY, timeout=1800)
    assert f"format {DISK}" in done.stdout and "planted" not in done.stdout + done.stderr
    assert "reflink=1" in lab.ssh(host, f"xfs_info {STORAGE}").stdout
    assert (
        lab.ssh(host, "grep -r planted.pass /etc; journalctl -qg 'planted.pass'; true").stdout == ""
    )
    lab.run("plan", "--check", env=KEY)
    lock = (lab.directory / "fleet.lock").read_text()

    assert "will be locked" in lab.run("host", "reboot", host, "--yes").stdout
    assert "policy drop" in lab.ssh(host, f"{ATTACH}; nft list ruleset").stdout
    assert "is not mounted" in fails(lab, "host", "remove", host, "--yes")
    assert "cannot unlock" in fails(lab, "apply", "--yes", env={"STORAGE_KEY": "wrong"})
    assert f"unlock {DISK}" in lab.run("apply", "--yes", env=KEY).stdout
    assert (lab.directory / "fleet.lock").read_text() == lock
    lab.run("plan", "--check", env=KEY)
    lab.run("host", "remove", host, "--yes")
    assert lab.ssh(host, f"ls -A {STORAGE}").stdout == ""


def test_a_host_that_keeps_its_passphrase_unlocks_its_volume_at_boot(lab, tmp_path):
    (host,) = lab.hosts
    offer(lab, "systemd-cryptsetup", tmp_path)
    install = "cat > /etc/systemd/system/lab-disk.service; systemctl enable lab-disk"
    lab.ssh(host, install, input=DISK_UNIT)
    with lab.edit() as fleet:
        fleet["deploys"]["data"]["storage_unlock"] = "boot"
    done = lab.run("apply", "--yes", "-v", env=KEY, timeout=1800)
    assert "planted" not in done.stdout + done.stderr
    assert lab.ssh(host, f"stat -c '%a %U' {KEPT_KEY}").stdout == "600 root\n"

    said = lab.run("host", "reboot", host, "--yes").stdout
    assert f"{host} is back" in said and "will be locked" not in said
    assert lab.ssh(host, f"findmnt -no SOURCE {STORAGE}").stdout == "/dev/mapper/fleetspec\n"
    lab.run("plan", "--check", env=KEY)

    with lab.edit() as fleet:
        del fleet["deploys"]["data"]["storage_unlock"]
    lab.run("apply", "--yes", env=KEY)
    assert lab.ssh(host, f"cat /etc/crypttab; test ! -e {KEPT_KEY}").stdout == ""
    lab.run("plan", "--check", env=KEY)
