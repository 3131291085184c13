"""Where a guest may connect to. Whether an address is the host's own is for the host to say."""

import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple

from fleetspec.contract import layout

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_LABEL = r"[A-Za-z0-9_](?:[A-Za-z0-9_-]{0,61}[A-Za-z0-9_])?"
DNS_NAME = rf"{_LABEL}(?:\.{_LABEL}){{0,15}}\.?"

FORBIDDEN = {
    "the host itself": ("0.0.0.0/8", "127.0.0.0/8", "::/128", "::1/128"),
    "link-local": ("169.254.0.0/16", "fe80::/10"),
    "multicast or reserved": ("224.0.0.0/3", "ff00::/8"),
    "a cloud's metadata service": (
        *("100.100.100.200/32", "168.63.129.16/32", "192.0.0.192/32"),
        *("fd00:42::42/128", "fd00:c1::a9fe:a9fe/128", "fd00:ec2::/32"),
        *("fd00:a9fe:a9fe::1/128", "fd20:ce::254/128", "fd00:100::100:200/128"),
    ),
    "the link that every guest is on": (
        layout.HOST_ADDRESS,
        layout.GUEST_ADDRESS,
        layout.GUEST_ADDRESS6,
    ),
    # The host would dial these over IPv4, past every check of an IPv6 address.
    "an IPv4 address in IPv6 form": ("::/96", "::ffff:0:0/96"),
}
_FORBIDDEN = {
    ipaddress.ip_network(network): why
    for why, networks in FORBIDDEN.items()
    for network in networks
}
_MAPPED = ipaddress.IPv6Network("::ffff:0:0/96")
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")


class Rule(NamedTuple):
    target: str | Network  # a name is in lower case, and may start with `*.`
    port: int


def parse(text: str) -> Rule:
    """The error's message goes on from the text that was refused."""
    target, _, port = text.rpartition(":")
    if not re.fullmatch(r"[1-9][0-9]{0,4}", port) or int(port) > 65535 or not target:
        raise ValueError("is not DESTINATION:PORT; write it as example.com:443")
    if re.fullmatch(rf"(?:\*\.)?{DNS_NAME}", target) and not re.fullmatch(r"[0-9.]+", target):
        return Rule(target.lower().rstrip("."), int(port))
    try:
        if "%" not in target and (":" not in target or target.startswith("[")):
            return Rule(ipaddress.ip_network(re.sub(r"[\[\]]", "", target)), int(port))
    except ValueError:
        pass
    raise ValueError(
        "names no host or network; "
        "write it as example.com:443, 192.0.2.0/24:22 or [2001:db8::/32]:443"
    )


def forbidden(first: Address, last: Address | None = None) -> str | None:
    """What an address is, or all of a range, if no rule can allow it."""
    last = last or first
    if any(first in carrier and last in carrier for carrier in (_MAPPED, _NAT64)):
        inner = (ipaddress.IPv4Address(end.packed[-4:]) for end in (first, last))
        if why := forbidden(*inner):
            return why
    return next((why for net, why in _FORBIDDEN.items() if first in net and last in net), None)


class Allowed:
    def __init__(self, destinations: Iterable[str]) -> None:
        self._rules = [parse(text) for text in destinations]

    def address(self, address: Address, port: int) -> bool:
        networks = (t for t, p in self._rules if p == port and not isinstance(t, str))
        return any(address in network for network in networks)

    def name(self, name: str, port: int | None = None) -> bool:
        """On this port, or on any. `*.a` covers every name under `a`, and not `a` itself."""
        return any(
            name == target or (target.startswith("*.") and name.endswith(target[1:]))
            for target, declared in self._rules
            if isinstance(target, str) and port in (None, declared)
        )

    def exact_names(self, port: int) -> list[str]:
        return [t for t, p in self._rules if p == port and isinstance(t, str) and t[0] != "*"]
