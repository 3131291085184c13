"""Builds the replies to the control calls that only read."""

import asyncio
import contextlib
import functools
import heapq
import itertools
import operator
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path

from fleetspec import __version__
from fleetspec.contract.actions import UNDECIDED
from fleetspec.contract.control import (
    Health,
    HostStatus,
    InstanceInfo,
    SnapshotInfo,
    State,
    TenantStatus,
)
from fleetspec.contract.releases import SideReport
from fleetspec.policy import budgets
from fleetspec.scheduler.control import crash_reports
from fleetspec.scheduler.controllers import default_policy, scrubber
from fleetspec.scheduler.lifecycle import (
    crashes,
    displacement,
    key_rotation,
    templates,
    usage,
    verification,
)
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.registry import EXCLUSIONS
from fleetspec.scheduler.snapshots import vault
from fleetspec.scheduler.state.counts import MOST_EVENTFUL, NOTICE_SECONDS
from fleetspec.scheduler.state.rows import InstanceRow, instance_name, snapshot_info
from fleetspec.scheduler.stores import locations
from fleetspec.scheduler.system.errors import harmless
from fleetspec.scheduler.system.release import Agent

_LINES_PER_AGENT = 5
_NEARLY = 0.9
_LISTED_AT_ONCE = 20


def health(manager: InstanceManager, runtime: str) -> Health:
    return Health(
        version=__version__,
        digest=manager.release.digest,
        runtime=runtime,
        standing=manager.registry.membership,
        handovers=manager.registry.handovers.owners,
        unsettled=_is_unsettled(manager),
        tries_staged=True,
        failovers=manager.registry.failovers,
        takeovers=manager.registry.takeovers,
    )


def instance(manager: InstanceManager, row: InstanceRow) -> InstanceInfo:
    loaded = manager.registry.loaded.get(row.id)
    row, vm = (loaded.row, loaded.vm) if loaded else (row, None)
    agent = manager.registry.declared(row)
    state: State = "waking" if vm and vm.phase == "booting" else row.state
    parent = manager.database.instance(row.forked_from) if row.forked_from else None
    recent = row.notice if row.notice and time.time() - row.notice.at < NOTICE_SECONDS else None
    stale = {"update"} if agent and row.rejected != agent.config.boot else set()
    problems = [text for kind, text in row.problems.items() if kind not in stale]
    unfinished = row.awaited_cut or (row.group and row.group.switch and row.group.switch.checkpoint)
    if loaded and loaded in manager.registry.unsaved:
        why = manager.registry.unsaved[loaded]
        problems.append(f"its last change is unsaved, and is retried: {why}")
    if unfinished and "wake" not in row.problems:
        problems.append(f"its restore to {unfinished} is not finished; `agent wake` says why")
    if row.crashes and row.crashes.disk_full:
        problems.append(crashes.FULL_DISK)
    if agent is None:
        problems.append("no longer in the spec; `apply --allow-destroy` removes it")
    elif row.tenant_key and row.tenant_key not in manager.registry.keyrings[row.tenant].by_id:
        problems.append("under a key that its tenant no longer has; add that key to `key`")
    guest, artifacts = _guest_of(manager, row), manager.release.host.artifacts
    current = (artifacts.guest, artifacts.firecracker)
    return InstanceInfo(
        name=row.name,
        tenant=row.tenant,
        agent=row.agent,
        key=row.key,
        host=manager.release.host.host,
        state=state,
        id=row.id if row.tenant_key else None,
        generation=row.generation,
        pid=vm.process.pid if vm else None,
        declared=agent is not None,
        protected=bool(agent and agent.config.protect),
        forked_from=parent.name if parent else None,
        firecracker=row.firecracker if row.state in ("awake", "asleep") else None,
        coherent=vm.is_ready if vm else "wake" not in row.problems,
        restart_pending=bool(agent and row.boot and row.boot != manager.registry.boot(row)),
        fell_back=bool(agent and row.rejected == agent.config.boot),
        since=row.since if row.state != "new" else None,
        memory_bytes=row.sleep_bytes,
        notice=recent.text if recent else None,
        problem="; ".join(problems) or None,
        quarantined=row.quarantined,
        pins_differ=tuple(map(str, locations.differences(agent, row))),
        waiting=state == "asleep" and bool(row.awaited_calls),
        guest=guest,
        outdated=guest is not None and (guest, row.firecracker) != current,
        canary=bool(agent and agent.side == "canary"),
        crashes=crashes.current(row),
        labels=row.labels,
        cold=row.cold is not None,
        thresholds=_thresholds(manager, row, agent) if agent else {},
    )


