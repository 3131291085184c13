"""Decides which layers of a snapshot's memory are worth merging into one."""

from collections.abc import Sequence

from fleetspec.contract.manifest import MemoryLayer

MOST_LAYERS = 8
# Below this, rewriting a chain costs more than its superseded pages do.
_LEAST_WASTE = 4 * 2**20


def first_to_merge(chain: Sequence[MemoryLayer]) -> int | None:
    """Return the index from which all later layers should be merged, or None if none should.

    A long chain keeps its large old layers, so that a merge costs about what has changed.
    """
    if len(chain) < 2:
        return None
    superseded = sum(layer.holds for layer in chain) - chain[-1].covers
    if superseded >= max(chain[-1].covers // 2, _LEAST_WASTE):
        return 0
    if len(chain) <= MOST_LAYERS:
        return None
    first = min(len(chain) - 2, MOST_LAYERS - 1)
    while first and chain[first - 1].size <= 2 * sum(layer.size for layer in chain[first:]):
        first -= 1
    return first
