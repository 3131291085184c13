"""The transition table, and the rule that only a locked instance changes its row."""

import ast
from pathlib import Path
from typing import get_args

import pytest

import fleetspec.scheduler
from fleetspec.scheduler.lifecycle import states
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.state.rows import InstanceRow, State
from fleetspec.scheduler.system.errors import OperationError

STATES = ("new", "awake", "asleep", "stopped")
# The state after each event, from each of those states. None marks a refusal.
EXPECTED = {
    "start": ("awake", None, None, None),
    "wake": (None, None, "awake", None),
    "cold-start": (None, None, None, "awake"),
    "sleep": (None, "asleep", None, None),
    "lose-memory": (None, "stopped", None, None),
    "restart": (None, "stopped", "stopped", "stopped"),
    "restore": (None, "asleep", "asleep", "asleep"),
    "restore-disk": (None, "stopped", "stopped", "stopped"),
}


def row_in(state):
    keys = {"id": "a", "tenant": "sales", "agent": "clerk", "key": "", "uid": 1, "tenant_key": ""}
    sleep = {"sleep": "earlier", "sleep_bytes": 9} if state == "asleep" else {}
    return InstanceRow(**keys, **sleep, created=0, since=0, state=state, generation=4)


@pytest.mark.parametrize("state", get_args(State))
@pytest.mark.parametrize("event", get_args(states.Event))
def test_each_event_in_each_state(event, state):
    expected = EXPECTED[event][STATES.index(state)]
    changes = {"sleep": "later"} if "asleep" in EXPECTED[event] else {}
    if expected is None:
        with pytest.raises(OperationError, match=f"sales/clerk is {state}, so it cannot {event}"):
            states.after(row_in(state), event, changes)
    else:
        row = states.after(row_in(state), event, changes)
        assert (row.state, row.sleep, row.sleep_bytes) == (expected, changes.get("sleep"), 0)
        assert (row.generation, row.since > 0) == (5 if expected == "awake" else 4, True)


def test_only_a_transition_can_name_the_state_the_generation_or_the_sleep():
    assert not {"state", "generation", "sleep"} & states.Fields.__annotations__.keys()
    assert not {"state", "generation"} & states.Changes.__annotations__.keys()
    assert states.Changes.__annotations__.keys() <= set(InstanceRow.__struct_fields__)


def test_only_a_locked_instance_changes_a_row():
    assert Instance.row.fset is None
    for method in ("transition", "commit", "commit_all", "commit_or_retry", "set_problem"):
        assert hasattr(LockedInstance, method) and not hasattr(Instance, method)
    root, setters, casters = Path(fleetspec.scheduler.__file__).parent, set(), set()
    for path in root.rglob("*.py"):
        text = path.read_text()
        if "cast(LockedInstance" in text:
            casters.add(path.name)
        for node in ast.walk(ast.parse(text)) if "._row" in text else ():
            if getattr(node, "attr", None) == "_row" and isinstance(node.ctx, ast.Store):
                setters.add(path.name)
    assert (setters, casters) == ({"instance.py"}, {"manager.py"})
