"""Measures what each tenant and user uses, and refuses what their budgets do not allow."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fleetspec.contract import layout
from fleetspec.contract.control import Usage
from fleetspec.contract.host import UserBudget
from fleetspec.policy import budgets
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import extents, files
from fleetspec.scheduler.system.errors import OperationError

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

# A smaller change is not worth a commit.
_NOTICEABLE_BYTES = 2**20
_NO_LIMITS = UserBudget()


def of(manager: InstanceManager, tenant: str) -> Usage:
    counts = manager.database.counts
    awake = [memory_of(instance) for instance in up(manager, tenant)]
    starting = sum(i.row.scratch or not i.stored for i in up(manager, tenant))
    return Usage(
        instances=counts.instances[tenant] + starting,
        awake=len(awake),
        memory=sum(awake),
        storage=counts.stored_bytes[tenant],
        model_tokens_per_day=manager.ledger.tokens_today(tenant),
    )


def up(manager: InstanceManager, tenant: str) -> Iterator[Instance]:
    """Yield a tenant's running and starting instances. Drills do not count against a tenant."""
    for instance in manager.registry.running():
        if instance.row.tenant == tenant and instance.row.reason != "drill":
            yield instance


def memory_of(instance: Instance) -> int:
    return instance.vm.memory.template.memory if instance.vm else instance.reserved_memory


def require_quota(manager: InstanceManager, instance: Instance) -> None:
    """Raise unless the agent's `max` and the budget allow this instance, which has no row yet."""
    row, config = instance.row, instance.agent.config
    counts, key = manager.database.counts, "on_demand" if config.on_demand else "per_user"
    # Forks count against `on_demand.max`, but not as users.
    if config.per_user and (config.on_demand or not row.scratch):
        others = (each for each in up(manager, row.tenant) if each.row.agent == row.agent)
        starting = sum(bool(config.on_demand) if i.row.scratch else not i.stored for i in others)
        stored = (counts.of_agent if config.on_demand else counts.originals)[row.tenant, row.agent]
        if stored + starting >= config.per_user.max:
            raise OperationError(
                "limited",
                f"{row.tenant}/{row.agent} has all {config.per_user.max} instances that this host "
                f"may have; raise `{key}.max`, or erase some",
            )
    # The spec's own instances were counted against the budget when it was validated.
    require_growth(manager, row.tenant, 0 if row.key in config.keys else 1)


def require_growth(manager: InstanceManager, tenant: str, instances: int) -> None:
    budget = manager.registry.tenant(tenant).budget
    # The budget keeps room for the spec's own instances that have not started.
    kept = never_started(manager, tenant) if instances and budget.instances is not None else 0
    if limit := budgets.limit_on_growing(budget, of(manager, tenant), instances + kept):
        raise spent(tenant, limit, "erase instances or prune checkpoints")


def user_budget(instance: Instance) -> UserBudget:
    per_user = instance.declared.config.per_user if instance.declared else None
    return per_user.budget if per_user and per_user.budget else _NO_LIMITS


def is_out_of_time(manager: InstanceManager, instance: Instance) -> bool:
    limit = None if instance.row.scratch else user_budget(instance).awake_per_day
    return limit is not None and manager.metering.today(instance.row, "awake") >= limit


def require_time(manager: InstanceManager, instance: Instance) -> None:
    if is_out_of_time(manager, instance):
        message = "this user has had its `budget.awake_per_day`; try again after midnight in UTC"
        raise OperationError.public("limited", message)


def never_started(manager: InstanceManager, tenant: str) -> int:
    originals = manager.database.counts.originals
    return sum(
        max(0, len(agent.config.keys) - originals[name])
        for name, agent in manager.release.agents.items()
        if name[0] == tenant
    )


def spent(tenant: str, limit: str, remedy: str) -> OperationError:
    message = f"{tenant} has used this host's share of its `budget.{limit}`; raise it, or {remedy}"
    return OperationError("limited", message)


async def account(manager: InstanceManager, instance: Instance) -> None:
    """Measure an instance's files. The lock is taken only to commit the result.

    A block of its disk that a template or an older fork has too is counted there, and not here.
    """
    disks = [instance.disk] if instance.row.disk and not instance.row.cold else []

    def measure() -> tuple[int, list[files.Extent]]:
        return files.space_taken(instance.directory), extents.shared(disks)

    stored, shared = await asyncio.to_thread(measure)
    if shared:
        theirs = await asyncio.to_thread(extents.shared, _disks_before(manager, instance.row))
        stored = max(0, stored - files.size_of(files.within(shared, theirs)))
    if abs(stored - instance.row.stored_bytes) >= _NOTICEABLE_BYTES and not instance.erased:
        async with manager.lock(instance, fetch=False) as locked:
            await locked.commit_or_retry(stored_bytes=stored)


def siblings(manager: InstanceManager, row: InstanceRow) -> list[InstanceRow]:
    """Only forks that were made together share blocks, since each disk is unsealed anew."""
    parent = manager.database.instance(row.forked_from) if row.forked_from else None
    return manager.database.forks_of(parent) if parent else []


def _disks_before(manager: InstanceManager, row: InstanceRow) -> list[Path]:
    storage, place = manager.storage, (row.created, row.id)
    older = (each for each in siblings(manager, row) if (each.created, each.id) < place)
    disks = [
        storage.instances / each.id / each.disk for each in older if each.disk and not each.cold
    ]
    return [*disks, *storage.templates.glob(f"*/{layout.DISK}")]