def never_started(manager: InstanceManager, agent: Agent, key: str) -> InstanceInfo:
    config = agent.config
    return InstanceInfo(
        name=instance_name(config.tenant, config.name, key),
        tenant=config.tenant,
        agent=config.name,
        key=key,
        host=manager.release.host.host,
        state="new",
        protected=config.protect,
        canary=bool(config.canary and config.canary.includes(key)),
    )


async def instances(manager: InstanceManager) -> AsyncIterator[list[InstanceInfo]]:
    """Yield every instance in pages, in the order of tenant, agent and key."""
    manager.registry.require_all_known()
    database = manager.database
    stored = (instance(manager, row) for row in database.instances() if not row.scratch)
    declared = (
        never_started(manager, agent, key)
        for _, agent in sorted(manager.release.agents.items())
        for key in agent.sorted_keys
    )
    place = operator.attrgetter("tenant", "agent", "key")
    both = itertools.groupby(heapq.merge(stored, declared, key=place), place)
    listed = (next(same) for _, same in both)  # A stored one comes first.
    while page := list(itertools.islice(listed, _LISTED_AT_ONCE)):
        yield page
        await asyncio.sleep(0)


async def stranded(manager: InstanceManager) -> dict[str, str]:
    """Return the sleepers whose memory cannot run on this host, and why."""
    sleepers = []
    for row in manager.database.instances():
        if row.sleep and not row.scratch:
            sleepers.append((row.name, manager.storage.instances / row.id, row.sleep))
            await asyncio.sleep(0)

    def examine() -> Iterator[tuple[str, str]]:
        for name, directory, snapshot in sleepers:
            # It has woken since, or it is damaged, which its next wake reports.
            with contextlib.suppress(OSError, ValueError):
                if why := verification.incompatibility(manager, vault.peek(directory, snapshot)):
                    yield name, why

    return await asyncio.to_thread(lambda: dict(examine()))


def snapshots(manager: InstanceManager, subject: Instance) -> list[SnapshotInfo]:
    infos = [checkpoint.info for checkpoint in manager.database.checkpoints(subject.row.id)]
    try:
        if subject.row.sleep:
            infos.append(snapshot_info(vault.peek(subject.directory, subject.row.sleep)))
    except (OSError, ValueError):
        pass  # `snapshot verify` names the damage; the checkpoints must still be listed
    return infos


