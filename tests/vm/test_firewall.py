"""The built-in firewall on a host that the operator reaches through a tunnel."""

import pytest

from fleetspec.lab import access
from tests.support import lab_firewall
from tests.support.waiting import fails

pytestmark = pytest.mark.full

PORT, ENTRANCE = 51820, 2222
# The tunnel's far end is a network namespace. What enters at ENTRANCE reaches sshd from there.
OPEN = f"""
set -e
command -v socat || {{ apt-get update && apt-get install --yes socat; }}
ip netns add far
ip link add wire type veth peer name wire netns far
ip address add 10.0.5.1/24 dev wire; ip link set wire up
ip -n far address add 10.0.5.2/24 dev wire; ip -n far link set wire up
start() {{ systemd-run --collect --unit "lab-tunnel-$1" "${{@:2}}"; }}
tun=24,tun-name=tunnel0,iff-no-pi,up
start near socat UDP4-DATAGRAM:10.0.5.2:{PORT},bind=:{PORT} TUN:10.0.4.1/$tun
start far ip netns exec far socat UDP4-DATAGRAM:10.0.5.1:{PORT},bind=:{PORT} TUN:10.0.4.2/$tun
echo 'exec ip netns exec far socat - TCP:10.0.4.1:22' > /run/lab-tunnel.sh
start entrance socat TCP4-LISTEN:{ENTRANCE},bind=127.0.0.1,fork,reuseaddr \
    'EXEC:sh /run/lab-tunnel.sh'
timeout 60 sh -c 'until socat -u -T 3 TCP:127.0.0.1:{ENTRANCE} - | grep SSH-; do sleep 1; done'
"""
CLOSE = "systemctl stop 'lab-tunnel-*'; ip link del wire; ip netns del far; nft delete table ip lab"
# As after a reboot, the host has no record of the tunnel, so only a rule can admit its packets.
FORGET = f"""
table ip lab {{
    chain early {{ type filter hook prerouting priority raw; udp dport {PORT} notrack; }}
}}
"""


@pytest.fixture
def lab(site):
    lab = site.bare()
    (host,) = lab.hosts
    itself, known_hosts = lab.record.host(host), str(lab.record.home / access.KNOWN_HOSTS)
    route = {"port": ENTRANCE, "jump": f"{itself.address}:{itself.port}"}
    with lab.edit() as fleet:
        fleet["hosts"][host].update(ssh={**route, "known_hosts": known_hosts}, kvm=False)
        fleet["deploys"] = {"after": ["firewall"]}
    try:
        lab.ssh(host, OPEN)
        with lab_firewall.removed_afterwards(lab):
            yield lab
    finally:
        lab.ssh(host, CLOSE, check=False)


def test_it_refuses_to_shut_the_tunnel_that_the_operator_comes_through(lab):
    (host,) = lab.hosts
    said = fails(lab, "apply", "--yes")
    assert "SSH arrives through tunnel0; put that tunnel's port in `firewall_udp_ports`" in said
    with lab.edit() as fleet:
        fleet["deploys"]["data"] = {"firewall_udp_ports": PORT + 1}
    assert f"UDP ports that listen: {PORT})" in fails(lab, "apply", "--yes")
    assert not lab_firewall.is_on(lab, host)

    with lab.edit() as fleet:
        fleet["deploys"]["data"] = {"firewall_udp_ports": PORT}
    assert f"open only 22, {PORT}/udp" in lab.run("apply", "--yes").stdout
    assert lab_firewall.is_on(lab, host)
    lab.ssh(host, "nft --file -", input=FORGET)
    lab.run("plan", "--check")
