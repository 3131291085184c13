"""The scheduler is killed before and after each commit. tests/sim kills it at every step."""

import pytest

from fleetspec.contract import control, layout
from fleetspec.ssh.errors import SchedulerDownError
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.needs("subject")]


@pytest.fixture
def killed(host, faulty):
    def killed(step, agent, call, **fields):
        host.sh(f"echo {step} > /run/fault")
        with pytest.raises(SchedulerDownError):
            agent.call(call, **fields)

    yield killed
    eventually(lambda: host.leftovers() == set())


def test_killed_during_a_sleep(killed, subject):
    for step, committed in (("capture.paused", False), ("sleep.committed", True)):
        subject.write(step)
        killed(step, subject, control.SLEEP)
        assert (subject.info.state == "asleep") == committed, step
    assert subject.facts() == ["capture.paused", "sleep.committed"]
    assert subject.info.notice is None


def test_killed_during_a_wake(killed, subject):
    subject.write("first")
    asleep = subject.sleep()
    killed("wake.loaded", subject, control.WAKE)
    assert subject.info == asleep
    killed("wake.spent", subject, control.WAKE)
    state = subject.write("second")
    assert state["memory"] == state["disk"] == ["first", "second"]
    assert state["generation"] == 2
    assert state["hooks"][-3:] == ["quiesce", "after_restore:wake", "verify"]


def test_killed_during_a_checkpoint(killed, subject):
    steps = ["checkpoint.cloned", "checkpoint.committed"]
    for step in steps:
        subject.write(step)
        killed(step, subject, control.CHECKPOINT, snapshot=step)
    subject.write("later")
    assert subject.facts() == [*steps, "later"]
    assert [checkpoint.name for checkpoint in subject.checkpoints()] == ["checkpoint.committed"]
    subject.call(control.RESTORE, snapshot="checkpoint.committed")
    assert subject.facts() == steps


def test_killed_during_a_restore(killed, subject):
    subject.write("then")
    subject.checkpoint("then")
    subject.write("now")
    killed("restore.unpacked", subject, control.RESTORE, snapshot="then")
    assert subject.facts() == ["then", "now"]
    killed("restore.committed", subject, control.RESTORE, snapshot="then")
    assert subject.facts() == ["then"]


def test_killed_once_an_agent_has_stopped_for_a_restart(killed, host, subject):
    def set_mode(mode):
        config = f"{layout.CURRENT}/{layout.agent_dir('demo', 'subject')}/{layout.AGENT_FILE}"
        host.sh(f"""sed -i 's/"MODE": "."/"MODE": "{mode}"/' {config}""")
        host.call(control.RELOAD)

    subject.write("kept")
    subject.sleep()
    set_mode("z")
    try:
        killed("restart.signalled", subject, control.WAKE)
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
