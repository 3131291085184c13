"""Which hosts a command is limited to."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from fleetspec.errors import UsageError
from fleetspec.spec import Host
from fleetspec.spec.problems import suggest


def select(hosts: Iterable[Host], limits: Iterable[str], option: str = "--limit") -> set[str]:
    """Each limit lists hosts, groups and globs of either, with commas. `!` leaves some out."""
    groups = {host.name: host.group for host in hosts}
    patterns = [pattern.strip() for limit in limits for pattern in limit.split(",")]

    def matching(pattern: str) -> set[str]:
        found = {n for n in groups if fnmatchcase(n, pattern) or fnmatchcase(groups[n], pattern)}
        if not found:
            advice = suggest(pattern, {*groups, *groups.values()})
            raise UsageError(f"{option} {pattern[:100]!r} matches no host or group; {advice}")
        return found

    wanted = [matching(pattern) for pattern in patterns if not pattern.startswith("!")]
    unwanted = [matching(pattern[1:]) for pattern in patterns if pattern.startswith("!")]
    if selected := set[str]().union(*wanted or [set(groups)]).difference(*unwanted):
        return selected
    raise UsageError(f"{option} leaves out every host; widen it")
