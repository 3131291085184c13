"""Each VM's network namespace: one tap, its rules, and no way out.

A namespace has no name. It lasts while its VM does, so there is none to leak.
"""

import fcntl
import functools
import os
import socket
import struct
import subprocess

from fleetspec.contract import layout
from fleetspec.scheduler.system import namespaces
from fleetspec.scheduler.system.refusal import Refused

_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_TAP_FLAGS = 0x0002 | 0x1000 | 0x4000  # IFF_TAP, IFF_NO_PI, IFF_VNET_HDR
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x8914, 0x8916, 0x891C
_SIOCSIFHWADDR, _SIOCSARP = 0x8924, 0x8955
_ARP_PERMANENT = 0x02 | 0x04
_UP = 0x1
_ETHERNET = 1


def build(uid: int, rules: bytes) -> None:
    """Move the calling thread into a new namespace, ready for a VM that runs as `uid`."""
    namespaces.unshare(namespaces.NETWORK)
    if os.path.exists(ipv6 := "/proc/sys/net/ipv6/conf/default/disable_ipv6"):
        with open(ipv6, "wb", buffering=0) as setting:
            setting.write(b"1")
    load_rules(rules)
    with open("/dev/net/tun", "r+b", buffering=0) as tun:
        fcntl.ioctl(tun, _TUNSETIFF, _about_tap(struct.pack("H", _TAP_FLAGS)))
        fcntl.ioctl(tun, _TUNSETOWNER, uid)
        fcntl.ioctl(tun, _TUNSETPERSIST, 1)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCSIFHWADDR, _about_tap(_hardware(layout.HOST_MAC)))
        fcntl.ioctl(control, _SIOCSIFADDR, _about_tap(_address(layout.HOST_ADDRESS)))
        fcntl.ioctl(control, _SIOCSIFNETMASK, _about_tap(_address("255.255.255.252")))
        fcntl.ioctl(control, _SIOCSIFFLAGS, _about_tap(struct.pack("H", _UP)))
        guest = (_address(layout.GUEST_ADDRESS), _hardware(layout.GUEST_MAC))
        neighbour = struct.pack("16s16si16s16s", *guest, _ARP_PERMANENT, b"", layout.TAP.encode())
        fcntl.ioctl(control, _SIOCSARP, neighbour)


def load_rules(rules: bytes) -> None:
    done = subprocess.run(["nft", "-f", "-"], input=rules, capture_output=True, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise Refused("failed", f"nft refused its rules: {said}; run `fleetspec apply`")


class Namespace:
    """The namespace of a running VM."""

    def __init__(self, pid: int) -> None:
        self._descriptor = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)

    def socket(self) -> socket.socket:
        """A socket stays in the namespace where it was made."""
        home = _home()
        namespaces.enter(self._descriptor, namespaces.NETWORK)
        try:
            return socket.socket()
        finally:
            namespaces.enter(home, namespaces.NETWORK)

    def close(self) -> None:
        # Forgotten first, so that a late caller cannot enter whatever reuses the number.
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


@functools.cache
def _home() -> int:
    return os.open("/proc/self/ns/net", os.O_RDONLY)


def _about_tap(value: bytes) -> bytes:
    return struct.pack("16s24s", layout.TAP.encode(), value)


def _address(address: str) -> bytes:
    return struct.pack("HH4s", socket.AF_INET, 0, socket.inet_aton(address))


def _hardware(address: str) -> bytes:
    return struct.pack("H6s", _ETHERNET, bytes.fromhex(address.replace(":", "")))
