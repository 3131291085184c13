"""Sets what must differ between copies of a VM: clock, entropy, secrets, host name and keys."""

import fcntl
import os
import socket
import struct
import time

from fleetspec.guest import filesystem
from fleetspec.guest.filesystem import ROOT, SHARED

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207


def set_clock(now: float) -> None:
    time.clock_settime(time.CLOCK_REALTIME, now)


def reseed(entropy: bytes) -> None:
    """Reseed the kernel's generator now. VMGenID does so only some time after the resume."""
    descriptor = os.open("/dev/urandom", os.O_WRONLY)
    try:
        pool = struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy
        fcntl.ioctl(descriptor, _RNDADDENTROPY, pool)
        fcntl.ioctl(descriptor, _RNDRESEEDCRNG)
    finally:
        os.close(descriptor)


def publish(values: dict[str, str]) -> None:
    for name, value in values.items():
        filesystem.replace(f"{SHARED}/{name}", value + "\n")


def point_at_resolver() -> None:
    """Use the host as the DNS server. It resolves the names in `egress`."""
    gateway = os.environ["fs_gateway"]  # noqa: SIM112 (from the kernel's command line)
    filesystem.replace(ROOT / "etc/resolv.conf", f"nameserver {gateway}\n")


def assume(identity: dict[str, str]) -> None:
    """Set the host name, machine id and SSH key, unless the disk already has this instance's."""
    name = identity["hostname"]
    socket.sethostname(name)
    if filesystem.recorded("identity") == identity["machine_id"]:
        return
    etc = ROOT / "etc"
    filesystem.replace(etc / "hostname", name + "\n")
    filesystem.replace(etc / "hosts", f"127.0.0.1 localhost {name}\n::1 localhost\n")
    filesystem.replace(etc / "machine-id", identity["machine_id"] + "\n")
    ssh = etc / "ssh"
    ssh.mkdir(exist_ok=True)
    for inherited in ssh.glob("ssh_host_*_key*"):
        inherited.unlink()
    filesystem.replace(ssh / "ssh_host_ed25519_key", identity["ssh_private"], 0o600)
    filesystem.replace(ssh / "ssh_host_ed25519_key.pub", identity["ssh_public"] + "\n")
    filesystem.record("identity", identity["machine_id"])
