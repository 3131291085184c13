"""The order in which hosts change."""

from collections.abc import Collection
from dataclasses import dataclass

from fleetspec.spec import Fleet


@dataclass(frozen=True)
class Wave:
    number: int  # from 1
    group: str
    hosts: tuple[str, ...]
    soak: float  # seconds
    max_failures: int  # counted over all the group's waves


def waves(fleet: Fleet, only: Collection[str] | None = None) -> list[Wave]:
    """Return the waves for the hosts in `only`, or all. A percentage is of the whole group."""
    result: list[Wave] = []
    for stage in fleet.rollout:
        members = [host.name for host in fleet.living_hosts if host.group == stage.group]
        size = max(1, stage.batch.of(len(members)))
        chosen = [name for name in members if only is None or name in only]
        for start in range(0, len(chosen), size):
            hosts = tuple(chosen[start : start + size])
            result.append(Wave(len(result) + 1, stage.group, hosts, stage.soak, stage.max_failures))
    return result
