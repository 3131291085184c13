"""What a VM costs its host, what its guest is told of the CPU, and how its end is explained."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleetspec.contract import control, layout
from fleetspec.errors import FleetspecError
from fleetspec.policy import compatibility
from tests.support.lab_host import STORAGE
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.needs("subject")]


def cgroup(agent):
    return f"/sys/fs/cgroup/{layout.VMS_CGROUP}/{agent.info.id}"


def loss_of(agent):
    eventually(lambda: agent.events("lose-memory"), 120)
    return agent.events("lose-memory")[-1].detail


def test_vms_that_start_together_each_pay_for_their_own_timer_thread(host, agents):
    crowd = [agents(f"demo/crowd/{number}") for number in (1, 2, 3)]

    def ask(agent):
        with host.connect() as client:
            agent.ask(client=client)

    with ThreadPoolExecutor() as pool:
        list(pool.map(ask, crowd))
    for agent in crowd:
        names = f"for pid in $(cat {cgroup(agent)}/cgroup.procs); do cat /proc/$pid/comm; done"
        assert sorted(host.sh(names).split()) == ["firecracker", "kvm-pit/1"]
    for agent in crowd:
        agent.sleep()
        # It could not be removed if it held the thread of a VM that still runs.
        assert host.sh(f"ls -d {cgroup(agent)} 2>&-; true") == ""


def test_a_guest_has_its_releases_clock_and_its_snapshot_records_its_cpu(host, subject):
    subject.ask()
    has_kvm_clock = compatibility.kvm_clock_stands_still(
        host.call(control.STATUS).firecracker_version
    )
    clock = subject.sh("cat /sys/devices/system/clocksource/clocksource0/current_clocksource")
    assert clock == ("kvm-clock" if has_kvm_clock else "tsc")
    assert "amx_tile" in subject.sh("timeout 5 grep -m 1 'Clearing CPUID bits' /dev/kmsg")
    flags = subject.sh("grep -m 1 ^flags /proc/cpuinfo").split()
    subject.sleep()
    platform = subject.manifest()["template"]["platform"]
    assert platform["kernel"] == host.sh("uname -r")
    # A guest's kernel may leave a feature unused, so the record can hold more than its flags.
    bits = {"bmi1": 3, "avx2": 5, "smep": 7, "rtm": 11, "avx512f": 16, "smap": 20}
    recorded = {flag for flag, bit in bits.items() if platform["features"]["7.0.ebx"] >> bit & 1}
    offered = host.sh("grep -m 1 ^flags /proc/cpuinfo").split()
    assert set() < bits.keys() & flags <= recorded <= set(offered)


def test_a_panic_is_reported_after_more_output_than_the_console_holds(host, subject):
    subject.ask()
    # The emulated serial port would take minutes to print this much.
    console = f"{STORAGE}/jails/{layout.FIRECRACKER}/{subject.info.id}/console"
    host.sh(f"yes noise | timeout 60 head -c 200000 > {console}")
    with contextlib.suppress(FleetspecError):
        subject.sh("echo c > /proc/sysrq-trigger")
    assert "its guest's kernel panicked" in loss_of(subject)
    assert "Kernel panic - not syncing" in subject.call(control.LOGS).text


def test_a_large_snapshot_is_lent_memory_and_a_kill_at_the_limit_is_named(host, subject):
    subject.ask()
    subject.sh("head -c 40M /dev/zero | tr '\\0' x > /dev/shm/ballast")
    limit_file = f"{cgroup(subject)}/memory.max"
    limit = int(host.sh(f"cat {limit_file}"))
    watch = f"until read n < {limit_file} && [ $n != {limit} ]; do sleep 0.1; done; echo $n"
    with ThreadPoolExecutor(1) as pool:
        seen = pool.submit(host.lab.ssh, host.name, watch)
        eventually(lambda: host.sh("pgrep -fc '^bash -c until read'; true") != "0")
        subject.checkpoint()
        assert int(seen.result().stdout) == limit + 256 * 2**20
    assert int(host.sh(f"cat {limit_file}")) == limit
    host.sh(f"echo 8M > {limit_file}")
    assert "killed it at its cgroup's memory limit" in loss_of(subject)
