"""What each tenant uses, and refusing the growth that its budget does not allow."""

import asyncio
from collections.abc import Iterator

from fleetspec.contract.control import Usage
from fleetspec.policy import budgets
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system.refusal import Refused

# A smaller change is not worth a commit.
_NOTICEABLE_BYTES = 2**20


def of(host: Host, tenant: str) -> Usage:
    census = host.database.census
    awake = [memory_of(instance) for instance in up(host, tenant)]
    starting = sum(i.row.scratch or not i.stored for i in up(host, tenant))
    return Usage(
        instances=census.instances[tenant] + starting,
        awake=len(awake),
        memory=sum(awake),
        storage=census.stored_bytes[tenant],
        model_tokens_per_day=host.ledger.tokens_today(tenant),
    )


def up(host: Host, tenant: str) -> Iterator[Instance]:
    """Those that run or are starting. Drills are the operator's, so they do not count."""
    for instance in list(host.in_hand.values()):
        row = instance.row
        if row.tenant == tenant and row.reason != "drill" and (instance.run or instance.claim):
            yield instance


def memory_of(instance: Instance) -> int:
    return instance.run.pages.template.memory if instance.run else instance.claim or 0


def require_place(host: Host, instance: Instance) -> None:
    """For an instance that has no row yet."""
    row, config = instance.row, host.agent(instance.row).config
    if config.per_user and not row.scratch:
        starting = sum(i.row.agent == row.agent and not i.stored for i in up(host, row.tenant))
        if host.database.census.originals[row.tenant, row.agent] + starting >= config.per_user.max:
            raise Refused(
                "limited",
                f"{row.tenant}/{row.agent} has all {config.per_user.max} instances that this host "
                "may have; raise `per_user.max`, or erase some",
            )
    # The spec's own instances were counted against the budget when it was validated.
    require_growth(host, row.tenant, 0 if row.key in config.keys else 1)


def require_growth(host: Host, tenant: str, instances: int) -> None:
    budget = host.tenant(tenant).budget
    # Places are kept for the spec's own instances that have not started.
    kept = never_started(host, tenant) if instances and budget.instances is not None else 0
    if limit := budgets.limit_on_growing(budget, of(host, tenant), instances + kept):
        raise spent(tenant, limit, "erase instances or prune checkpoints")


def never_started(host: Host, tenant: str | None = None) -> int:
    originals = host.database.census.originals
    return sum(
        max(0, len(agent.config.keys) - originals[name])
        for name, agent in host.release.agents.items()
        if tenant in (None, name[0])
    )


def spent(tenant: str, limit: str, remedy: str) -> Refused:
    message = f"{tenant} has used this host's share of its `budget.{limit}`; raise it, or {remedy}"
    return Refused("limited", message)


async def account(host: Host, instance: Instance) -> None:
    """Measure an instance's files. Takes the lock itself, and only to commit."""
    stored = await asyncio.to_thread(instance.measure)
    if abs(stored - instance.row.stored_bytes) >= _NOTICEABLE_BYTES and not instance.erased:
        async with instance.changing():
            await host.note(instance, stored_bytes=stored)
