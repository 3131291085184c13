"""Finds the host that owns an instance."""

import contextlib
import difflib
from collections.abc import Callable

from fleetspec.client.fleet import Answer, AnyFleet, ask_hosts, ask_schedulers, connect
from fleetspec.client.host import HostClient
from fleetspec.client.remote import RemoteFleet
from fleetspec.client.schedulers import Scheduler
from fleetspec.contract import control, layout, transit, users
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.placement import lockfile, placer
from fleetspec.spec import Fleet
from fleetspec.ssh.errors import HostError, RefusedError


def split_name(name: str) -> tuple[str, str, str]:
    """Split TENANT/AGENT[/KEY]. The key is all that follows the second slash, unchanged."""
    tenant, _, rest = name.partition("/")
    agent, _, key = rest.partition("/")
    if not (tenant and agent and f"{tenant}{agent}".isprintable()):
        raise UsageError(f"{name!r} is not an instance; write TENANT/AGENT or TENANT/AGENT/KEY")
    if key and (why := users.why_not_a_key(key)):
        raise UsageError(f"{name[:80]!r} is not an instance: {why}")
    return tenant, agent, key


def lacks_it(failure: FleetspecError) -> bool:
    """Return whether the host answered that it has no such instance."""
    return isinstance(failure, RefusedError) and failure.code in ("unknown", "misdirected")


def connect_to_owner(fleet: AnyFleet, name: str) -> Scheduler:
    """Look a declared instance up in the lock file, and ask the hosts about any other."""
    tenant, agent_name, key = split_name(name)
    if isinstance(fleet, RemoteFleet):
        return _search(fleet, name)
    lock, agent = lockfile.read_lock(fleet), f"{tenant}/{agent_name}"
    placed = lock.placement if lock else placer.place(fleet)
    owners, living = placed.units, {host.name: host for host in fleet.living_hosts}
    # A fork is on its parent's host, whatever the shard of its own key.
    shard = f"{agent}/{users.shard_key(key)}" if key else ""
    by_shard = placed.shards.get(shard, "")
    unit = name if name in placed.instances else shard
    owner = placed.instances.get(name, "" if users.is_fork_key(key) else by_shard)
    if owner in fleet.hosts:
        return _follow(fleet, name, unit, [owner, *placed.origins.get(unit, ())])
    likely = {host for known, host in owners.items() if f"{known}/".startswith(f"{agent}/")}
    hosts = [host for host in living.values() if host.name in likely or not likely]
    answers = ask_hosts(hosts, lambda c: c.call(control.INSTANCE, control.Target(instance=name)))
    for owner in answers.results:
        return HostClient(fleet.hosts[owner])
    if by_shard in fleet.hosts:
        return _connect(fleet, name, by_shard)
    silent = [str(failure) for failure in answers.failures.values() if not lacks_it(failure)]
    if agent in {declared.id for declared in fleet.agents()} and silent:
        raise FleetspecError("\n".join(silent))
    nearest = difflib.get_close_matches(name, placed.instances, 1)
    hint = f"did you mean {nearest[0]}?" if nearest else "see `fleetspec agent list`"
    raise UsageError(f"there is no instance {name}; if it is new, run `fleetspec apply`, or {hint}")


def ask_owner(fleet: AnyFleet, name: str, ask: Callable[[Scheduler], Answer]) -> Answer:
    """Ask the owner. If the instance moved while the request waited, ask the new owner."""
    try:
        with connect_to_owner(fleet, name) as client:
            return ask(client)
    except RefusedError as error:
        if error.owner is None or error.owner not in fleet.hosts:
            raise
        with _connect(fleet, name, error.owner) as client:
            return ask(client)


def ask_by_name_or_id(fleet: AnyFleet, name: str, ask: Callable[[Scheduler], Answer]) -> Answer:
    """Ask the owner. `name` may be TENANT/AGENT/ID, as in an alert; then every host is asked."""
    if layout.could_be_instance_id(split_name(name)[2]):
        query = control.LogQuery(instance=name)
        found = ask_schedulers(fleet.living_hosts, lambda c: c.call(control.LOGS, query))
        for host in found.results:
            with connect(fleet.hosts[host]) as client:
                return ask(client)
    return ask_owner(fleet, name, ask)


def _search(fleet: RemoteFleet, name: str) -> Scheduler:
    """Without a lock file, every host is asked. A user's first call may go to any of them."""
    target = control.Target(instance=name)
    answers = ask_schedulers(fleet.living_hosts, lambda c: c.call(control.INSTANCE, target))
    if answers.results:
        return fleet.hosts[max(answers.results, key=lambda host: answers.results[host].declared)]
    refusals = {host: e for host, e in answers.failures.items() if isinstance(e, RefusedError)}
    if silent := [error for error in answers.failures.values() if not lacks_it(error)]:
        raise FleetspecError("\n".join(map(str, silent)))
    named = (error.owner for error in refusals.values() if error.owner in fleet.hosts)
    return fleet.hosts[next(named, None) or next(iter(fleet.hosts))]


def _follow(fleet: Fleet, name: str, unit: str, hosts: list[str]) -> Scheduler:
    """Try the earlier owners too, because the lock file may record a move that is still pending."""
    earlier = [fleet.hosts[host] for host in hosts if host in fleet.hosts]
    tenant = fleet.tenants.get(name.partition("/")[0])
    if fleet.failover and tenant:  # Any host of its tenant may have taken it over.
        earlier += (fleet.hosts[host] for host in tenant.hosts if host not in hosts)
    given_to = set[str | None]()
    if len(earlier) > 1:
        for host in (host for host in earlier if host.state != "lost"):
            with contextlib.suppress(HostError), contextlib.ExitStack() as unless_found:
                client = unless_found.enter_context(HostClient(host))
                health = client.call(control.HEALTH)
                given_to.add(None if host.name == hosts[0] else health.handovers.get(unit))
                has_taken = health.handovers.get(unit) == host.name
                if health.standing == "member" and (has_taken or _has(client, name)):
                    unless_found.pop_all()
                    return client
    owner = _connect(fleet, name, hosts[0])
    if hosts[0] in given_to:  # An apply died between the transfer and its target's part.
        with contextlib.suppress(HostError):
            owner.call(control.TAKE, transit.Unit(unit=unit))
    return owner


def _has(client: HostClient, name: str) -> bool:
    return client.call(control.INSTANCE, control.Target(instance=name)).declared


def _connect(fleet: AnyFleet, name: str, host: str) -> Scheduler:
    if isinstance(fleet, Fleet) and fleet.hosts[host].state == "lost":
        raise FleetspecError(f"{name} was on {host}, which is lost; run `fleetspec host recover`")
    return connect(fleet.hosts[host])
