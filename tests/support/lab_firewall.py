"""The built-in firewall on a lab host. Resetting the host removes its unit, but not its rules."""

import contextlib

_REMOVE = """
nft delete table inet fleetspec_firewall
find /etc/systemd/system -name 'fleetspec-firewall*' -delete
rm -f /etc/fleetspec-firewall.nft*
systemctl daemon-reload
systemctl stop fleetspec-firewall.service
true
"""


@contextlib.contextmanager
def removed_afterwards(lab):
    try:
        yield
    finally:
        for host in lab.hosts:
            lab.ssh(host, _REMOVE)


def is_on(lab, host):
    table = lab.ssh(host, "nft list table inet fleetspec_firewall", check=False)
    return "policy drop" in table.stdout
