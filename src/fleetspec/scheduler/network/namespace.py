"""A VM's network namespace: one tap, its rules, and no link to anywhere else.

It has no name, and lasts while its VM does or a request is held for it, so there is none to leak.
"""

import asyncio
import contextlib
import fcntl
import functools
import io
import os
import socket
import struct
import subprocess
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from fleetspec.contract import layout
from fleetspec.scheduler.network import netlink
from fleetspec.scheduler.system import namespaces
from fleetspec.scheduler.system.errors import OperationError

HAS_IPV6 = os.path.exists("/proc/sys/net/ipv6")

_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_TAP_FLAGS = 0x0002 | 0x1000 | 0x4000  # IFF_TAP, IFF_NO_PI, IFF_VNET_HDR
_SIOCGSKNS, _SO_NETNS_COOKIE = 0x894C, 71
_IPV4_SETTINGS = {
    # All namespaces share one table of neighbours, which a guest could fill by asking.
    "conf/all/arp_ignore": 8,
    # Each refusal is told at once, so that nothing in the guest waits for a timeout.
    "icmp_ratemask": 0,
    # Packets to the guest stay at 64 KiB however slow it is, as guest/init.sh keeps those from it.
    "tcp_min_tso_segs": 44,
}
_IPV6_SETTINGS = {
    "conf/lo/disable_ipv6": 0,
    "conf/default/disable_ipv6": 0,
    "conf/default/addr_gen_mode": 1,
    "conf/default/accept_ra": 0,
    "icmp/ratelimit": 0,
}


class _Prepared(NamedTuple):
    rules: list[bytes]
    namespace: io.FileIO
    tun: io.FileIO


_spare: deque[_Prepared] = deque()  # one at most; threads race to take it
_making_spare = asyncio.Lock()


def build(uid: int, rules: bytes) -> None:
    """Move the calling thread into an unused namespace, ready for a VM that runs as `uid`."""
    prepared = _take_spare(rules) or _prepare(rules)
    with prepared.namespace, prepared.tun:
        namespaces.enter(prepared.namespace.fileno(), namespaces.NETWORK)
        fcntl.ioctl(prepared.tun, _TUNSETOWNER, uid)
        fcntl.ioctl(prepared.tun, _TUNSETPERSIST, 1)


async def prepare_spare(rules: bytes) -> None:
    """Make the next VM's namespace now, so that its wake does not wait for `nft`."""
    async with _making_spare:
        if not _spare:
            _spare.append(await namespaces.in_own_thread(lambda: _prepare(rules)))


def cookie_of(line: socket.socket) -> int:
    """Return a number for the socket's namespace, which no other has until the next boot."""
    return int.from_bytes(line.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8), "little")


class Namespace:
    """The namespace of a running VM, or of the requests that wait for its next one."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @classmethod
    def of_process(cls, pid: int) -> "Namespace":
        return cls(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY))

    @classmethod
    def of_socket(cls, line: socket.socket) -> "Namespace":
        return cls(fcntl.ioctl(line, _SIOCGSKNS))

    @functools.cached_property
    def cookie(self) -> int:
        with self.socket() as line:
            return cookie_of(line)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """A socket stays in the namespace where it was made. Nothing may be awaited inside."""
        home = _home()
        namespaces.enter(self._descriptor, namespaces.NETWORK)
        try:
            yield
        finally:
            namespaces.enter(home, namespaces.NETWORK)

    def join(self, uid: int) -> None:
        """Enter the namespace instead of calling `build`, for the same instance's next VM."""
        namespaces.enter(self._descriptor, namespaces.NETWORK)
        with _open_tap() as tun:
            fcntl.ioctl(tun, _TUNSETOWNER, uid)

    def socket(self) -> socket.socket:
        with self.entered():
            return socket.socket()

    def close(self) -> None:
        # Forgotten first, so that a late caller cannot enter whatever reuses the number.
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


@functools.cache
def _home() -> int:
    return os.open("/proc/self/ns/net", os.O_RDONLY)


def _take_spare(rules: bytes) -> _Prepared | None:
    """Return the spare namespace if it has these rules, and otherwise close it."""
    with contextlib.suppress(IndexError):
        spare = _spare.pop()
        if spare.rules == without_comments(rules):
            return spare
        spare.tun.close()
        spare.namespace.close()
    return None


def without_comments(rules: bytes) -> list[bytes]:
    return [line for line in rules.splitlines() if not line.startswith(b"#")]


def _prepare(rules: bytes) -> _Prepared:
    namespaces.unshare(namespaces.NETWORK)
    _load_rules(rules)
    _configure("ipv4", _IPV4_SETTINGS)
    if HAS_IPV6:
        _configure("ipv6", _IPV6_SETTINGS)
    with contextlib.ExitStack() as on_failure:
        tun = on_failure.enter_context(_open_tap())
        _wire(socket.if_nametoindex(layout.TAP))
        namespace = io.FileIO("/proc/thread-self/ns/net")
        on_failure.pop_all()
    return _Prepared(without_comments(rules), namespace, tun)


def _open_tap() -> io.FileIO:
    """Attach to the tap of the calling thread's namespace, and make it if there is none."""
    tun = io.FileIO("/dev/net/tun", "r+")
    try:
        fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", layout.TAP.encode(), _TAP_FLAGS))
    except OSError:
        tun.close()
        raise
    return tun


def _load_rules(rules: bytes) -> None:
    done = subprocess.run(["nft", "-f", "-"], input=rules, capture_output=True, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise OperationError("failed", f"nft refused its rules: {said}; run `fleetspec apply`")


def _configure(family: str, settings: dict[str, int]) -> None:
    for name, value in settings.items():
        with open(f"/proc/sys/net/{family}/{name}", "wb", buffering=0) as setting:
            setting.write(b"%d" % value)


def _wire(tap: int) -> None:
    """Make every address but the guest's local, so that all its packets end in the namespace."""
    with netlink.routing() as sock:
        netlink.bring_up(sock, netlink.LOOPBACK)
        netlink.bring_up(sock, tap, layout.HOST_MAC)
        netlink.add_address(sock, tap, layout.HOST_ADDRESS, 30)
        netlink.add_neighbour(sock, tap, layout.GUEST_ADDRESS, layout.GUEST_MAC)
        netlink.add_route(sock, netlink.LOOPBACK, "0.0.0.0/0")
        if HAS_IPV6:
            netlink.add_address(sock, tap, layout.HOST_LINK6, 64)
            for address in (layout.GUEST_LINK6, layout.GUEST_ADDRESS6):
                netlink.add_neighbour(sock, tap, address, layout.GUEST_MAC)
            netlink.add_route(sock, tap, layout.GUEST_ADDRESS6)
            netlink.add_route(sock, netlink.LOOPBACK, "::/0")
