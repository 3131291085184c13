"""Which host to ask about an instance."""

import difflib

from fleetspec.client.fleet import ask_hosts
from fleetspec.client.host import HostClient
from fleetspec.contract import control
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.plan import lockfile, placement
from fleetspec.spec import Fleet
from fleetspec.ssh.errors import RefusedError


def connect_to_owner(fleet: Fleet, name: str) -> HostClient:
    """The lock file knows declared instances. Forks and leftovers are known only to their host."""
    if not (name.isprintable() and name.count("/") >= 1):
        raise UsageError(f"{name!r} is not an instance; write TENANT/AGENT or TENANT/AGENT/KEY")
    lock = lockfile.read_lock(fleet)
    owners = (lock.placement if lock else placement.place(fleet)).instances
    if owners.get(name) in fleet.hosts:
        return HostClient(fleet.hosts[owners[name]])
    agent = "/".join(name.split("/")[:2])
    likely = {host for known, host in owners.items() if f"{known}/".startswith(f"{agent}/")}
    hosts = [host for host in fleet.hosts.values() if host.name in likely or not likely]
    answers = ask_hosts(hosts, lambda c: c.call(control.INSTANCE, control.Target(instance=name)))
    for owner in answers.results:
        return HostClient(fleet.hosts[owner])
    silent = [
        str(failure)
        for failure in answers.failures.values()
        if not (isinstance(failure, RefusedError) and failure.code == "unknown")
    ]
    if agent in {declared.id for declared in fleet.agents()} and silent:
        raise FleetspecError("\n".join(silent))
    nearest = difflib.get_close_matches(name, owners, 1)
    hint = f"did you mean {nearest[0]}?" if nearest else "see `fleetspec agent list`"
    raise UsageError(f"there is no instance {name}; if it is new, run `fleetspec apply`, or {hint}")
