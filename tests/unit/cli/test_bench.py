"""`host bench` on a stand-in for a scheduler, and `simulate` on the file that it writes."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from fleetspec.client import RefusedError
from fleetspec.contract import bench
from fleetspec.rollout import hostlock
from fleetspec.ssh import connection, control
from tests.support import specs

MIB = 2**20
AGENTS = {
    "clerk": {"count": 3, "memory": "256MiB"},
    "twin": {"memory": "256MiB"},
    "large": {"memory": "2GiB"},
    "absent": {"memory": "1536MiB"},
}


def figures(agent, memory, seconds):
    timing = bench.Timing(samples=2, median=seconds, mean=seconds, slowest=seconds)
    sizes = {"awake_bytes": MIB, "asleep_bytes": MIB, "idle": 9, "full": 3, "asleep": 99}
    return bench.Figures(
        agent=agent,
        vcpus=1,
        memory=memory,
        snapshot_bytes=MIB,
        boot=timing,
        sleep=timing,
        wake=timing,
        cpu="A CPU",
        kernel="6.12",
        firecracker="1.16.2",
        density=bench.Density(instances=2, wakes_per_second=4, **sizes),
    )


@pytest.fixture
def replies(tmp_path, monkeypatch):
    """The host's reply for each agent that it has."""
    replies = {
        None: figures(None, 128 * MIB, 0.01),
        "sales/clerk": figures("sales/clerk", 256 * MIB, 0.05),
        "sales/twin": figures("sales/twin", 256 * MIB, 0.07),
        "sales/large": figures("sales/large", 2048 * MIB, 0.5),
    }

    def call(_, request, timeout):
        reply = replies.get(request.agent, RefusedError("alpha", "unknown", "it is not here"))
        if isinstance(reply, Exception):
            raise reply
        return reply

    monkeypatch.setattr(connection, "Connection", contextlib.nullcontext)
    monkeypatch.setattr(hostlock, "HostLock", lambda _: SimpleNamespace(release=lambda: None))
    monkeypatch.setattr(control, "Control", lambda _: SimpleNamespace(call=call))
    monkeypatch.chdir(specs.write(tmp_path, specs.document(AGENTS)))
    rows = "".join(f"sales/{name},0,1,working\n" for name in AGENTS)
    (tmp_path / "trace.csv").write_text(f"agent,start_s,end_s,state\n{rows}")
    return replies


def cycles(*options):
    done = specs.run("simulate", "trace.csv", "--json", *options)
    return {each["agent"]: each["cycle_cost"] for each in json.loads(done.stdout)["agents"]}


def test_one_agent_of_each_kind_is_measured_and_simulate_takes_the_closest(replies):
    done = specs.run("host", "bench", "alpha", "--out", "bench.json")
    assert (done.returncode, "sales/twin" in done.stdout) == (0, False)
    small, large = {"sales/clerk": 0.1, "sales/twin": 0.1}, {"sales/large": 1, "sales/absent": 1}
    assert cycles("--bench", "bench.json") == small | large
    assert set(cycles("--bench", "bench.json", "--cycle-cost", "3s").values()) == {3}


def test_an_empty_vm_stands_in_when_no_agent_starts(replies):
    replies["sales/clerk"] = RefusedError("alpha", "failed", "it needs its database")
    del replies["sales/large"]
    done = specs.run("host", "bench", "alpha")
    assert (done.returncode, "(empty VM)" in done.stdout) == (1, True)
    assert "it needs its database" in done.stderr


@pytest.mark.parametrize(("agent", "status"), [("sales/absent", 1), ("sales/clerc", 2)])
def test_a_named_agent_that_the_host_lacks_is_an_error(replies, agent, status):
    done = specs.run("host", "bench", "alpha", "--agent", agent)
    assert (done.returncode, done.stdout) == (status, "")


@pytest.mark.parametrize("content", [b"", b"\xff", b'{"format": 2}', None])
def test_another_file_is_refused(replies, tmp_path, content):
    if content is not None:
        (tmp_path / "other.json").write_bytes(content)
    done = specs.run("simulate", "trace.csv", "--bench", "other.json")
    assert (done.returncode, "fleetspec host bench --out" in done.stderr) == (2, True)
