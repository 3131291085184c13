"""The first release provisions a host and runs agents on it. This checkout then upgrades it."""

import shutil

import pytest

from fleetspec.contract import control, layout
from tests.support import command, released, wheel
from tests.support.lab import Lab
from tests.vm import harness

pytestmark = pytest.mark.full


def provision(lab):
    shutil.copytree(harness.HERE / "subject", lab.directory / "subject")
    (lab.directory / "secrets/token").write_text(harness.TOKEN)
    with lab.edit() as fleet:
        fleet["images"]["subject"] = {
            "debian": {"packages": ["python3"], "copy": {"./subject": "/app"}},
            "command": ["python3", "/app/agent.py"],
        }
        fleet["suspend_policies"] = {"manual": {"idle_after": "1h", "wake_timeout": "60s"}}
        fleet["tenants"]["demo"]["agents"] = {
            "subject": {
                "image": "subject",
                "count": 2,
                "suspend": "manual",
                "secrets": {"API_TOKEN": {"file": "secrets/token"}},
            }
        }
    lab.run("apply", "--yes")


@pytest.fixture
def host(tmp_path):
    program = wheel.install_release(tmp_path, released.COMMIT)
    with Lab.running(tmp_path / "lab", program=program) as lab:
        provision(lab)
        host = harness.Host(lab)
        yield host
        host.disconnect()


def test_sleepers_running_agents_and_checkpoints_go_on_after_an_upgrade(host):
    lab, sleeper, runner = host.lab, host.agent("demo/subject/1"), host.agent("demo/subject/2")
    sleeper.write("one")
    sleeper.checkpoint("early")
    sleeper.write("two")
    sleeper.sh("echo made > /app/chat.db")
    sleeper.sleep()
    runner.write("awake")
    pid = runner.info.pid

    lab.program = command.PROGRAM
    host.disconnect()
    assert "Agents to restart: 0. To destroy: 0." in lab.run("apply", "--yes").stdout
    assert lab.run("plan", "--check").returncode == 0
    assert (runner.facts(), runner.info.pid) == (["awake"], pid)
    assert sleeper.facts() == ["one", "two"]
    assert [(each.name, each.pinned) for each in sleeper.checkpoints()] == [("early", True)]
    assert host.sh(f"cat /sys/fs/cgroup/{layout.VMS_CGROUP}/memory.swap.max") == "0"
    assert host.sh(f"grep -rl {harness.TOKEN} {layout.CONFIG_ROOT}; true") == ""

    # Both still have the first release's supervisor in their memory.
    runner.sleep()
    assert runner.facts() == ["awake"]
    undo = sleeper.call(control.RESTORE, snapshot="early").undo
    assert sleeper.facts() == ["one"]
    sleeper.call(control.RESTORE, snapshot=undo)
    sleeper.sleep()

    with (lab.directory / "subject/agent.py").open("a") as source:
        source.write("# New code.\n")
    lab.run("apply", "--yes")
    state = sleeper.ask()
    assert (state["memory"], state["disk"]) == ([], ["one", "two"])
    assert sleeper.sh("cat /app/chat.db; tail -n 1 /app/agent.py") == "made\n# New code."
    assert "ended on its stop signal" in sleeper.events("restart")[-1].detail
    assert not any(each.problem for each in sleeper.call(control.VERIFY))
