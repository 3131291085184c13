"""Divides a limit of the whole fleet among its hosts."""

from collections.abc import Iterable, Mapping

from fleetspec.spec.model.tenants import Budget


def divide(limit: int, weights: Mapping[str, int]) -> dict[str, int]:
    """Return each host's share, in proportion to its weight. The shares add up exactly."""
    total = sum(weights.values())
    exact = {host: divmod(limit * weight, total) for host, weight in weights.items()}
    spare = limit - sum(whole for whole, _ in exact.values())
    by_remainder = sorted(exact, key=lambda host: (-exact[host][1], host))
    return {host: exact[host][0] + (rank < spare) for rank, host in enumerate(by_remainder)}


def divide_budget(budget: Budget | None, weights: Mapping[str, int]) -> dict[str, dict[str, int]]:
    limits = {name: divide(limit, weights) for name, limit in budget or () if limit is not None}
    return {host: {name: shares[host] for name, shares in limits.items()} for host in weights}


def largest(divisions: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """While instances move, a host has the larger of its old share and its new one."""
    result: dict[str, int] = {}
    for division in divisions:
        result |= {name: max(share, result.get(name, 0)) for name, share in division.items()}
    return result
