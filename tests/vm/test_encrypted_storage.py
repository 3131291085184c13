"""The built-in deploys on a real kernel: LUKS on a loop device, and the firewall after a reboot."""

import pytest

from tests.support.waiting import fails

pytestmark = pytest.mark.full

STORAGE, DISK, IMAGE = "/srv/encrypted", "/dev/loop7", "/var/lib/fleetspec/disk.img"
KEY = {"STORAGE_KEY": "planted passphrase; $(of) the 'volume'"}
UNDO = f"""
systemctl stop 'fleetspec-sched*'
echo 1 > /sys/fs/cgroup/system.slice/fleetspec-vms.service/cgroup.kill
umount {STORAGE}; cryptsetup close fleetspec; losetup -d {DISK}; rm -f {IMAGE}
sed -i '/mapper.fleetspec/d' /etc/fstab; nft delete table inet fleetspec_firewall; true
"""


def test_a_volume_is_made_on_an_empty_disk_alone_and_unlocked_after_a_reboot(site):
    lab = site.bare()
    (host,) = lab.hosts
    attach = f"modprobe loop; losetup {DISK} {IMAGE}"
    with lab.edit() as fleet:
        fleet["hosts"][host]["kvm"] = False
        fleet["storage"] = {"path": STORAGE}
        fleet["deploys"] = {"before": ["encrypted-storage"], "after": ["firewall"]}
        fleet["deploys"]["data"] = {"storage_disk": DISK}
        fleet["deploys"]["secrets"] = {"storage_key": {"env": "STORAGE_KEY"}}
    try:
        lab.ssh(host, f"truncate -s 8G {IMAGE}; {attach}; mkswap {DISK}")
        assert f"{DISK} is not empty" in fails(lab, "apply", "--yes", env=KEY)
        lab.ssh(host, f"wipefs --all {DISK}")
        done = lab.run("apply", "--yes", "-v", env=KEY, timeout=1800)
        assert f"format {DISK}" in done.stdout and "planted" not in done.stdout + done.stderr
        assert "reflink=1" in lab.ssh(host, f"xfs_info {STORAGE}").stdout
        assert (
            lab.ssh(host, "grep -r planted.pass /etc; journalctl -qg 'planted.pass'; true").stdout
            == ""
        )
        lab.run("plan", "--check", env=KEY)
        lock = (lab.directory / "fleet.lock").read_text()

        assert "will be locked" in lab.run("host", "reboot", host, "--yes").stdout
        assert "policy drop" in lab.ssh(host, f"{attach}; nft list ruleset").stdout
        assert "is not mounted" in fails(lab, "host", "remove", host, "--yes")
        assert "cannot unlock" in fails(lab, "apply", "--yes", env={"STORAGE_KEY": "wrong"})
        assert f"unlock {DISK}" in lab.run("apply", "--yes", env=KEY).stdout
        assert (lab.directory / "fleet.lock").read_text() == lock
        lab.run("plan", "--check", env=KEY)
        lab.run("host", "remove", host, "--yes")
        assert lab.ssh(host, f"ls -A {STORAGE}").stdout == ""
    finally:
        lab.ssh(host, UNDO)
