"""The part of `status` that lists the instances that crashed lately."""

import time
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from fleetspec.contract.control import CrashReport, HostStatus, InstanceInfo
from fleetspec.contract.names import split_name
from fleetspec.scheduler.lifecycle import agent_output
from fleetspec.scheduler.lifecycle.manager import InstanceManager

_RECENT_SECONDS = 86400
_INSTANCES_PER_AGENT = 5
_OUTPUT_CHARACTERS = 200
_OWN_LINE = "fleetspec: "
_OWN_EXIT_LINE = "fleetspec: the agent ended"


def latest(instances: Iterable[InstanceInfo]) -> tuple[tuple[CrashReport, ...], int]:
    """Return reports of each agent's latest few, without output, and the number of the others."""
    by_agent, since = defaultdict(list), time.time() - _RECENT_SECONDS
    for info in sorted(instances, key=lambda each: (-(each.crashes.last_at or 0), each.name)):
        crashes = info.crashes
        if crashes.looping or crashes.disk_full or (crashes.last_at or 0) > since:
            report = CrashReport(instance=info.name, crashes=crashes, last_output="")
            by_agent[info.tenant, info.agent].append(report)
    shown = [each for _, own in sorted(by_agent.items()) for each in own[:_INSTANCES_PER_AGENT]]
    return tuple(shown), sum(map(len, by_agent.values())) - len(shown)


def with_output(manager: InstanceManager, status: HostStatus) -> HostStatus:
    crashed = (replace(r, last_output=_last_line(manager, r.instance)) for r in status.crashed)
    return replace(status, crashed=tuple(crashed))


def _last_line(manager: InstanceManager, name: str) -> str:
    """The agent's last line before it last ended, or else its last line."""
    tenant, agent, key = split_name(name)
    if (row := manager.database.named(tenant, agent, key)) is None:
        return ""
    instance = manager.registry.load(row)
    text = instance.log.read().text
    before = text.rpartition(f"\n{_OWN_EXIT_LINE}")[0] or text
    lines = agent_output.masked(instance.declared, before).splitlines()
    own = (line for line in reversed(lines) if line.strip() and not line.startswith(_OWN_LINE))
    return next(own, "")[:_OUTPUT_CHARACTERS]
