"""Works out which hosts' records a cost report includes, and which it lacks."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fleetspec.contract.metering import HostUse
from fleetspec.contract.wording import counted
from fleetspec.spec import Fleet

# A scheduler measures shared storage within moments of its first start.
_FIRST_MEASUREMENT_SECONDS = 300


class Source(NamedTuple):
    holder: str  # the host that answered
    use: HostUse  # its own records, or its copy of another host's


@dataclass(frozen=True)
class Coverage:
    sources: list[Source]
    retired: list[HostUse]  # the copies among them
    gaps: list[str]  # each says what the totals lack

    @property
    def uses(self) -> list[HostUse]:
        return [source.use for source in self.sources]


def of(fleet: Fleet, answers: Mapping[str, HostUse], silent: Collection[str]) -> Coverage:
    """A host's own records count if it answered, and otherwise the latest copy of them."""
    own = [Source(name, use) for name, use in answers.items()]
    answered = {use.meter for use in answers.values()}
    copies = [Source(name, copy) for name, use in answers.items() for copy in use.copies]
    latest = {
        source.use.meter: source
        for source in sorted(copies, key=lambda source: source.use.copied or 0.0)
        if source.use.meter not in answered
    }
    retired = [source for source in latest.values() if source.use.since < source.use.until]
    gaps = [f"{', '.join(silent)} did not answer"] if silent else []
    backups = [source.use for source in latest.values() if source.use.recovered]
    lost = {host.name for host in fleet.hosts.values() if host.state == "lost"}
    if missing := sorted(lost - {use.host for use in backups}):
        gaps.append(f"the records of the lost {', '.join(missing)} are missing")
    since = min((use.since for use in answers.values()), default=math.inf)
    losses = [use for use in backups if (use.recovered or 0) >= since]
    if cut_short := sorted({use.host for use in losses if use.until == use.copied}):
        gaps.append(f"the records of the lost {', '.join(cut_short)} end at the last backup")
    known = [source.use for source in (*own, *latest.values())]
    strays = sum(use.arrivals - use.departures for use in known)
    if strays > 0 and not (gaps or losses):  # A lost host records no departures.
        gaps.append(f"{counted(strays, 'instance')} came from a host whose records are missing")
    in_period = [source for source in (*own, *retired) if source.use.since < source.use.until]
    if older := [
        use.host or holder
        for holder, use in in_period
        if use.measured_since is None or use.measured_since > use.since + _FIRST_MEASUREMENT_SECONDS
    ]:
        gaps.append(
            f"for a part of this period, an earlier fleetspec on {', '.join(older)} recorded no "
            "overheads, and did not tell sleep snapshots from other storage"
        )
    if unitemized := [
        use.host or holder
        for holder, use in in_period
        if (use.itemized_since or math.inf) > use.since + _FIRST_MEASUREMENT_SECONDS
    ]:
        gaps.append(
            f"for a part of this period, an earlier fleetspec on {', '.join(unitemized)} recorded "
            "no tokens, transfers of snapshots or users' storage"
        )
    return Coverage([*own, *retired], [source.use for source in retired], gaps)
