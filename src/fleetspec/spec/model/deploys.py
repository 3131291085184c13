"""A fleet's own pyinfra deploys."""

from typing import Annotated

from fleetspec.spec.model.base import Many, Section, Table, scalar, setting
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.model.words import Text, matching, parse_local_path
from fleetspec.spec.problems import shown

FIREWALL, ENCRYPTED_STORAGE = BUILT_IN = ("firewall", "encrypted-storage")


def _deploy(text: str) -> str:
    if text not in BUILT_IN and not text.endswith(".py"):
        raise ValueError(f"{shown(text)} is no deploy; name a .py file, {' or '.join(BUILT_IN)}")
    return parse_local_path(text)


Deploy = Annotated[str, scalar(_deploy, "path or built-in deploy")]
DataName = Annotated[
    str, matching(r"[a-z][a-z0-9_]{0,62}", "name", "use lower-case letters, digits and _")
]


class Deploys(Section):
    """pyinfra deploys that `apply` runs as root: the fleet's, then the group's, then the host's.

    `host.data` has `fleet_name`, `address`, `peer_address`, `group`, `labels`, `state`, `kvm`,
    `vcpus`, `memory` and `disk` (the capacity, in bytes), `storage_path`, `ssh_user`, `ssh_port`,
    and `ports`: those of `ingress`, `peer` and `metrics` that listen away from loopback.

    Relative paths in a deploy start at its folder, from which it can also import. `diff` and saved
    plans follow that folder's `.py` files and its `files/`, `tasks/` and `templates/`. An operation
    such as `server.shell` is always pending, unless a fact or `_if` guards it. `_run_once`,
    `_serial` and `_parallel` are refused, because `rollout` orders the hosts. A rollback does not
    undo a deploy, and nor does removing it from the list.

    **`firewall`** drops incoming traffic, other than ICMP, DHCP, replies, the ports on which sshd
    listens, `ports`, and the `data` keys `firewall_tcp_ports` and `firewall_udp_ports`, such as
    `"9100 10050"`. The host undoes new rules unless a new SSH connection passes them. If SSH comes
    through a tunnel, such as WireGuard, `firewall_udp_ports` must be set. Apply before you restart
    sshd on another port, with that port in `firewall_tcp_ports`.

    **`encrypted-storage`** belongs in `before`. It makes a LUKS2 volume with XFS on the `data` key
    `storage_disk`, and mounts it at the storage path. Name the disk as `/dev/disk/by-id/...`. The
    disk and the path must both be empty. The passphrase is the secret `storage_key`, which the host
    does not keep, so after a reboot its agents are down until `apply` unlocks the volume. With
    `storage_unlock: boot` in `data`, the root file system holds the passphrase, and the host
    unlocks the volume itself.
    """

    before: Many[Deploy] = setting(
        [], "These run first. They may mend what the preflight check finds."
    )
    after: Many[Deploy] = setting([], "These run after the switch, before the health check.")
    data: Table[DataName, Text] = setting(
        {}, "More values for `host.data`. A host overrides its group, and a group the fleet."
    )
    secrets: Table[DataName, Secret] = setting(
        {}, "Secrets for `host.data`, as text. fleetspec masks them in its output."
    )
