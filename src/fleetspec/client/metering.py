"""Reading a host's records of cost."""

from fleetspec.client.host import HostClient
from fleetspec.contract import control
from fleetspec.contract.metering import ActivityQuery, ActivitySpan, HostUse


def activity(client: HostClient, use: HostUse) -> list[ActivitySpan]:
    """Of the same period as its totals."""
    spans: list[ActivitySpan] = []
    after: int | None = 0
    copy = use.meter if use.copied else ""
    while after is not None:
        query = ActivityQuery(since=use.since, until=use.until, after=after, copy=copy)
        page = client.call(control.ACTIVITY, query)
        spans += page.spans
        after = page.next
    return spans
