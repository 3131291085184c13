"""The first release provisions a host and runs agents on it. This checkout then upgrades it."""

import os

import pytest

from fleetspec.contract import control, layout
from fleetspec.lab import emulator, firecracker
from tests.support import command, lab_host, lab_ingress, lab_services, released, wheel
from tests.support.lab import Lab
from tests.support.lab_services import KEY, actions, answer, tell
from tests.support.waiting import eventually

pytestmark = pytest.mark.full


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A lab of its own, so that the first release starts from a bare host."""
    # That release's `lab up` takes no archive of Firecracker, and does not correct QEMU itself.
    if "@sha256:" in os.environ.get(firecracker.VARIABLE, ""):
        monkeypatch.setenv(firecracker.VARIABLE, "fallback")
    if qemu := emulator.corrected():
        monkeypatch.setenv("PATH", str(qemu.parent), prepend=os.pathsep)
    program = wheel.install_release(tmp_path, released.COMMIT)
    with Lab.new(tmp_path / "lab", program=program) as lab:
        yield lab


@pytest.fixture
def host(lab):
    (lab.directory / "secrets/token").write_text(lab_host.TOKEN)
    with lab.edit() as fleet:
        fleet["images"]["subject"] = lab.copy_agent("subject")
        fleet["suspend_policies"] = {"manual": {"idle_after": "1h", "wake_timeout": "60s"}}
        secrets = {"API_TOKEN": {"file": "secrets/token"}}
        fleet["tenants"]["demo"]["agents"] = {
            "subject": {"image": "subject", "count": 2, "suspend": "manual", "secrets": secrets},
            "waiter": lab_services.declare(lab, fleet) | {"suspend": "patient"},
        }
        lab_ingress.declare(lab, fleet)
        del fleet["operators"], fleet["tenants"]["demo"]["clients"]["backend"]
    lab.run("apply", "--yes")
    host = lab_host.Host(lab)
    yield host
    host.disconnect()


@pytest.fixture
def service(lab):
    with lab_services.serving(lab) as service:
        yield service


def test_a_runner_a_sleeper_a_checkpoint_and_an_approval_outlast_an_upgrade(lab, host, service):
    sleeper, runner, waiter = map(host.agent, ("demo/subject/1", "demo/subject/2", "demo/waiter"))
    tell(waiter, "/begin", name="refund", method="POST", path="/refunds", body={"amount": 5})
    sleeper.write("one")
    sleeper.checkpoint("early")
    sleeper.write("two")
    sleeper.sh("echo made > /app/chat.db")
    sleeper.sleep()
    runner.write("awake")
    pid = runner.info.pid
    eventually(lambda: service.bodies("/hook") and waiter.info.state == "asleep", 240)
    (announced,) = service.bodies("/hook")

    lab.program = command.PROGRAM
    host.disconnect()
    assert "Agents to restart: 0. To destroy: 0." in lab.run("apply", "--yes").stdout
    assert lab.run("plan", "--check").returncode == 0
    assert (runner.facts(), runner.info.pid) == (["awake"], pid)
    with lab_ingress.connected(lab) as app:
        assert app.ask(sleeper.name)["memory"] == sleeper.facts() == ["one", "two"]
    assert [(each.name, each.pinned) for each in sleeper.checkpoints()] == [("early", True)]
    assert host.sh(f"cat /sys/fs/cgroup/{layout.VMS_CGROUP}/memory.swap.max") == "0"
    assert host.sh(f"grep -rl {lab_host.TOKEN} {layout.CONFIG_ROOT}; true") == ""

    assert [(each.id, each.state) for each in actions(waiter)] == [(announced["id"], "pending")]
    assert service.effects() == []
    lab.run("action", "approve", announced["id"], "--yes", "--key", KEY)
    eventually(service.effects, 120)  # No request woke it.
    assert answer(waiter, "refund")["body"]["number"] == 1
    assert ([each.state for each in actions(waiter)], len(service.effects())) == (["done"], 1)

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
