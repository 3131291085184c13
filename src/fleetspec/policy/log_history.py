"""Which entries of a write log are in an instance's history, after restores have cut some out."""

from collections.abc import Sequence

from fleetspec.contract.write_log import Jump


def between(after: int, end: int, jumps: Sequence[Jump]) -> list[range]:
    """Return the entries above `after` that lead to the index `end`, oldest first."""
    found = []
    for jump in reversed(jumps):
        if after < jump.index <= end:
            found.append(range(jump.index + 1, end + 1))
            end = jump.to
    found.append(range(after + 1, end + 1))
    return [part for part in reversed(found) if part]


def count(after: int, end: int, jumps: Sequence[Jump]) -> int:
    return sum(map(len, between(after, end, jumps)))


def leads_to(index: int, end: int, jumps: Sequence[Jump]) -> bool:
    """Return whether the history that ends at `end` passes through `index`."""
    for jump in reversed(jumps):
        if index < jump.index <= end:
            end = jump.to
    return index <= end
