from hypothesis import given
from hypothesis import strategies as st

from fleetspec.contract.manifest import MemoryLayer
from fleetspec.policy.compaction import MOST_LAYERS, first_to_merge

MIB = 2**20


def layer(holds, covers, size=None):
    sizes = {"holds": holds * MIB, "covers": covers * MIB, "size": (size or holds) * MIB}
    return MemoryLayer(file="layers/a", sha256="", stamp="", checked=0, **sizes)


def test_small_changes_are_merged_without_the_large_layer_under_them():
    chain = [layer(200, 200), *[layer(3, 201)] * (MOST_LAYERS - 1)]
    assert first_to_merge(chain) is None
    assert first_to_merge([*chain, layer(3, 201)]) == 1


def test_a_heap_that_only_grows_is_not_rewritten():
    assert first_to_merge([layer(5, 5), layer(200, 204), layer(400, 603)]) is None


def test_a_freed_heap_is_merged_away_at_once():
    assert first_to_merge([layer(230, 230), layer(200, 230, size=1)]) == 0


@given(st.lists(st.integers(1, 4000), max_size=30))
def test_one_merge_brings_any_chain_within_its_bound(sizes):
    chain = [layer(size, sum(sizes[: number + 1])) for number, size in enumerate(sizes)]
    first = first_to_merge(chain)
    assert (first is None) == (len(chain) <= MOST_LAYERS)
    assert first is None or first + 1 <= min(MOST_LAYERS, len(chain) - 1)