def status(manager: InstanceManager, runtime: str) -> HostStatus:
    """Only the rows that have something to report are read."""
    counts, storage, registry = manager.database.counts, manager.storage, manager.registry
    ids = counts.troubled | counts.eventful.keys() | manager.misfits.sample()
    rows = filter(None, map(manager.database.instance, ids))
    loaded = list(registry.loaded.values())
    told = {row.id: row for row in rows}
    told |= {i.row.id: i.row for i in loaded if i.row.problems or i in registry.unsaved}
    listed = [instance(manager, row) for row in told.values() if not row.scratch]
    free = storage.free_and_total()[0]
    available, total = manager.vmm.memory()
    states = _states(manager, loaded)
    tenants = _tenants(manager, states, listed)
    unread = functools.partial(manager.misfits.count_apart_from, set(told))
    problems = _grouped(((info, info.problem) for info in listed), unread("problem"))
    if free < manager.reserve():
        problems.append(f"{storage.root} is into its reserve, so new instances are refused")
    problems += map(scrubber.shared_problem, manager.digests.damaged())
    problems += displacement.problems(manager)
    problems += manager.tasks.problems()
    problems += (problem for hook in manager.hooks.problems for problem in hook())
    if storage.store_inventory.exists():
        from fleetspec.scheduler.groups import store_inventory

        if unerased := len(store_inventory.unerased(manager)):
            problems.append(
                f"{unerased} erased instances still have data in a store; see the journal"
            )
    open_actions = Counter(action.state for action in manager.ledger.open.values())
    if unknown := open_actions["unknown"]:
        problems.append(f"actions of unknown outcome: {unknown}; see `fleetspec action list`")
    if registry.membership in EXCLUSIONS:
        problems.append(EXCLUSIONS[registry.membership])
    backup = manager.hooks.backup.status() if manager.hooks.backup else None
    if backup and backup.failure:
        problems.append(f"its backup is behind: {backup.failure}")
    if manager.alerts.undelivered:
        problems.append(manager.alerts.undelivered)
    if manager.alerts.unannounced:
        from fleetspec.scheduler.actions import announcements

        problems += announcements.problems(manager)
    if budgets.is_short_of_memory(available, total):
        problems.append("it is short of memory, so idle agents sleep early and wakes are refused")
    warnings = [
        *_grouped((info, "quarantined") for info in listed if info.quarantined),
        *_near_limits(manager, tenants),
        *default_policy.shortages(manager),
        *_grouped(((info, _unlike_spec(info)) for info in listed), unread("warning")),
        *(
            f"{tenant}/{agent}: its instances are still being compared with the spec"
            for tenant, agent in manager.misfits.pending
        ),
        *_grouped((info, info.notice) for info in listed),
    ]
    if time.time() < counts.unlisted_until:
        warnings.append(f"over {MOST_EVENTFUL} instances have a notice or a crash; see `audit`")
    warnings += (warning for hook in manager.hooks.warnings for warning in hook())
    if undecided := sum(open_actions[state] for state in UNDECIDED):
        warnings.append(f"actions that wait for a person: {undecided}; see `fleetspec action list`")
    if _is_unsettled(manager) and not registry.takeovers:
        warnings.append(
            "instances are changing hosts, or have; the next `fleetspec apply` records it"
        )
    if backup and not backup.failure and (backup.behind or 0) > 2 * backup.every + 60:
        warnings.append("its backup takes longer than `backup.every`")
    if not storage.reflinks:
        warnings.append(
            f"{storage.root} has no reflinks, so each wake and checkpoint copies whole files; "
            "use XFS or Btrfs"
        )
    if not storage.exact_holes:
        warnings.append(f"{storage.root} does not keep 4 KiB holes, so snapshots are full; use XFS")
    if rotating := key_rotation.remaining(manager):
        warnings.append(f"{rotating} instances are still being moved to their tenant's newest key")
    crashed, more_crashed = crash_reports.latest(listed)
    with_canary = (agent for agent in manager.release.agents.values() if agent.canary)
    return HostStatus(
        host=manager.release.host.host,
        health=health(manager, runtime),
        firecracker_version=manager.release.host.firecracker_version,
        instances=dict(sum(states.values(), Counter())),
        free_bytes=free,
        warnings=tuple(warnings),
        problems=tuple(problems),
        tenants=tenants,
        memory_bytes=total,
        available_memory_bytes=available,
        open_actions=dict(open_actions),
        backup=backup,
        cold_instances=counts.cold,
        canaries=tuple(sides(manager, with_canary)),
        crashed=crashed,
        more_crashed=more_crashed,
        crash_looping=sum(info.crashes.looping for info in listed),
        full_disks=sum(info.crashes.disk_full for info in listed),
        fleet=manager.release.host.fleet,
        applied=manager.release.applied(),
    )


def sides(manager: InstanceManager, agents: Iterable[Agent]) -> list[SideReport]:
    restarting = Counter(
        (each.row.tenant, each.row.agent, agent.side)
        for each in manager.registry.loaded.values()
        if (agent := each.declared) and not each.row.scratch and _is_restarting(each)
    )
    return [
        manager.tallies.report(side, restarting[side.config.tenant, side.config.name, side.side])
        for agent in agents
        for side in filter(None, (agent, agent.canary))
    ]


def _thresholds(manager: InstanceManager, row: InstanceRow, agent: Agent) -> dict[str, float]:
    chosen = manager.metering.pauses.resolved(row, agent.config.suspend)
    keys = (f"{kind}_after" for kind in agent.config.suspend.auto)
    return {key: getattr(chosen, key) for key in keys}


