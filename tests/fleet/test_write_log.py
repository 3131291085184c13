"""The write log and the cold tier, with a FastAPI agent that has a heap, and a real bucket."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleetspec.contract import control
from tests.support import ballast, lab_fleet
from tests.support.waiting import eventually

pytestmark = pytest.mark.full

NAME = "demo/diary/ann"


@pytest.fixture
def host(two_hosts):
    lab = two_hosts.only(two_hosts.hosts[-1], reset=True)
    with lab.edit() as fleet:
        lab_fleet.declare_backup(lab, fleet)
        agent = ballast.declare(lab, fleet) | {"write_log": {"durable": "bucket"}}
        fleet["images"]["ballast"]["command"][-1] = "diary:app"
        fleet["suspend_policies"]["laden"]["cold_after"] = "1s"
        fleet["tenants"]["demo"]["agents"] = {"diary": agent}
    with lab_fleet.applied(lab) as (only,):
        yield only


def note(agent, *texts):
    with agent.host.connect() as client:
        return [agent.ask(f"/notes?text={text}", "", client) for text in texts]


def test_a_log_is_replayed_after_a_crash_and_up_to_a_time_and_a_cold_agent_comes_back(host):
    agent = host.agent(NAME)
    laden = ballast.Laden(agent, 32)
    assert note(agent, "a") == [1]
    agent.checkpoint("one")
    assert note(agent, "b") == [2]
    moment = host.sh("date -u +%FT%T.%6NZ").strip()
    with ThreadPoolExecutor() as pool:
        together = [pool.submit(note, agent, text) for text in "cde"]
    assert sorted(each.result()[0] for each in together) == [3, 4, 5]
    host.restart_scheduler()
    assert note(agent, "f") == [6]
    everything = agent.ask("/notes")["kept"]

    host.sh(f"kill -KILL {agent.info.pid}")
    eventually(lambda: agent.info.state == "stopped")
    assert agent.ask("/notes") == {"kept": everything, "replayed": everything[1:]}

    said = host.lab.run("snapshot", "restore", NAME, "--to", moment).stdout
    assert "through 1 of its write log's entries, leaving out 4" in said
    assert agent.ask("/notes") == {"kept": ["a", "b"], "replayed": ["b"]}
    assert note(agent, "x") == [8]
    assert laden.change(1) == "intact"

    agent.sleep()
    time.sleep(1)
    assert host.call(control.BACK_UP).failure is None
    assert agent.info.cold
    assert int(host.sh(f"du -sk {agent.directory}").split()[0]) < 256
    assert (laden.change(2), agent.info.cold) == ("intact", False)
    assert agent.ask("/notes") == {"kept": ["a", "b", "x"], "replayed": ["b"]}
