"""Decides where a guest may connect. The host itself checks for its own addresses."""

import contextlib
import ipaddress
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

from fleetspec.contract import layout

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network
# The addresses of a service's or a host's name, or None if they cannot be known.
Resolved = Callable[[str], list[Address] | None]

TLS_PORT = 443
UNDECLARED = "it is not in its `egress`"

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

# Private, carrier-grade NAT, unique local and site-local addresses, and NAT64's for local use.
PRIVATE = (
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),
    *("fc00::/7", "fec0::/10", "64:ff9b:1::/48"),
)
_PRIVATE = [ipaddress.ip_network(network) for network in PRIVATE]


class Rule(NamedTuple):
    target: str | Network  # a name is in lower case, and may start with `*.`
    port: int


def parse(text: str) -> Rule:
    """Parse a rule. An error's message is written to follow the refused text."""
    target, _, port = text.rpartition(":")
    if not re.fullmatch(r"[1-9][0-9]{0,4}", port) or int(port) > 65535 or not target:
        raise ValueError("is not DESTINATION:PORT; write it as example.com:443")
    if re.fullmatch(rf"(?:\*\.)?{DNS_NAME}", target) and not re.fullmatch(r"[0-9.]+", target):
        return Rule(target.lower().rstrip("."), int(port))
    given = None
    if "%" not in target and (":" not in target or target.startswith("[")):
        with contextlib.suppress(ValueError):
            given = ipaddress.ip_interface(re.sub(r"[\[\]]", "", target))
    if given is not None:
        if given.ip == given.network.network_address:
            return Rule(given.network, int(port))
        form = "[{}]:{}" if given.version == 6 else "{}:{}"
        raise ValueError(
            f"has host bits set; write {form.format(given.network, port)} for the network, "
            f"or {form.format(given.ip, port)} for the one address"
        )
    raise ValueError(
        "names no host or network; "
        "write it as example.com:443, 192.0.2.0/24:22 or [2001:db8::/32]:443"
    )


def forbidden(first: Address, last: Address | None = None) -> str | None:
    """Return why no rule can allow this address or this whole range, or None if one can."""
    last = last or first
    if any(first in carrier and last in carrier for carrier in (_MAPPED, _NAT64)):
        inner = (ipaddress.IPv4Address(end.packed[-4:]) for end in (first, last))
        if why := forbidden(*inner):
            return why
    return next((why for net, why in _FORBIDDEN.items() if first in net and last in net), None)


def narrowing(text: str, fleet_addresses: Iterable[str] = ()) -> str | None:
    """Describe what a rule covers but does not open. Return None if it opens all of it.

    A host that `fleet_addresses` gives by name is left out, since only a host can resolve it.
    """
    target = parse(text).target
    if isinstance(target, str):
        wide = target.startswith("*.")
        return "names that resolve to a private address or to a fleet's host" if wide else None
    if _is_specific(target):
        return None
    covered = _unwrapped(target)
    closed = [str(network) for network in _PRIVATE if network.overlaps(covered)]
    for host in fleet_addresses:
        with contextlib.suppress(ValueError):
            if (address := ipaddress.ip_address(host)) in covered and not is_private(address):
                closed.append(f"the host {host}")
    return ", ".join(closed) or None


def is_private(address: Address) -> bool:
    return any(unwrapped(address) in network for network in _PRIVATE)


def unwrapped(address: Address) -> Address:
    """Return the IPv4 address behind a NAT64 address, and any other address unchanged."""
    return ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else address


def _unwrapped(network: Network) -> Network:
    if network.prefixlen < _NAT64.prefixlen or network[0] not in _NAT64:
        return network
    return ipaddress.IPv4Network((unwrapped(network[0]), network.prefixlen - _NAT64.prefixlen))


def _is_specific(network: Network) -> bool:
    """Return whether it is one address or lies in a private range; both are deliberate."""
    inner = _unwrapped(network)
    return inner.num_addresses == 1 or any(inner[0] in n and inner[-1] in n for n in _PRIVATE)


