"""Pages of instances, checkpoints and actions."""

import bisect
import heapq
import itertools
from collections.abc import Iterator
from typing import TypeVar

from fleetspec.contract import api, cursors
from fleetspec.scheduler.applications import views
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError

# A page ends after this many instances, matching or not, so that no filter stalls the scheduler.
MOST_EXAMINED = 2000

_Position = TypeVar("_Position")


def instances(manager: InstanceManager, order: api.Order, wanted: api.Filter) -> api.Instances:
    manager.registry.require_membership()
    manager.registry.require_all_known(order.tenant)
    after = position(wanted.cursor, tuple[str, str]) if wanted.cursor else None
    labels = [label.partition("=")[::2] for label in wanted.label]
    found: list[api.Instance] = []
    for examined, each in enumerate(_after(manager, order, wanted, after), 1):
        if wanted.state in (None, each.state) and all(each.labels.get(n) == v for n, v in labels):
            found.append(each)
        if len(found) > wanted.limit or examined >= MOST_EXAMINED:
            last = found[wanted.limit - 1] if len(found) > wanted.limit else each
            following = cursors.encode((last.agent, last.key))
            return api.Instances(instances=found[: wanted.limit], next=following)
    return api.Instances(instances=found)


def checkpoints(manager: InstanceManager, instance: Instance, page: api.Page) -> api.Checkpoints:
    after = position(page.cursor, tuple[float, str]) if page.cursor else (0.0, "")
    infos = (each.info for each in manager.database.checkpoints(instance.row.id))
    later = sorted(
        (info.created, info.id, info) for info in infos if (info.created, info.id) > after
    )
    following = cursors.encode(later[page.limit - 1][:2]) if len(later) > page.limit else None
    shown = [views.checkpoint(info) for _, _, info in later[: page.limit]]
    return api.Checkpoints(checkpoints=shown, next=following)


def actions(manager: InstanceManager, instance: Instance, page: api.Page) -> api.Actions:
    before = position(page.cursor, tuple[float, str]) if page.cursor else None
    found = manager.ledger.latest(instance.row.id, page.limit + 1, before)
    fields = api.Action.__struct_fields__
    shown = [api.Action(**{name: getattr(each, name) for name in fields}) for each in found]
    last = shown[page.limit - 1] if len(shown) > page.limit else None
    following = cursors.encode((last.created, last.id)) if last else None
    return api.Actions(actions=shown[: page.limit], next=following)


def position(cursor: str, kind: type[_Position]) -> _Position:
    try:
        return cursors.decode(cursor, kind)
    except ValueError as error:
        raise OperationError("invalid", str(error)) from None


def _after(
    manager: InstanceManager, order: api.Order, wanted: api.Filter, after: tuple[str, str] | None
) -> Iterator[api.Instance]:
    """Yield the instances in the order of agent and key, with those that have never started."""
    names = sorted(name for tenant, name in manager.release.agents if tenant == order.tenant)
    for name in names:
        is_wanted = wanted.agent in (None, name) and (not order.agents or name in order.agents)
        if is_wanted and (after is None or name >= after[0]):
            start = max(wanted.key or "", after[1] if after and name == after[0] else "")
            own = (
                e for e in _of_agent(manager, order.tenant, name, start) if (name, e.key) != after
            )
            yield from itertools.takewhile(lambda each: wanted.key in (None, each.key), own)


def _of_agent(
    manager: InstanceManager, tenant: str, name: str, start: str
) -> Iterator[api.Instance]:
    database, declared = manager.database, manager.release.agents[tenant, name].sorted_keys
    rows = database.instances_of(tenant, name, start)
    stored = (
        views.instance(manager, r) for r in rows if not r.scratch and manager.registry.declared(r)
    )
    keys = itertools.islice(declared, bisect.bisect_left(declared, start), None)
    blank = (api.Instance(id=None, agent=name, key=key, state="new") for key in keys)
    merged = heapq.merge(stored, blank, key=lambda each: each.key)
    return (next(equal) for _, equal in itertools.groupby(merged, lambda each: each.key))
