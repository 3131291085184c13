"""Forks and drills."""

import json

import pytest
from msgspec.structs import replace

from fleetspec.contract import control
from tests.support.lab_host import STORAGE
from tests.support.waiting import eventually, fails

pytestmark = pytest.mark.needs("subject")

IDENTITY = "cat /etc/machine-id /proc/sys/kernel/hostname /etc/ssh/ssh_host_ed25519_key.pub"


def test_forks_share_a_past_and_nothing_after_it(lab, host, subject):
    subject.write("shared")
    source = subject.info
    forks = [
        host.agent(n) for n in lab.run("agent", "fork", subject.name, "--count", "2").stdout.split()
    ]
    assert len(forks) == 2
    assert (subject.info.pid, subject.info.generation) == (source.pid, source.generation)
    assert {fork.info.forked_from for fork in forks} == {subject.name}
    memory_files = host.sh("; ".join(f"stat -c %i /proc/{f.info.pid}/root/memory" for f in forks))
    assert len(set(memory_files.split())) == 1
    assert "shared" in host.sh(f"/usr/sbin/filefrag -v {forks[0].directory}/disk-*")

    distinct = []
    for agent in (subject, *forks):
        state = agent.write(agent.name)
        assert state["instance"] == agent.name
        distinct += [state["random"], state["token"], *agent.sh(IDENTITY).splitlines()]
    assert len(set(distinct)) == len(distinct) == 15

    for agent in (subject, *forks):
        agent.sleep()
        # The lab checks a copy; the product never reads a guest's file system on the host.
        host.sh(
            f"cd {STORAGE}; cp --reflink {agent.directory}/disk-* copy; "
            "e2fsck -E journal_only -p copy; e2fsck -fn copy; s=$?; rm copy; exit $s"
        )
    assert json.loads(lab.run("agent", "call", forks[0].name).stdout)["disk"] == [
        "shared",
        forks[0].name,
    ]
    assert forks[1].facts() == ["shared", forks[1].name]
    assert subject.facts() == ["shared", subject.name]

    assert "add --yes" in fails(lab, "agent", "erase", subject.name, status=2)
    assert lab.run("agent", "erase", subject.name, "--yes").stdout.count("erased") == 3
    assert host.leftovers() == set()


@pytest.mark.full
def test_a_drill_tells_booted_from_coherent_and_raises_the_alarm(lab, host, subject):
    host.sh("rm -f /run/alerts")
    subject.write("clean")
    subject.checkpoint("clean")
    subject.write("poison")
    subject.checkpoint("poisoned")
    asleep = subject.sleep()

    assert "booted yes, coherent no" in fails(lab, "snapshot", "drill", subject.name)
    assert "the verify callback failed" in lab.run("status").stdout
    eventually(lambda: "drill failed" in host.sh("cat /run/alerts 2>&-; true"))
    alerts = map(json.loads, host.sh("cat /run/alerts").splitlines())
    assert [a["instance"] for a in alerts if a["event"] == "drill failed"] == [subject.name]

    passed = subject.call(control.DRILL, snapshot="clean")
    assert (passed.booted, passed.coherent) == (True, True)
    assert [c.drill.coherent for c in subject.checkpoints()] == [True, False]
    # A merge of its layers changes its size.
    assert replace(subject.info, memory_bytes=asleep.memory_bytes) == asleep

    layer = subject.manifest(passed.snapshot)["memory"][-1]["file"]
    host.sh(f"truncate -s -1 {subject.directory}/{layer}")
    damaged = subject.call(control.DRILL, snapshot="clean")
    assert (damaged.booted, damaged.coherent) == (False, False) and layer in damaged.detail
    assert host.leftovers() == set()
