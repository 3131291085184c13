"""Wakes that take the host's waiting Firecracker, on real Firecracker."""

import pytest

from fleetspec.contract import layout
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.needs("subject")]

CGROUPS = f"/sys/fs/cgroup/{layout.VMS_CGROUP}"
SPARE = f"{CGROUPS}/{layout.SPARE_JAIL}"


def sleep_beside_spare(host, agent):
    """Put the agent to sleep, and return the spare's pid once the next wake can take it."""
    agent.sleep()
    is_waiting = f"ls {layout.DEFAULT_STORAGE}/jails/*/{layout.SPARE_JAIL}/root; true"
    eventually(lambda: layout.API_SOCKET in host.sh(is_waiting))
    eventually(lambda: agent.manifest()["disk"].get("digest"))
    return int(host.sh(f"cat {SPARE}/cgroup.procs"))


def confinement(host, pid):
    return host.sh(
        f"cd /proc/{pid}; cat cgroup; ls root; "
        "grep -h -e Seccomp: -e CapEff -e files status limits; cut -d' ' -f5,6 mountinfo | sort; "
        "cd /sys/fs/cgroup/$(cut -d/ -f2- cgroup); cat cpu.max memory.max pids.max"
    )


def test_a_wake_takes_the_spare_and_is_confined_as_without_it(host, subject):
    subject.write("one")
    spare = sleep_beside_spare(host, subject)
    assert not {layout.DISK, "memory"} & set(host.sh(f"ls /proc/{spare}/root").split())
    owner = f"stat -c %u {subject.directory}/disk-*"
    own_uid = host.sh(owner)
    subject.write("two")
    assert subject.info.pid == spare
    assert int(host.sh(f"stat -c %u /proc/{spare}/task")) in layout.SPARE_UIDS
    assert host.sh(owner) == own_uid
    with_spare = confinement(host, spare)
    host.restart_scheduler()
    assert (subject.facts(), subject.info.pid) == (["one", "two"], spare)

    killed = sleep_beside_spare(host, subject)
    host.sh(f"kill -KILL {killed}; while [ -e /proc/{killed} ]; do sleep 0.1; done")
    assert subject.facts() == ["one", "two"]
    assert host.sh(f"stat -c %u /proc/{subject.info.pid}/task") == own_uid
    assert confinement(host, subject.info.pid) == with_spare
    assert host.leftovers() == set()
