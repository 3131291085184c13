"""A host firewall that opens only SSH, fleetspec's ports, and those that the spec adds."""

import re

from pyinfra.context import host

from fleetspec.engine import optional_operations
from fleetspec.ssh.errors import HostError

tcp_ports, udp_ports = (
    [int(port) for port in re.findall(r"[0-9]+", host.data.get(f"firewall_{kind}_ports", ""))]
    for kind in ("tcp", "udp")
)

optional_operations.install("iproute2", "nftables", "socat")
ssh = host.get_fact(optional_operations.Sshd)
# An open tunnel would pass the test of the new rules, and stay shut after the next reboot.
if ssh.tunnel and not set(udp_ports) & set(ssh.udp_ports):
    problem = f"SSH arrives through {ssh.tunnel}; put that tunnel's port in `firewall_udp_ports`"
    listening = ", ".join(map(str, sorted(set(ssh.udp_ports)))) or "none"
    raise HostError(host.name, f"{problem} (UDP ports that listen: {listening})")

tcp_ports = sorted({*ssh.ports, *host.data.ports.values(), *tcp_ports})
opened = [*map(str, tcp_ports), *(f"{port}/udp" for port in udp_ports)]
optional_operations.firewall(
    name=f"open only {', '.join(opened)}", tcp_ports=tcp_ports, udp_ports=udp_ports
)
