"""What an apply proves and sets on a real host."""

import pytest

from fleetspec.contract import control, layout

pytestmark = pytest.mark.needs("subject")

# It looks a name up as it starts, and cannot do without the answer.
NEEDS_EGRESS = "import socket; socket.getaddrinfo('api.lab.test', 7702)"


def test_nothing_of_a_guest_is_swapped_or_merged(host, subject):
    subject.ask()
    for unit in (layout.VMS_UNIT, layout.SCHEDULER_UNIT):
        assert host.sh(f"cat /sys/fs/cgroup/system.slice/{unit}/memory.swap.max") == "0"
    flags = host.sh(f"grep VmFlags /proc/{subject.info.pid}/smaps").split()
    assert "rd" in flags
    assert "mg" not in flags


@pytest.mark.full
@pytest.mark.needs("notes")
def test_an_image_that_cannot_start_fails_the_apply_and_the_host_is_not_switched(lab, host):
    before = host.sh(f"readlink {layout.CURRENT}")
    with lab.restoring_fleet():
        with lab.edit() as fleet:
            notes, agents = fleet["images"]["notes"], fleet["tenants"]["demo"]["agents"]
            for name, code in (("a-online", NEEDS_EGRESS), ("b-broken", "exit('planted' + '-x')")):
                fleet["images"][name] = {**notes, "command": ["python3", "-c", code]}
                agents[name] = {"image": name, "egress": ["api.lab.test:7702"]}
        done = lab.run("apply", "--yes", check=False)
    assert done.returncode == 1
    assert "demo/a-online is unproven: it did not start without its egress" in done.stdout
    assert "a scratch instance of demo/b-broken did not start" in done.stderr
    assert "planted-x" in done.stderr
    assert "its configuration was not switched" in done.stderr
    assert host.sh(f"readlink {layout.CURRENT}") == before
    kept = host.sh("journalctl -u fleetspec-scheduler -o cat") + str(host.call(control.AUDIT))
    assert "planted-x" not in kept
    assert host.sh("ls /var/lib/fleetspec/release-secrets").split() == [before.split("/")[1]]
    assert lab.run("plan", "--check").returncode == 0
