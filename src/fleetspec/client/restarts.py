"""Restarts the instances whose memory runs on an earlier guest or Firecracker."""

from collections.abc import Iterable, Iterator

from fleetspec.client.host import HostClient
from fleetspec.contract import control
from fleetspec.ssh.errors import RefusedError


def outdated(client: HostClient, under: str | None) -> list[control.InstanceInfo]:
    listed = client.call(control.INSTANCES)
    return [i for i in listed if i.outdated and (not under or i.is_under(under))]


def restart(
    client: HostClient, instances: Iterable[control.InstanceInfo], timeout: float
) -> Iterator[tuple[str, str | None]]:
    """Yield each instance's name, and why it failed, if it did.

    They restart one at a time, and sleepers go back to sleep, so the host keeps its free memory.
    When an instance fails, the rest of its agent's are left as they are.
    """
    failed: dict[tuple[str, str], str] = {}
    for instance in instances:
        name, agent = instance.name, (instance.tenant, instance.agent)
        if instance.quarantined:
            yield name, "it is quarantined, and its memory is evidence"
        elif agent in failed:
            yield name, f"it was not tried, because {failed[agent]} failed"
        else:
            try:
                client.call(control.WAKE, control.Wake(instance=name, cold=True), timeout=timeout)
                if instance.state == "asleep":
                    client.call(control.SLEEP, control.Target(instance=name), timeout=timeout)
            except RefusedError as error:
                failed[agent] = name
                yield name, str(error)
            else:
                yield name, None