class Verdict(NamedTuple):
    denial: str | None = None  # The reason, if the connection is denied.
    by_name: bool = False  # Only a name allows it, and no network does.


class Allowed:
    """An agent's rules, with the services' URLs and the hosts that those rules must not open."""

    def __init__(
        self,
        destinations: Iterable[str],
        service_urls: Iterable[str] = (),
        fleet_addresses: Iterable[str] = (),
    ) -> None:
        self._rules = [parse(text) for text in destinations]
        self._services = [endpoint(url) for url in service_urls]
        self._hosts = [_name_or_address(host) for host in fleet_addresses]

    def judge(self, address: Address, port: int, names: list[str], resolved: Resolved) -> Verdict:
        """`names` are those that resolved to the address, as far as the guest may rely on them."""

        def is_there(host: str | Address) -> bool:
            # A name server may have given the guest an address that `resolved` has not seen.
            return host in names or _has(host, address, resolved)

        networks = [network for network in self._networks(port) if address in network]
        if not (networks or any(self.name(name, port) for name in names)):
            return Verdict(UNDECLARED)
        exact = [name for name in names if name in self.exact_names(port)]
        services = [host for host, service_port in self._services if service_port == port]
        if found := [host for host in services if is_there(host)]:
            # Sites that share a service's address can be told apart by the TLS hello alone.
            shared = port == TLS_PORT and all(isinstance(host, str) for host in found)
            if shared and any(name not in services for name in exact):
                return Verdict(by_name=True)
            return Verdict("one of its `services` is there, which it must call through the gateway")
        denial = None
        if unknown := [name for name in self.service_names(port) if resolved(name) is None]:
            denial = f"the host cannot resolve {unknown[0]}, so that service may be there"
            networks = [network for network in networks if network.num_addresses == 1]
        elif is_private(address) or any(map(is_there, self._hosts)):
            denial = (
                "a wide rule opens no private address and none of the fleet's hosts; "
                "add the exact name, or a network inside that range, to its `egress`"
            )
            networks = [network for network in networks if _is_specific(network)]
        if networks:
            return Verdict()
        return Verdict(denial) if denial and not exact else Verdict(by_name=True)

    def reveals(self, name: str, address: Address) -> bool:
        """Whether a DNS answer may hold the address. A wildcard must not map a private network."""
        return not is_private(address) or any(
            name == target
            if isinstance(target, str)
            else address in target and _is_specific(target)
            for target, _ in self._rules
        )

    def name(self, name: str, port: int | None = None) -> bool:
        """Return whether a rule allows the name. `*.a` covers every name under `a`, but not `a`."""
        return any(
            name == target or (target.startswith("*.") and name.endswith(target[1:]))
            for target, declared in self._rules
            if isinstance(target, str) and port in (None, declared)
        )

    def exact_names(self, port: int) -> list[str]:
        return [t for t, p in self._rules if p == port and isinstance(t, str) and t[0] != "*"]

    def service_names(self, port: int) -> list[str]:
        return [host for host, p in self._services if p == port and isinstance(host, str)]

    def host_names(self, port: int) -> list[str]:
        """Return the names of the fleet's hosts, if a wide rule on this port could cover one."""
        is_wide = any(
            target.startswith("*.") if isinstance(target, str) else not _is_specific(target)
            for target, declared in self._rules
            if declared == port
        )
        return [host for host in self._hosts if is_wide and isinstance(host, str)]

    def _networks(self, port: int) -> list[Network]:
        return [t for t, p in self._rules if p == port and not isinstance(t, str)]


def endpoint(url: str) -> tuple[str | Address, int]:
    """Return the host and port of a service's URL."""
    parts = urlsplit(url)
    usual_port = TLS_PORT if parts.scheme == "https" else 80
    return _name_or_address(parts.hostname or ""), parts.port or usual_port


def _name_or_address(host: str) -> str | Address:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return host.lower().rstrip(".")


def _has(host: str | Address, address: Address, resolved: Resolved) -> bool:
    addresses = (resolved(host) or []) if isinstance(host, str) else [host]
    return unwrapped(address) in map(unwrapped, addresses)
