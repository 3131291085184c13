"""The history of a write log agrees with a plain list that each restore replaces."""

from hypothesis import given
from hypothesis import strategies as st

from fleetspec.contract.write_log import Jump
from fleetspec.policy import log_history


@given(st.lists(st.none() | st.integers(0, 30), max_size=30), st.data())
def test_any_appends_and_restores_leave_the_entries_of_a_plain_list(steps, data):
    """A step is an append, or a restore to an earlier index."""
    histories, paths, jumps = [[]], [{0}], []
    for index, to in enumerate(steps, 1):
        if to is None:
            histories.append([*histories[-1], index])
            paths.append(paths[-1] | {index})
        else:
            jumps.append(Jump(index=index, to=to % index, at=0))
            histories.append(histories[to % index])
            paths.append(paths[to % index] | {index})
    end, after = (data.draw(st.integers(0, len(steps))) for _ in range(2))
    expected = [index for index in histories[end] if index > after]
    assert [i for part in log_history.between(after, end, jumps) for i in part] == expected
    assert log_history.count(after, end, jumps) == len(expected)
    assert log_history.leads_to(after, end, jumps) == (after in paths[end])
