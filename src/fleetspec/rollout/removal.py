"""Uninstalls fleetspec from a host that holds no agent's state."""

from collections.abc import Callable
from dataclasses import replace

from fleetspec.engine import observation
from fleetspec.engine.scripts import script
from fleetspec.placement import lockfile
from fleetspec.placement.lock import FORGOTTEN
from fleetspec.planning.observed import Observed
from fleetspec.rollout.hostlock import HostLock
from fleetspec.spec import Fleet, Host
from fleetspec.spec.problems import abridged
from fleetspec.ssh.connection import Connection
from fleetspec.ssh.errors import HostError, printable

_SECONDS = 3600
_DRAIN = "set `state: draining` and apply"


def remove(fleet: Fleet, host: Host, confirm: Callable[[], None]) -> None:
    lock = lockfile.read_lock(fleet)
    placed = [unit for unit, at in lock.placement.units.items() if at == host.name] if lock else []
    if placed and len(fleet.living_hosts) > 1:
        raise HostError(host.name, f"fleet.lock places {abridged(placed, 3)} on it; {_DRAIN} first")
    with Connection(host) as connection:
        held = HostLock(connection)
        try:
            _require_empty(fleet, host, observation.observe(connection))
            confirm()
            command = held.fenced(script("uninstall", host.storage.path))
            if (result := connection.run(command, timeout=_SECONDS)).status:
                raise HostError(host.name, printable(result.stderr) or "it failed; run this again")
        finally:
            held.release()
    if lock and host.name in lock.storage:
        # A later apply may then install it afresh.
        lockfile.write_lock(fleet, replace(lock, storage={**lock.storage, host.name: FORGOTTEN}))


def _require_empty(fleet: Fleet, host: Host, has: Observed) -> None:
    def refuse(problem: str) -> HostError:
        return HostError(host.name, f"{problem}. Nothing was removed.")

    applied, storage = has.manifest or has.config, host.storage.path
    if applied and (applied.fleet, applied.host) != (fleet.name, host.name):
        raise refuse(f"it is the host {applied.host!r} of {applied.fleet!r}; check the address")
    if applied and applied.storage != storage:
        raise refuse(f"its state is in {applied.storage}; set `storage.path` back to that")
    if has.machine.unmounted:
        raise refuse(f"{storage} is not mounted, and may hold state; mount it")
    if has.machine.foreign:
        raise refuse(f"{storage} holds files that are not fleetspec's; check `storage.path`")
    names = [each.name for each in has.instances or () if each.state != "new"]
    if names or has.storage.has_instances:
        held = f"the state of {abridged(names, 3)}" if names else "agents' state"
        raise refuse(f"it holds {held}; {_DRAIN}, or use `fleetspec agent erase`")
