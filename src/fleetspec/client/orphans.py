"""Finds and deletes the backups of instances that were given up."""

from collections.abc import Mapping, Sequence

import msgspec

from fleetspec.client.fleet import Answers, ask_hosts
from fleetspec.contract import control
from fleetspec.contract.transit import Declared, GivenUp, Pruning
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.spec import Fleet


def find(fleet: Fleet, timeout: float) -> dict[str, list[GivenUp]]:
    """Return, by owning host, the backups of instances that no host has."""
    if fleet.backup is None:
        raise UsageError("the fleet has no `backup`, so it names no bucket to prune")
    answers = ask_hosts(
        fleet.living_hosts,
        lambda c: (
            c.call(control.GIVEN_UP, _declared(fleet), timeout=timeout),
            c.call(control.INSTANCES),
        ),
    )
    if answers.failures:
        lines = (*map(str, answers.failures.values()), "Nothing is deleted until all hosts answer.")
        raise FleetspecError("\n".join(lines))
    held = {each.id for _, instances in answers.results.values() for each in instances}
    found = {}
    for host, (backups, _) in answers.results.items():
        found[host] = [each for each in backups if each.id not in held]
        held.update(each.id for each in backups)  # Several hosts may find the same one.
    return found


def prune(
    fleet: Fleet, found: Mapping[str, Sequence[GivenUp]], timeout: float
) -> Answers[list[GivenUp]]:
    declared = msgspec.structs.asdict(_declared(fleet))
    asked = {
        host: Pruning(ids=tuple(each.id for each in own), **declared) for host, own in found.items()
    }
    return ask_hosts(
        (fleet.hosts[host] for host, pruning in asked.items() if pruning.ids),
        lambda c: c.call(control.PRUNE_BACKUPS, asked[c.host.name], timeout=timeout),
    )


def _declared(fleet: Fleet) -> Declared:
    agents = (*(agent.id for agent in fleet.agents()), *fleet.renames)
    return Declared(agents=agents, living_hosts=tuple(host.name for host in fleet.living_hosts))
