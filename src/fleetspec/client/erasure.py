"""Erases an instance on every host that may hold some of its data."""

from collections import defaultdict

from fleetspec.client import owners
from fleetspec.client.fleet import AnyFleet, ask_schedulers
from fleetspec.contract import control, users
from fleetspec.spec import Fleet


def erase(fleet: AnyFleet, name: str, timeout: float) -> control.Erased:
    """Erase the instance, then its old copies. They stay if the owner refuses or is unreachable."""
    target = control.Target(instance=name)
    own = ask_schedulers(
        fleet.living_hosts, lambda c: c.call(control.ERASURE, target, timeout=timeout)
    )
    failed = {host: error for host, error in own.failures.items() if not owners.lacks_it(error)}
    obstacles = [str(error) for error in failed.values()]
    if obstacles and not own.results:
        return control.Erased(names=(), unreached=tuple(obstacles))
    if not own.results and isinstance(fleet, Fleet) and _is_protected(fleet, name):
        return control.Erased(names=())
    others = (host for host in fleet.living_hosts if host.name not in failed)
    copies = ask_schedulers(others, lambda c: c.call(control.ERASE_COPIES, target, timeout=timeout))
    obstacles += map(str, copies.failures.values())
    results = [*own.results.items(), *copies.results.items()]
    # Every host reports an earlier bucket, so each thing is listed once, with its hosts.
    reporters: dict[str, set[str]] = defaultdict(set)
    for host, result in results:
        for what in result.unreached:
            reporters[what].add(host)
    left = (f"{', '.join(sorted(hosts))}: {what}" for what, hosts in reporters.items())
    names = dict.fromkeys(each for _, result in results for each in result.names)
    return control.Erased(names=tuple(names), unreached=(*left, *obstacles))


def _is_protected(fleet: Fleet, name: str) -> bool:
    """Check `protect` here too, because a lost owner cannot refuse the erasure."""
    tenant, agent_name, key = owners.split_name(name)
    agent = fleet.tenants[tenant].agents.get(agent_name) if tenant in fleet.tenants else None
    return bool(agent and agent.protect and not agent.per_user and not users.is_fork_key(key))
