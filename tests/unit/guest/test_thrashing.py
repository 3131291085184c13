"""When a guest counts as thrashing. tests/vm/test_hooks.py has a real one."""

import pytest

from fleetspec.guest.thrashing import Detector


@pytest.mark.parametrize(
    ("reports", "kills"),
    [
        ([(100, 0.01), (110, 0.01), (120, 0.01), (130, 0.01)], [120]),
        ([(100, 0.01), (110, 0.01), (300, 0.01), (310, 0.01)], []),
        ([(100, 0.01), (110, 0.5), (120, 0.01), (130, 0.01)], []),
        ([(100, 0.5), (110, 0.5), (120, 0.5)], []),
    ],
    ids=["a lasting stall", "two short peaks", "memory freed between", "heavy reading"],
)
def test_only_a_lasting_stall_with_no_memory_left_ends_the_agent(reports, kills):
    detector = Detector()
    assert [at for at, available in reports if detector.is_thrashing(at, available)] == kills
