"""What a host records of real VMs, against its audit trail."""

import csv
import json
import time

import pytest

from fleetspec.cli import display
from fleetspec.contract import control
from tests.support import lab_services
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.needs("actions", "subject")]


def test_cost_follows_an_agent_through_a_wait_a_restart_and_its_erasure(
    lab, host, agents, tmp_path
):
    agent, since = agents("demo/metered"), display.moment(float(host.sh("echo $EPOCHSECONDS")))
    with lab_services.serving(lab):
        agent.ask()
        agent.sleep()
        time.sleep(3)
        lab_services.tell(agent, "/play", steps=[["working", 2], ["waiting", 4], ["working", 1]])
    host.restart_scheduler()
    agent.sleep()
    eventually(lambda: len(agent.events("sleep")) == 2)
    (start,), (wake,), (first, last) = map(agent.events, ("start", "wake", "sleep"))
    instance = agent.info.id
    agent.erase()

    report = json.loads(
        lab.run("cost", "--json", "--since", since, "--trace", tmp_path / "t.csv").stdout
    )
    (found,) = [each for each in report["agents"] if each["agent"] == "metered"]
    assert (found["wakes"], found["delay_seconds"]) == (1, pytest.approx(wake.seconds, abs=0.1))
    cycles = wake.seconds + first.seconds + last.seconds
    assert found["snapshot_seconds"] == pytest.approx(cycles, abs=0.1)
    # A VM starts at some time in its `start`, and ends at some time in its `sleep`.
    least = first.at - (start.at + start.seconds) + last.at - (wake.at + wake.seconds)
    assert least < found["awake_seconds"] < least + start.seconds + cycles + 1
    assert found["asleep_seconds"] > 2.5
    assert 0 < found["storage_cost"] < found["cost"] < found["always_on_cost"]
    assert report["owning"]["break_even_utilisation"] > 0

    with (tmp_path / "t.csv").open() as exported:
        rows = [r for r in csv.DictReader(exported) if r["agent"] == f"demo/metered/{instance}"]
    seconds = {"working": 0, "waiting": 0}
    for row in rows:
        seconds[row["state"]] += float(row["end_s"]) - float(row["start_s"])
    assert seconds["working"] > 2.9 and sum(seconds.values()) > 6.5, rows
    # In a trace, work outranks a wait, and a slow guest can look busy all through one.
    spans = host.call(control.ACTIVITY, since=start.at).spans
    (wait,) = [s for s in spans if (s.instance, s.state) == (instance, "waiting")]
    assert wait.end - wait.start > 3.9


def test_a_drill_and_the_templates_are_counted_as_overheads(lab, subject):
    def overheads():
        return json.loads(lab.run("cost", "--json").stdout)["overheads"]

    subject.ask()
    subject.checkpoint()
    before = overheads()
    assert subject.call(control.DRILL).coherent
    after = overheads()
    assert after["drills"]["awake_seconds"] > before["drills"]["awake_seconds"]
    assert after["shared_storage"]["mean_bytes"] > 0
