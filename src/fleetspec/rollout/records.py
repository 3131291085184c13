"""Copies draining hosts' records of cost to a host that stays, so that `cost` keeps them."""

import time
from collections.abc import Collection
from urllib.parse import urlencode

from fleetspec.contract import control, metering
from fleetspec.rollout import transfer
from fleetspec.rollout.target import Target
from fleetspec.ssh.errors import HostError

# Later than any host's clock, so that the answer names the records and totals nothing.
_FAR_AHEAD = 86400


def carry(targets: Collection[Target]) -> dict[str, str]:
    """Return the reason for each host whose records were not copied. It is safe to repeat."""
    keeper = next((target for target in targets if target.host.state == "active"), None)
    failures = {}
    for source in targets:
        if keeper and source.host.state == "draining":
            try:
                _copy(source, keeper)
            except HostError as error:
                failures[source.name] = (
                    f"its records of cost were not copied to {keeper.name} ({error}); "
                    "apply again before you remove it"
                )
    return failures


def _copy(source: Target, keeper: Target) -> None:
    with source.scheduler() as sender, keeper.scheduler() as receiver:
        use = sender.call(control.USE, metering.Period(since=time.time() + _FAR_AHEAD))
        for each in (use, *use.copies):
            query = urlencode({"name": each.meter})
            transfer.pass_on(f"{metering.METER_PATH}?{query}", sender, receiver)
