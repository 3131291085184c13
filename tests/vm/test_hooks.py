"""Hooks, and what the scheduler does about a guest that misbehaves."""

import pytest

from fleetspec.client import RefusedError
from fleetspec.contract import control
from tests.support.lab_host import TOKEN
from tests.support.waiting import eventually, fails

pytestmark = [pytest.mark.full, pytest.mark.needs("hooks", "notes", "subject")]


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
    eventually(lambda: hooked.info.notice, 90)
    assert hooked.ask()["pid"] != pid
    assert "the agent ended with status -9" in hooked.call(control.LOGS).text
    assert "memory was lost (the agent's process ended by signal 9" in hooked.info.notice
    assert hooked.sh("tail -n 1 /data/hooks") == "verify start"
    eventually(lambda: hooked.events("lose-memory"))


def test_a_capture_that_could_not_quiesce_says_so(subject):
    subject.sh("touch /data/cannot-quiesce")
    manifest = subject.manifest(subject.checkpoint().id)
    assert manifest["consistency"] == "crash"
    assert manifest["note"] == "the quiesce callback failed (see `fleetspec agent logs`)"
    assert "a writer is stuck" in subject.call(control.LOGS).text


def test_instances_of_a_warm_template_draw_different_numbers(agents):
    one, other = (agents(f"demo/crowd/{key}").ask()["drawn"] for key in (1, 2))
    assert set(one).isdisjoint(other)


def test_an_agent_that_runs_out_of_memory_is_reported(subject):
    subject.write("kept")
    with pytest.raises(RefusedError):
        subject.ask("/fill", 400)
    eventually(lambda: "ran out of memory" in (subject.info.notice or ""), 90)
    state = subject.ask()
    assert (state["memory"], state["disk"], state["hooks"]) == ([], ["kept"], ["verify"])


@pytest.mark.parametrize("egress", [[], ["api.lab.test:7702"]])
def test_an_apply_refuses_a_warm_image_for_several_instances_without_after_restore(lab, egress):
    with lab.restoring_fleet():
        with lab.edit() as fleet:
            fleet["images"]["warm-notes"] = {**fleet["images"]["notes"], "start": "warm"}
            unready = {"image": "warm-notes", "count": 2, "egress": egress}
            fleet["tenants"]["demo"]["agents"]["unready"] = unready
        assert "`warm` image and no `after_restore`" in fails(lab, "apply", "--yes")


def test_a_clock_that_runs_backwards_is_reported_and_set_right(subject):
    then = subject.ask()["time"]
    subject.sh("date -s '3 days ago'")
    eventually(lambda: "wall clock ran backwards" in (subject.info.notice or ""))
    assert subject.ask()["time"] > then
    assert subject.events("clock")[-1].outcome == "failed"
