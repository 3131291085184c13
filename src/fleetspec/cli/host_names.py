"""Finds the hosts that a command line names."""

from typing import TYPE_CHECKING, Annotated

from fleetspec.cli import completion, queries
from fleetspec.cli.options import argument
from fleetspec.errors import UsageError

if TYPE_CHECKING:
    from fleetspec.spec import Fleet, Host

HostName = Annotated[str, argument("HOST", "A host of the fleet.", completion.hosts)]


def named_host(loaded: "Fleet", name: str) -> "Host":
    from fleetspec.spec.problems import suggest

    if (host := loaded.hosts.get(name)) is None:
        raise UsageError(f"there is no host {name[:100]!r}; {suggest(name, loaded.hosts)}")
    if host.state == "lost":
        raise UsageError(f"{name} is declared lost; set its `state` back, and apply first")
    return host


def members(loaded: "Fleet", groups: list[str]) -> list["Host"]:
    from fleetspec.spec.problems import suggest

    known = {host.group for host in loaded.living_hosts}
    for group in groups:
        if group not in known:
            raise UsageError(f"--group {group[:100]!r} matches no host; {suggest(group, known)}")
    queries.warn_of_lost(loaded)
    return [host for host in loaded.living_hosts if host.group in groups]


def limited(loaded: "Fleet", limits: list[str] | None) -> list["Host"]:
    """Return the hosts that --limit selects, or all of them. Lost hosts are left out."""
    from fleetspec.placement.selection import select

    chosen = select(loaded.hosts.values(), limits) if limits else loaded.hosts
    queries.warn_of_lost(loaded)
    return [host for host in loaded.living_hosts if host.name in chosen]
