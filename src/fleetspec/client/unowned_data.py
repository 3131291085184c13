"""Finds and erases the data in stores of instances that no host has."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar

from fleetspec.client.fleet import Answers, ask_hosts
from fleetspec.client.host import HostClient
from fleetspec.contract import control
from fleetspec.contract.host import fingerprint
from fleetspec.contract.store_search import Ids, Search, Stranger
from fleetspec.errors import FleetspecError
from fleetspec.placement.lock import FILE_NAME, Lock
from fleetspec.spec import Fleet

_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class Found:
    unowned: dict[str, set[Stranger]]  # by the host that reaches their stores
    doubtful: set[str]  # Their last host is unknown to this spec, and may have them.

    @property
    def tenants_by_id(self) -> dict[str, str]:
        return {each.id: each.tenant for own in self.unowned.values() for each in own}


def find(fleet: Fleet, lock: Lock, former_hosts: Collection[str], timeout: float) -> Found:
    searches = _ask_all(fleet, lambda c: c.call(control.SEARCH_STORES, timeout=timeout))
    _require_applied(lock, searches)
    strangers = {each for search in searches.values() for each in search.strangers}
    asked = Ids(ids=tuple({each.id for each in strangers}))
    held = set[str]().union(*_ask_all(fleet, lambda c: c.call(control.HELD, asked)).values())
    known = set(map(fingerprint, (*fleet.hosts, *former_hosts)))
    doubtful = {each.id for each in strangers if each.woken_on not in known} - held
    kept = held | doubtful
    unowned = {
        host: {each for each in search.strangers if each.id not in kept}
        for host, search in searches.items()
    }
    return Found(unowned, doubtful)


def erase(
    fleet: Fleet, found: Found, ids: Collection[str], timeout: float
) -> Answers[control.Erased]:
    """Erase those of the found that `ids` has. Hosts take turns, as they may share a store."""
    answers = Answers[control.Erased]({}, {})
    for host, strangers in found.unowned.items():
        if own := tuple({each.id for each in strangers}.intersection(ids)):
            answer = _erase_through(fleet, host, Ids(ids=own), timeout)
            answers.results.update(answer.results)
            answers.failures.update(answer.failures)
    return answers


def _erase_through(fleet: Fleet, host: str, ids: Ids, timeout: float) -> Answers[control.Erased]:
    hosts = [fleet.hosts[host]]
    return ask_hosts(hosts, lambda c: c.call(control.PRUNE_STORES, ids, timeout=timeout))


def _ask_all(fleet: Fleet, ask: Callable[[HostClient], _Answer]) -> dict[str, _Answer]:
    answers = ask_hosts(fleet.living_hosts, ask)
    if answers.failures:
        lines = (*map(str, answers.failures.values()), "Nothing is erased until all hosts answer.")
        raise FleetspecError("\n".join(lines))
    return answers.results


def _require_applied(lock: Lock, searches: Mapping[str, Search]) -> None:
    """An instance that no host has may only be waiting for a recovery, a move or its volume."""
    owners = {unit: host for host, search in searches.items() for unit in search.units}
    differing = sorted(unit for unit, _ in owners.items() ^ lock.placement.units.items())
    causes = [f"{unit} is not where {FILE_NAME} has it" for unit in differing]
    causes += (
        f"{host} does not have the storage that {FILE_NAME} records"
        for host, search in searches.items()
        if search.storage_id != lock.storage.get(host)
    )
    if causes:
        raise FleetspecError(
            f"{causes[0]}, so nothing is erased; take the latest spec and lock, recover or forget "
            "any lost host, and run `fleetspec apply`"
        )
