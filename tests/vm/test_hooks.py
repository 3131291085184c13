"""Hooks, and what the scheduler does about a guest that misbehaves."""

import pytest

from fleetspec.client import RefusedError
from fleetspec.contract import control
from tests.support.waiting import eventually
from tests.vm.harness import TOKEN


def test_command_hooks_run_in_order_and_a_failed_one_holds_requests(agents):
    hooked = agents("demo/hooked")
    pid = hooked.ask()["pid"]
    environment = hooked.sh(f"tr '\\0' '\\n' < /proc/{pid}/environ").splitlines()
    assert {f"API_TOKEN={TOKEN}", "FLEETSPEC_INSTANCE=demo/hooked"} <= set(environment)
    hooked.sh("touch /data/fail-verify")
    hooked.sleep()

    with pytest.raises(RefusedError, match="booted but not coherent: the verify hook ended"):
        hooked.ask("/", "must not arrive")
    assert (hooked.info.state, hooked.info.coherent) == ("awake", False)
    ran = hooked.sh("cat /data/hooks /run/fleetspec/generation; rm /data/fail-verify")
    assert ran.splitlines() == [
        "verify start",
        "quiesce resume",
        "after_restore wake",
        "verify wake",
        "2",
    ]
    assert hooked.ask()["notes"] == []
    assert hooked.info.problem is None

    hooked.sh(f"kill -9 {pid}")
    eventually(lambda: "the agent ended with status -9" in hooked.call(control.LOGS).text)
    eventually(lambda: hooked.sh("grep -c ':1F90 00000000:0000 0A' /proc/net/tcp; true") == "1", 60)
    assert hooked.ask()["pid"] != pid


def test_a_capture_that_could_not_quiesce_says_so(subject):
    subject.sh("touch /data/cannot-quiesce")
    manifest = subject.manifest(subject.checkpoint().id)
    assert manifest["consistency"] == "crash"
    assert "a writer is stuck" in manifest["note"]


def test_a_clock_that_runs_backwards_is_reported_and_set_right(subject):
    then = subject.ask()["time"]
    subject.sh("date -s '3 days ago'")
    eventually(lambda: "wall clock ran backwards" in (subject.info.notice or ""))
    assert subject.ask()["time"] > then
    assert subject.events("clock")[-1].outcome == "failed"