def _is_restarting(instance: Instance) -> bool:
    row, is_queued = instance.row, instance.vm is not None and instance.vm.outdated
    has_changed = row.trial or row.boot not in (None, instance.wanted_boot)
    return (is_queued or instance.is_locked) and bool(has_changed)


def _is_unsettled(manager: InstanceManager) -> bool:
    return bool(manager.registry.handovers.owners) or any(manager.storage.arriving.glob("*"))


def _states(manager: InstanceManager, loaded: list[Instance]) -> dict[str, Counter[State]]:
    """Count each tenant's instances. A tenant that the release dropped may still have some."""
    stored, states = manager.database.counts.states, {}
    booting = (i.row for i in loaded if i.vm and i.vm.phase == "booting" and not i.row.scratch)
    waking = Counter(row.tenant for row in booting)
    for tenant in stored.keys() | manager.release.tenants.keys():
        new, starting = usage.never_started(manager, tenant), waking[tenant]
        more: dict[State, int] = {"new": new, "waking": starting, "awake": -starting}
        states[tenant] = stored[tenant] + Counter(more)
    return states


def _tenants(
    manager: InstanceManager, states: dict[str, Counter[State]], listed: list[InstanceInfo]
) -> tuple[TenantStatus, ...]:
    looping = Counter(info.tenant for info in listed if info.crashes.looping)
    full = Counter(info.tenant for info in listed if info.crashes.disk_full)
    return tuple(
        TenantStatus(
            name=name,
            usage=usage.of(manager, name),
            budget=manager.registry.tenant(name).budget,
            instances=dict(states[name]),
            crash_looping=looping[name],
            full_disks=full[name],
        )
        for name in sorted(manager.release.tenants)
    )


def _grouped(
    notes: Iterable[tuple[InstanceInfo, str | None]], unread: Counter[tuple[str, str]] | None = None
) -> list[str]:
    """Return a few lines for each agent. `unread` counts its other instances that have a note."""
    by_agent: dict[tuple[str, str], list[str]] = defaultdict(list)
    for info, text in sorted(notes, key=lambda note: note[0].name):
        if text:
            name = harmless(info.name)
            line = text if text.startswith(f"{name} ") else f"{name}: {text}"
            by_agent[info.tenant, info.agent].append(line)
    lines = []
    for names, own in by_agent.items():
        lines += own[:_LINES_PER_AGENT]
        if more := len(own[_LINES_PER_AGENT:]) + (unread[names] if unread else 0):
            agent = "/".join(names)
            lines.append(f"{agent}: and {more} more instances; see `fleetspec agent list {agent}`")
    return lines


def _unlike_spec(info: InstanceInfo) -> str | None:
    found = "; ".join(info.pins_differ)
    return found and f"its pins differ from the spec's ({found}); see `fleetspec agent accept`"


def _near_limits(manager: InstanceManager, tenants: Iterable[TenantStatus]) -> Iterator[str]:
    """`awake` and `memory` are left out, since they are full whenever a tenant is popular."""
    for tenant in tenants:
        for key in ("instances", "storage", "model_tokens_per_day"):
            used, limit = getattr(tenant.usage, key), getattr(tenant.budget, key)
            if limit and used >= limit * _NEARLY:
                yield f"{tenant.name} has used {used / limit:.0%} of its `budget.{key}` here"
    for name, agent in manager.release.agents.items():
        used, per_user = manager.database.counts.originals[name], agent.config.per_user
        if per_user and used >= per_user.max * _NEARLY:
            yield f"{'/'.join(name)} has {used} of the {per_user.max} users that fit its `max` here"


def _guest_of(manager: InstanceManager, row: InstanceRow) -> str | None:
    """The guest's artifact. An instance without memory has none: it starts on the host's."""
    if row.state not in ("awake", "asleep") or row.template is None:
        return None
    try:
        return _guest_of_template(manager.storage.templates / row.template)
    except (OSError, ValueError):
        return None  # Its next wake reports the damaged template.


@functools.lru_cache(maxsize=1024)
def _guest_of_template(directory: Path) -> str:
    return templates.read(directory).guest
