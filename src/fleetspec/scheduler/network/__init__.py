"""Each VM's network namespace, and the only way out of it.

- Each VM's tap is alone in an unnamed namespace (`nsenter -t PID -n`), which ends with the VM and
  has no link out, so flushing a ruleset opens nothing. One spare namespace is kept ready, so that a
  wake need not wait for `nft`. Its rules are the rendered `network.nft`.
- The scheduler relays egress instead of routing it, so the host needs no forwarding or NAT. The
  rules drop a guest's SYN and copy it to the scheduler, which dials the destination and then lets
  the SYN through. So a guest's `connect` succeeds only if the host's did. The price is TCP alone,
  on one thread. The kernel needs `nft_log`, `nfnetlink_log`, `nft_tproxy`, `nft_limit` and
  `nft_reject_inet`.
- The relay only peeks at a TLS hello, and systemd holds the listeners, so connections outlast a
  scheduler restart.
- A request that is held through a sleep stays in the VM's namespace, and the next VM starts there,
  so neither end notices.
"""

from fleetspec.scheduler.network.egress import Egress
from fleetspec.scheduler.network.namespace import (
    Namespace,
    build,
    cookie_of,
    prepare_spare,
    without_comments,
)

__all__ = ["Egress", "Namespace", "build", "cookie_of", "prepare_spare", "without_comments"]
