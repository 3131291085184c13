"""The scheduler is killed at every step. Acknowledged writes survive, in memory too."""

import re
from pathlib import Path

import pytest

import fleetspec
from fleetspec.client import RefusedError
from fleetspec.contract import control, layout
from fleetspec.ssh.errors import SchedulerDownError
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.needs("subject")]

SLEEP = ["capture.frozen", "capture.paused", "capture.taken"]
SLEEP += [f"sleep.{step}" for step in ("sealed", "signed", "committed", "ended")]
BEFORE_RESUME = [f"wake.{step}" for step in ("verified", "unsealed", "jailed", "loaded")]
AFTER_COMMIT = [f"wake.{step}" for step in ("spent", "resumed", "greeted", "released")]
CHECKPOINT = [f"checkpoint.{step}" for step in ("cloned", "sealed", "signed", "committed")]
RESTORE = [f"restore.{step}" for step in ("saved", "unpacked", "committed")]
RESTART = ["restart.signalled"]
# tests/native/test_groups.py kills it at these.
STORES = [f"stores.{step}" for step in ("fixed", "staged", "switched", "revoking")]
# tests/vm/test_actions.py kills it at these.
ACTION = [f"action.{step}" for step in ("saved", "approved", "witnessed")]
ACTION += [f"action.{step}" for step in ("recorded", "sent", "finished")]
# tests/native/test_moves.py kills it at these.
MOVE = [f"move.{step}" for step in ("held", "ceded", "taken", "placed")]


@pytest.fixture
def killed(host, faulty):
    def killed(step, agent, call, **fields):
        host.sh(f"echo die {step} > /run/fault")
        with pytest.raises(SchedulerDownError):
            agent.call(call, **fields)

    yield killed
    eventually(lambda: host.leftovers() == set())


def test_no_step_is_left_out():
    sources = Path(fleetspec.__file__).parent.glob("scheduler/**/*.py")
    steps = {s for path in sources for s in re.findall(r'reach\("(.+?)"\)', path.read_text())}
    killed_here = {*SLEEP, *BEFORE_RESUME, *AFTER_COMMIT, *CHECKPOINT, *RESTORE, *RESTART}
    assert steps == {*killed_here, *STORES, *ACTION, *MOVE}


def test_killed_at_each_step_of_a_sleep(killed, subject):
    for count, step in enumerate(SLEEP):
        assert subject.write(step)["memory"] == SLEEP[: count + 1]
        killed(step, subject, control.SLEEP)
        committed = step in ("sleep.committed", "sleep.ended")
        assert (subject.info.state == "asleep") == committed, step
    assert subject.facts() == SLEEP
    assert subject.info.notice is None


def test_killed_at_each_step_of_a_wake(killed, subject):
    subject.write("first")
    asleep = subject.sleep()
    for step in BEFORE_RESUME:
        killed(step, subject, control.WAKE)
        assert subject.info == asleep, step
    for count, step in enumerate(AFTER_COMMIT):
        subject.sleep()
        killed(step, subject, control.WAKE)
        state = subject.write(step)
        assert state["memory"] == state["disk"] == ["first", *AFTER_COMMIT[: count + 1]]
        assert state["generation"] == count + 2
        assert state["hooks"][-3:] == ["quiesce", "after_restore:wake", "verify"]


def test_killed_at_each_step_of_a_checkpoint(killed, subject):
    steps = ["capture.paused", *CHECKPOINT]
    for step in steps:
        subject.write(step)
        killed(step, subject, control.CHECKPOINT, snapshot=step)
    subject.write("later")
    assert subject.facts() == [*steps, "later"]
    assert [checkpoint.name for checkpoint in subject.checkpoints()] == ["checkpoint.committed"]
    subject.call(control.RESTORE, snapshot="checkpoint.committed")
    assert subject.facts() == steps


def test_killed_at_each_step_of_a_restore(killed, subject):
    subject.write("then")
    subject.checkpoint("then")
    subject.write("now")
    for step in ("sleep.signed", "checkpoint.signed", *RESTORE[:2]):
        killed(step, subject, control.RESTORE, snapshot="then")
    assert subject.facts() == ["then", "now"]
    killed(RESTORE[2], subject, control.RESTORE, snapshot="then")
    undo = subject.checkpoints()[-1].id
    assert subject.facts() == ["then"]
    killed("wake.spent", subject, control.RESTORE, snapshot=undo)
    assert subject.facts() == ["then", "now"]


def test_killed_once_an_agent_has_stopped_for_a_restart(killed, host, subject):
    def set_mode(mode):
        config = f"{layout.CURRENT}/{layout.agent_dir('demo', 'subject')}/{layout.AGENT_FILE}"
        host.sh(f"""sed -i 's/"MODE": "."/"MODE": "{mode}"/' {config}""")
        host.call(control.RELOAD)

    subject.write("kept")
    subject.sleep()
    set_mode("z")
    try:
        killed(*RESTART, subject, control.WAKE)
        state = subject.ask()
        assert (state["memory"], state["disk"], state["env"]["MODE"]) == ([], ["kept"], "z")
        subject.call(control.RESTORE, snapshot=subject.checkpoints()[0].id)
        assert subject.facts() == ["kept"]
        subject.sleep()
    finally:
        set_mode("a")


def test_a_fork_cut_short_leaves_no_fork(killed, host, subject):
    subject.write("one")
    killed("wake.spent", subject, control.FORK)
    assert [i.name for i in host.call(control.INSTANCES) if i.forked_from] == []
    assert subject.facts() == ["one"]


def test_a_guest_that_loads_and_never_answers_is_not_called_awake(host, faulty, agents):
    impatient = agents("demo/impatient")
    impatient.sh("echo one > /run/memory")
    impatient.sleep()
    host.sh("echo starve wake.resumed > /run/fault")
    with pytest.raises(RefusedError, match=r"did not answer in \d+ s \(`wake_timeout`\)"):
        impatient.ask()
    info = impatient.info
    assert (info.state, info.coherent) == ("waking", False)
    host.sh(f"echo 0 > /sys/fs/cgroup/{layout.VMS_CGROUP}/{info.id}/cgroup.freeze")
    eventually(lambda: impatient.info.coherent, 120)
    assert impatient.sh("cat /run/memory") == "one"
