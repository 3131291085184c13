"""Judges and sums the figures of an agent's sides."""

import itertools
from collections.abc import Iterable

from msgspec.structs import replace

from fleetspec.contract.releases import LATENCY_BOUNDS, SideReport

# A few instances can fail for reasons of their own, which must not stop every rollout.
FAILED_SHARE = 0.2
# Errors count once there are this many requests, and their share has risen by this much.
ENOUGH_REQUESTS = 10
ERROR_RISE = 0.25
_SUMMED = ("requests", "errors", "crashes", "instances", "failed_instances", "restarting")


def why_failing(side: SideReport, stable: SideReport) -> str | None:
    """Say why a changed side must stop a rollout. A canary is compared with the stable side."""
    if side.failed_instances and side.failed_instances >= FAILED_SHARE * side.instances:
        return f"{side.failed_instances} of {side.instances} instances failed ({side.cause})"
    usual, when = side.earlier_error_share, "before the change"
    if side.side == "canary" and stable.requests >= ENOUGH_REQUESTS:
        usual, when = stable.errors / stable.requests, "on the stable side"
    if side.requests >= ENOUGH_REQUESTS and side.errors / side.requests >= usual + ERROR_RISE:
        return f"{side.errors} of {side.requests} requests failed, against {usual:.0%} {when}"
    return None


def merged(reports: Iterable[SideReport]) -> list[SideReport]:
    """Sum the hosts' reports of each side. An agent's stable side comes first."""
    sums: dict[tuple[str, bool], SideReport] = {}
    for report in reports:
        key = (report.agent, report.side == "canary")
        if known := sums.get(key):
            buckets = itertools.zip_longest(known.latency, report.latency, fillvalue=0)
            counts = {name: getattr(known, name) + getattr(report, name) for name in _SUMMED}
            report = replace(report, latency=tuple(map(sum, buckets)), **counts)
        sums[key] = report
    return [sums[key] for key in sorted(sums)]


def latency_bound(report: SideReport, share: float) -> float | None:
    """Return the seconds within which this share of the replies began, rounded up to a bucket."""
    wanted = share * sum(report.latency)
    for bound, count in zip(LATENCY_BOUNDS, itertools.accumulate(report.latency), strict=False):
        if count and count >= wanted:
            return bound
    return LATENCY_BOUNDS[-1] if wanted else None
