"""Finds a page of instances by a part of their name, their id, a label or their state."""

import heapq
import itertools
from collections.abc import Iterator

from fleetspec.contract.control import InstanceInfo, Search
from fleetspec.scheduler.control import reports
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.rows import instance_name


async def page(manager: InstanceManager, wanted: Search) -> list[InstanceInfo]:
    stored = (reports.instance(manager, row) for row in await manager.database.search(wanted))
    found = heapq.merge(
        stored, _never_started(manager, wanted), key=lambda i: (i.tenant, i.agent, i.key)
    )
    return list(itertools.islice(found, wanted.limit))


def _never_started(manager: InstanceManager, wanted: Search) -> Iterator[InstanceInfo]:
    if wanted.state not in (None, "new"):
        return
    for (tenant, name), agent in sorted(manager.release.agents.items()):
        are_some = manager.database.counts.originals[tenant, name] < len(agent.config.keys)
        is_wanted = not wanted.tenants or tenant in wanted.tenants
        for key in agent.sorted_keys if are_some and is_wanted else ():
            matches = wanted.text.lower() in instance_name(tenant, name, key)
            is_later = matches and (tenant, name, key) > wanted.after
            if is_later and manager.database.named(tenant, name, key) is None:
                yield reports.never_started(manager, agent, key)
