import pytest

from fleetspec.contract import control
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.needs("notes", "subject")]


def test_acknowledged_synced_writes_survive_a_power_cut(lab, host, agents):
    host.sh("sync")  # The cut must not undo what other tests put back.
    running, asleep = agents("demo/hardy"), agents("demo/subject")
    asleep.write("one")
    asleep.checkpoint("one")
    asleep.write("two")
    running.ask("/", "before a sleep")
    running.sleep()
    # The disk is now newer than any memory that was saved.
    running.ask("/", "after it")
    running.sh("sync")
    asleep.sleep()
    lab.cut_power(host.name)
    host.disconnect()
    lab.power_on(host.name)

    assert running.info.state == "stopped"
    assert "memory was lost" in running.info.notice
    state = running.ask()
    assert (state["served"], state["notes"]) == (1, ["before a sleep", "after it"])
    assert running.info.generation == 3
    assert asleep.facts() == ["one", "two"]
    asleep.call(control.RESTORE, snapshot="one")
    assert asleep.facts() == ["one"]
    eventually(lambda: host.leftovers() == set())
