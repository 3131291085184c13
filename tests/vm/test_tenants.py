"""One agent for each user, within a tenant's budget and the host's memory."""

import pytest

from fleetspec.client import RefusedError
from fleetspec.contract import control
from tests.support.waiting import eventually, fails

pytestmark = [pytest.mark.full, pytest.mark.needs("oci", "subject", "tenancy")]

KEYS = ("Ann@shop.test", "ann@shop.test", "../-/é $(id)\n%2F")
HOLD = "echo 600 > /run/fleetspec/holds/test"


def refusal(attempt):
    with pytest.raises(RefusedError) as caught:
        attempt()
    return caught.value.code, str(caught.value)


def test_users_get_their_own_instance_within_max_and_the_budget(lab, host):
    first, second, third = users = [host.agent(f"shop/clerk/{key}") for key in KEYS]
    assert refusal(lambda: first.info)[0] == "unknown"
    for number, user in enumerate(users):
        assert user.ask() == {"served_by": "busybox"}
        assert user.sh(f"echo {number} >> /run/seen; cat /run/seen") == str(number)
    # An emulated guest can be busy for seconds after its start, so either may be the longest idle.
    if first.info.state == "awake":
        first, second = second, first
    assert [user.info.state for user in (first, second, third)] == ["asleep", "awake", "awake"]
    assert first.events("sleep")[-1].detail.startswith("pressure")
    assert third.sh(f'{HOLD}; printf %s "$FLEETSPEC_INSTANCE"') == third.name

    code, said = refusal(host.agent("shop/clerk/one-more").ask)
    assert (code, "raise `per_user.max`" in said) == ("limited", True)
    assert refusal(host.agent(f"shop/clerk/{'x' * 257}").ask)[0] == "invalid"
    assert "`budget.instances`" in refusal(lambda: third.call(control.FORK, count=2))[1]

    second.sh(HOLD)
    code, said = refusal(first.ask)
    assert (code, "`budget.awake`" in said, first.info.problem) == ("limited", True, None)
    second.sh("rm /run/fleetspec/holds/test")
    seen = lab.run("agent", "exec", first.name, "--", "cat", "/run/seen").stdout
    assert seen == f"{users.index(first)}\n"
    assert [user.info.state for user in (first, second, third)] == ["awake", "asleep", "awake"]

    status = " ".join(lab.run("status").stdout.split())
    assert "shop 3 of 4 2 of 2" in status
    assert "shop/clerk has 3 of the 3 users" in status

    directory = third.directory
    assert lab.json("agent", "erase", third.name, "--yes") == {
        "erased": [third.name],
        "unreached": [],
    }
    assert host.sh(f"test -e {directory} || echo gone") == "gone"
    directory = second.directory
    stuck = f"{directory}/agent.log"
    host.sh(f"touch {stuck}; chattr +i {stuck}")
    said = fails(lab, "agent", "erase", second.name, "--yes")
    assert host.sh(f"chattr -i {stuck}; ls {directory}; rm -r {directory}") == "agent.log"
    assert f"not reached: {host.name}: the file {stuck}" in said
    first.erase()
    assert not [each for each in host.call(control.INSTANCES) if each.tenant == "shop"]


def test_a_quarantine_stops_traffic_without_warning_and_keeps_the_evidence(lab, host, subject):
    subject.write("evidence")
    pid = subject.info.pid
    assert "is quarantined" in lab.run("agent", "quarantine", subject.name).stdout
    assert host.sh(f"test -e /proc/{pid} || echo gone") == "gone"
    (kept,) = subject.checkpoints()
    assert (kept.reason, kept.pinned, kept.consistency) == ("quarantine", True, "crash")
    for attempt in (subject.ask, subject.erase, lambda: subject.call(control.FORK)):
        assert refusal(attempt)[0] == "quarantined"
    assert f"{subject.name}: quarantined" in host.call(control.STATUS).warnings
    assert [result.problem for result in subject.call(control.VERIFY, snapshot=kept.id)] == [None]
    assert not subject.call(control.QUARANTINE, release=True).quarantined
    state = subject.ask()
    assert state["memory"] == state["disk"] == ["evidence"]
    assert state["hooks"][-3:] == ["verify", "after_restore:wake", "verify"]


def test_idle_agents_sleep_early_when_the_host_is_short_of_memory(host, agents):
    idle, busy = agents("demo/crowd/1"), agents("demo/crowd/2")
    idle.write("kept")
    busy.sh(HOLD)
    status = host.call(control.STATUS)
    taken = status.available_memory_bytes - status.memory_bytes // 16
    host.sh(
        "mkdir -p /run/hog; mount -t tmpfs -o size=100%,huge=always hog /run/hog; "
        f"fallocate -l {taken} /run/hog/all"
    )
    try:
        eventually(lambda: idle.info.state == "asleep")
        code, said = refusal(idle.ask)
        assert (code, "short of memory" in said, busy.info.state) == ("unavailable", True, "awake")
        assert any("short of memory" in text for text in host.call(control.STATUS).problems)
    finally:
        host.sh("umount /run/hog")
    assert idle.facts() == ["kept"]
