"""Which host to ask about an instance."""

import difflib

from fleetspec.client.fleet import ask_hosts
from fleetspec.client.host import HostClient
from fleetspec.contract import control, users
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.plan import lockfile, placement
from fleetspec.spec import Fleet
from fleetspec.ssh.errors import RefusedError


def split_name(name: str) -> tuple[str, str, str]:
    """The key is all that follows the second slash, exactly as the application gave it."""
    tenant, _, rest = name.partition("/")
    agent, _, key = rest.partition("/")
    if not (tenant and agent and f"{tenant}{agent}".isprintable()):
        raise UsageError(f"{name!r} is not an instance; write TENANT/AGENT or TENANT/AGENT/KEY")
    if key and (why := users.why_not_a_key(key)):
        raise UsageError(f"{name[:80]!r} is not an instance: {why}")
    return tenant, agent, key


def lacks_it(failure: FleetspecError) -> bool:
    """The host answered, and has no such instance."""
    return isinstance(failure, RefusedError) and failure.code in ("unknown", "misdirected")


def connect_to_owner(fleet: Fleet, name: str) -> HostClient:
    """The lock file knows declared instances. Forks and leftovers are known only to their host."""
    tenant, agent_name, key = split_name(name)
    lock, agent = lockfile.read_lock(fleet), f"{tenant}/{agent_name}"
    placed = lock.placement if lock else placement.place(fleet)
    owners = {**placed.instances, **placed.shards}
    # A fork is on its parent's host, whatever the shard of its own key.
    by_shard = placed.shards.get(f"{agent}/{users.shard_of(key):02}", "") if key else ""
    owner = placed.instances.get(name, "" if key.startswith("fork-") else by_shard)
    if owner in fleet.hosts:
        return HostClient(fleet.hosts[owner])
    likely = {host for known, host in owners.items() if f"{known}/".startswith(f"{agent}/")}
    hosts = [host for host in fleet.hosts.values() if host.name in likely or not likely]
    answers = ask_hosts(hosts, lambda c: c.call(control.INSTANCE, control.Target(instance=name)))
    for owner in answers.results:
        return HostClient(fleet.hosts[owner])
    if by_shard in fleet.hosts:
        return HostClient(fleet.hosts[by_shard])
    silent = [str(failure) for failure in answers.failures.values() if not lacks_it(failure)]
    if agent in {declared.id for declared in fleet.agents()} and silent:
        raise FleetspecError("\n".join(silent))
    nearest = difflib.get_close_matches(name, placed.instances, 1)
    hint = f"did you mean {nearest[0]}?" if nearest else "see `fleetspec agent list`"
    raise UsageError(f"there is no instance {name}; if it is new, run `fleetspec apply`, or {hint}")
