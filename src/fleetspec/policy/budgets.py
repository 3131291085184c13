"""Decides whether one more agent fits, and which agents sleep when it does not."""

from collections.abc import Iterable
from dataclasses import dataclass

from fleetspec.contract.control import Usage
from fleetspec.contract.host import Budget, SuspendPolicy

# Idle agents sleep early when less than this share of the host's memory is available.
LOW_MEMORY_SHARE = 0.1
# With less available than this, busy agents sleep too, before the kernel kills one.
CRITICAL_MEMORY_SHARE = 0.05
# An agent that answered a moment ago is likely in the middle of a conversation.
LEAST_IDLE_SECONDS = 1.0


@dataclass(frozen=True)
class Awake:
    id: str
    policy: SuspendPolicy
    open_requests: int
    idle_for: float


def limit_on_waking(budget: Budget, usage: Usage, memory: int) -> str | None:
    """Return the budget key that waking one more agent with this memory would exceed."""
    if budget.awake is not None and usage.awake >= budget.awake:
        return "awake"
    if budget.memory is not None and usage.memory + memory > budget.memory:
        return "memory"
    return None


def limit_on_growing(budget: Budget, usage: Usage, instances: int) -> str | None:
    """Return the budget key that this many more instances, or a checkpoint, would exceed."""
    wanted = usage.instances + instances
    if instances and budget.instances is not None and wanted > budget.instances:
        return "instances"
    if budget.storage is not None and usage.storage >= budget.storage:
        return "storage"
    return None


def is_over(budget: Budget, usage: Usage) -> bool:
    """Return whether usage exceeds the budget, as it can after the budget is lowered."""
    limits = ((budget.awake, usage.awake), (budget.memory, usage.memory))
    return any(limit is not None and used > limit for limit, used in limits)


def is_short_of_memory(available: int, total: int, wanted: int = 0) -> bool:
    return available - wanted < total * LOW_MEMORY_SHARE


def is_out_of_memory(available: int, total: int) -> bool:
    return available < total * CRITICAL_MEMORY_SHARE


def sleep_order(awake: Iterable[Awake]) -> list[str]:
    """Return the ids of the agents that may be put to sleep early, the longest idle first."""
    free = (each for each in awake if each.policy.idle_after is not None and not each.open_requests)
    idle = (each for each in free if each.idle_for >= LEAST_IDLE_SECONDS)
    return [each.id for each in sorted(idle, key=lambda each: -each.idle_for)]
