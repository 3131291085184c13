"""Asks the hosts what they have taken over in failovers, so that the lock can adopt it."""

from dataclasses import replace

from fleetspec.client.fleet import ask_hosts
from fleetspec.contract import control
from fleetspec.placement.lock import Lock
from fleetspec.placement.renames import Renames
from fleetspec.spec import Fleet


def adopted(fleet: Fleet, lock: Lock) -> tuple[Lock, list[str]]:
    """Return the lock with the new owners, and the hosts that did not answer.

    A host that the lock knows no storage of has never been applied, and is not asked. A unit that
    the lock already moves away from its new owner is left as it is.
    """
    hosts = (host for host in fleet.living_hosts if host.name in lock.storage)
    answers = ask_hosts(hosts, lambda client: client.call(control.HEALTH))
    placement, renames, owners = lock.placement, Renames(fleet), {}
    locked, origins = placement.units, dict(placement.origins)
    for host, health in answers.results.items():
        for unit, source in health.takeovers.items() if health.standing == "member" else ():
            is_here = health.handovers.get(unit, host) == host
            unit = unit if unit in locked else renames.unit(unit)
            is_leaving = origins.get(unit, ())[:1] == (host,) and locked[unit] != source
            if is_here and locked.get(unit, host) != host and not is_leaving:
                owners[unit], origins[unit] = host, (locked[unit], *origins.get(unit, ()))
    placement = replace(placement.with_owners(owners), origins=origins)
    return replace(lock, placement=placement), list(answers.failures)
