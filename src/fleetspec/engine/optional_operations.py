"""The facts and operations of the deploys that a spec may name: the firewall and encryption."""

import hashlib
import shlex
from collections.abc import Iterable
from typing import NamedTuple, cast

from pyinfra.api.facts import FactBase
from pyinfra.api.operation import operation
from pyinfra.context import host
from pyinfra.facts.deb import DebPackage
from pyinfra.operations import apt

from fleetspec.engine.connector import FleetConnector
from fleetspec.engine.operations import Call, Commands, Script
from fleetspec.engine.scripts import script
from fleetspec.ssh.connection import Connection
from fleetspec.ssh.errors import HostError

_RULES = """\
# Written by fleetspec. The next apply undoes any edit.
table inet fleetspec_firewall
delete table inet fleetspec_firewall
table inet fleetspec_firewall {{
    chain input {{
        type filter hook input priority filter; policy drop;
        iif "lo" accept
        ct state established,related accept
        meta l4proto {{ icmp, ipv6-icmp }} accept
        udp sport . udp dport {{ 67 . 68, 547 . 546 }} accept
{ports}    }}
}}
"""


class SshAccess(NamedTuple):
    ports: list[int]
    tunnel: str  # the interface, if this connection arrives through a tunnel
    udp_ports: list[int]  # those on which the host listens


class Sshd(FactBase[SshAccess]):
    """The ports that sshd is configured for, and the one that this connection uses."""

    def command(self) -> str:
        return shlex.join(script("firewall", "access"))

    def process(self, output: list[str]) -> SshAccess:
        lines = [line.partition(" ")[::2] for line in output]
        tunnel = "".join(value for name, value in lines if name == "tunnel")
        tcp, udp = ([int(n) for name, n in lines if name == kind] for kind in ("port", "udp"))
        return SshAccess(tcp, tunnel, udp)


class FirewallDigest(FactBase[str]):
    """The digest of the firewall's rules, if they are in force and will be after a reboot."""

    def command(self) -> str:
        return shlex.join(script("firewall", "digest"))

    def process(self, output: list[str]) -> str:
        return output[0][:64]


class VolumeState(FactBase[str]):
    """`ready`, `empty`, `ours`, or why the disk must not be used."""

    def command(self, disk: str, path: str, unlock: str) -> str:
        return shlex.join(script("volume", "state", disk, path, unlock))

    def process(self, output: list[str]) -> str:
        return output[-1]


def install(*packages: str) -> None:
    if missing := [name for name in packages if not host.get_fact(DebPackage, package=name)]:
        apt.packages(
            name=f"install {', '.join(missing)}",
            packages=missing,
            update=True,
            no_recommends=True,
            extra_install_args="--no-remove -o DPkg::Lock::Timeout=600",
            _retries=5,
        )


@operation()
def firewall(tcp_ports: Iterable[int], udp_ports: Iterable[int]) -> Commands:
    """Ensure that only these ports are open. The host undoes rules that would shut SSH out."""
    lines = (
        f"        {protocol} dport {{ {', '.join(map(str, sorted(set(ports))))} }} accept\n"
        for protocol, ports in (("tcp", list(tcp_ports)), ("udp", list(udp_ports)))
        if ports
    )
    rules = _RULES.format(ports="".join(lines)).encode()
    if host.get_fact(FirewallDigest) == hashlib.sha256(rules).hexdigest():
        host.noop("the firewall is up to date")
        return
    connector = cast(FleetConnector, host.connector)

    def keep_or_undo() -> None:
        try:
            with Connection(connector.connection.host) as connection:
                connector.change(script("firewall", "keep"), connection=connection)
        except HostError as error:
            connector.change(script("firewall", "undo"))
            problem = f"the new rules were undone, as a new SSH connection failed: {error.problem}"
            raise HostError(error.host, problem) from None

    yield Script("firewall", "try", stdin=lambda: rules)
    yield Call(keep_or_undo)


@operation()
def encrypted_volume(disk: str, path: str, passphrase: str, unlock: str) -> Commands:
    """Ensure that an encrypted XFS volume on `disk` is mounted at `path`.

    + passphrase: it travels on standard input
    + unlock: `boot` keeps the passphrase on the host, and `apply` does not
    """
    state = host.get_fact(VolumeState, disk=disk, path=path, unlock=unlock)
    if state == "ready":
        host.noop("the volume is mounted")
    elif state in ("empty", "ours"):
        yield Script("volume", "provide", disk, path, unlock, stdin=passphrase.encode)
    else:
        raise HostError(host.name, state)
