"""Finds and deletes the backups of instances that were given up."""

from collections.abc import Mapping, Sequence

from fleetspec.client.fleet import Answers, ask_hosts
from fleetspec.contract import control
from fleetspec.contract.transit import GivenUp, Pruning
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.spec import Fleet


def find(fleet: Fleet, timeout: float) -> dict[str, list[GivenUp]]:
    """Return, by owning host, the backups of instances that no host has."""
    if fleet.backup is None:
        raise UsageError("the fleet has no `backup`, so it names no bucket to prune")
    answers = ask_hosts(
        fleet.living_hosts,
        lambda c: (c.call(control.GIVEN_UP, timeout=timeout), c.call(control.INSTANCES)),
    )
    if answers.failures:
        lines = (*map(str, answers.failures.values()), "Nothing is deleted until all hosts answer.")
        raise FleetspecError("\n".join(lines))
    held = {each.id for _, instances in answers.results.values() for each in instances}
    return {
        host: [each for each in backups if each.id not in held]
        for host, (backups, _) in answers.results.items()
    }


def prune(
    fleet: Fleet, found: Mapping[str, Sequence[GivenUp]], timeout: float
) -> Answers[list[GivenUp]]:
    asked = {host: Pruning(ids=tuple(each.id for each in own)) for host, own in found.items()}
    return ask_hosts(
        (fleet.hosts[host] for host, pruning in asked.items() if pruning.ids),
        lambda c: c.call(control.PRUNE_BACKUPS, asked[c.host.name], timeout=timeout),
    )
