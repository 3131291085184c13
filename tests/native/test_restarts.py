"""When the host restarts an agent, and what it says of crashes and failures."""

import pytest

from fleetspec.contract import control, guest
from fleetspec.policy.warm import why_a_callback_is_needed
from fleetspec.scheduler.lifecycle import agent_output, handshake, memory_loss, stale_secrets, wake
from fleetspec.scheduler.vm.jail import Jail
from fleetspec.ssh.errors import RefusedError
from tests.native.scripted_guests import CLERK, Site
from tests.support import specs

SIGNALS = {1: "signal", 0: "signal by exec"}
WORDS = "ann@shop.example has the password hunter2"


@pytest.fixture
def site(tmp_path, monkeypatch):
    made = []

    def start(revision=1, **agent):
        """The instance starts on a supervisor of that revision, and later boots are current."""
        made.append(Site(tmp_path, monkeypatch, revision, **agent))
        made[0].request()
        made[0].revision = 1
        made[0].take_steps()
        return made[0]

    yield start
    made[0].scheduler.close()


@pytest.mark.parametrize("revision", [1, 0])
@pytest.mark.parametrize("asleep", [True, False])
def test_the_agent_is_signalled_after_its_checkpoint_and_before_its_restart(site, revision, asleep):
    site = site(revision)
    if asleep:
        site.sleep()
    site.agent["env"] = {"MODE": "b"}
    site.apply()
    assert (site.steps == []) == asleep
    site.request()
    assert site.steps == ["wake", SIGNALS[revision], "sync", "start"]
    assert site.checkpoints() == ["restart"]
    assert "ended on its stop signal" in site.events("restart")[0].detail


def test_a_cold_start_does_not_run_the_memory_that_it_gives_up(site):
    site = site()
    site.scheduler.call(control.WAKE, instance=CLERK, cold=True)
    assert site.steps == ["start"]


@pytest.mark.parametrize("revision", [1, 0])
@pytest.mark.parametrize("asleep", [True, False])
@pytest.mark.parametrize("removed", [True, False])
def test_a_changed_secret_restarts_the_process_once(site, revision, asleep, removed):
    site = site(revision)
    if asleep:
        site.sleep()
    site.secrets["TOKEN"] = "second"
    site.agent["secrets"] = {} if removed else site.agent["secrets"]
    site.apply()
    assert site.checkpoints() == ([] if asleep else ["restart"])
    assert site.request() == ({} if removed else {"TOKEN": b"second"})
    assert site.steps[-3:] == [SIGNALS[revision], "sync", "start"]
    site.sleep()
    site.request()
    (restart,) = site.events("restart")
    assert f"{'a removed secret' if removed else 'TOKEN'} changed" in restart.detail


@pytest.mark.parametrize("revision", [1, 0])
def test_an_agent_with_after_restore_is_not_restarted(site, revision):
    site = site(revision, hooks={"after_restore": ["reload"]})
    site.secrets["TOKEN"] = "second"
    site.apply()
    assert (site.guest.secrets, site.checkpoints()) == ({"TOKEN": b"second"}, [])


@pytest.mark.parametrize(("asleep", "freezes"), [(False, 1), (True, 0)])
def test_an_old_guest_that_is_awake_is_quiesced_once_to_run_after_restore(site, asleep, freezes):
    site = site(0, hooks={"after_restore": ["reload"]})
    if asleep:
        site.sleep()
    site.secrets["TOKEN"] = "second"
    site.apply()
    site.request()
    site.do(handshake.carry_on(site.host, site.instance, site.instance.run))
    assert site.steps.count("sync") == freezes


@pytest.mark.parametrize(("stale", "steps"), [(None, []), ("TOKEN", ["signal", "sync", "fork"])])
def test_a_copy_starts_again_from_its_disk_only_if_it_holds_an_old_secret(site, stale, steps):
    site = site()
    site.do(site.instance.commit(reason="fork"))
    site.instance.run.stale, site.guest._signalled = stale, site.steps.append
    site.do(wake.renew_copy(site.host, site.instance))
    assert site.steps == steps
    assert site.instance.admitting()


def test_the_console_of_a_vm_that_ended_reaches_only_the_agents_log(site):
    site = site()
    jail = Jail(site.host.storage, site.instance.row.id)
    jail._said = f"{WORDS}\nKernel panic".encode()
    cause = agent_output.report_end(site.host, site.instance, jail)
    assert cause == "its guest's kernel panicked (see `fleetspec agent logs`)"
    assert WORDS in site.instance.read_log()


def test_an_old_guest_with_callbacks_is_not_restarted(site):
    site = site(0)
    site.guest.has_callbacks, site.secrets["TOKEN"] = True, "second"
    site.apply()
    assert (site.request(), site.checkpoints()) == ({"TOKEN": b"first"}, [])


@pytest.mark.parametrize(("token", "restarts"), [("first", []), ("second", ["restart"])])
def test_an_upgrade_restarts_an_agent_only_if_it_also_rotates_a_secret(site, token, restarts):
    site = site(0)
    site.sleep()
    site.do(site.instance.commit(secret_digests=None))
    site.secrets["TOKEN"] = token
    site.apply()
    site.do(stale_secrets.record_at_upgrade(site.host, site.root / "previous"))
    assert (site.request(), site.checkpoints()) == ({"TOKEN": token.encode()}, restarts)


def test_a_crash_is_lost_memory_and_alerts_only_once_in_a_while(site):
    site = site()
    link = site.instance.run.vm.link

    async def crash(**fields):
        site.guest.exits = (guest.Exit(**fields),)
        link.on_attention()
        assert site.instance.admitting() is None

    site.do(crash(status=-9, out_of_memory=True))
    notice = site.instance.row.notice
    assert "memory was lost (the agent's process ran out of memory" in notice.text
    assert notice.generation == site.instance.row.generation
    assert site.instance.admitting()
    site.guest.failure = "the verify callback failed: it returned False"
    site.do(crash(status=3))
    assert site.instance.admitting() is None
    assert ["status 3" in event.detail for event in site.events("lose-memory")] == [False, True]
    assert [event for event, _ in site.alerts] == ["memory lost"]


@pytest.mark.parametrize(("revision", "reports"), [(0, 1), (1, 0)])
def test_an_old_supervisors_log_tells_of_a_crash(site, revision, reports):
    site = site(revision)

    async def observe():
        line = "fleetspec: the agent ended with status 1; starting the agent again in 2 s\n"
        memory_loss.find_in_log(site.host, site.instance, site.instance.run, line)

    site.do(observe())
    assert len(site.events("lose-memory")) == len(site.alerts) == reports


def test_a_failed_hooks_output_reaches_only_the_agents_log(site, caplog):
    site = site(0)
    site.sleep()
    site.guest.failure = f"the verify hook ended with status 1: {WORDS}"
    with pytest.raises(RefusedError, match="the verify hook ended with status 1") as refusal:
        site.request()
    assert "hunter2" not in f"{refusal.value} {site.events()} {site.instance.row} {caplog.text}"
    assert "`fleetspec agent logs`" in site.events("wake")[0].detail
    assert WORDS in site.instance.read_log()


def test_a_drills_output_goes_to_the_log_of_the_instance_that_stays(site):
    site = site()
    parent = site.instance.row.id
    drill = site.host.registry.create("sales", "clerk", "drill-1", scratch=True, forked_from=parent)

    async def fail():
        return agent_output.report(site.host, drill, WORDS)

    assert "hunter2" not in site.do(fail())
    assert f"in drill-1: {WORDS}" in site.instance.read_log()


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("the quiesce hook ended with status 2: {}", "the quiesce hook ended with status 2"),
        ("the verify callback failed: KeyError: {}", "the verify callback failed"),
        ("the verify callback failed: it returned False{}", "the verify callback failed"),
        ("port 80 does not answer: timed out; its last output: {}", "port 80 does not answer"),
        ("GET /up gave 'HTTP/1.1 500 {}'", "its `health` path gave status 500"),
        ("GET /up gave '{}'", "its `health` path gave no HTTP reply"),
        ("{}", "the guest reported a failure"),
    ],
)
def test_a_cause_repeats_nothing_that_the_agent_said(failure, cause):
    assert agent_output.cause_of(failure.format(WORDS)) == cause


def test_an_old_snapshots_note_loses_the_hooks_output():
    note = agent_output.stored_note(f"the quiesce callback failed: {WORDS}")
    assert note == "the quiesce callback failed"
    assert agent_output.stored_note("2 requests were still open") == "2 requests were still open"


@pytest.mark.parametrize(
    ("agent", "harm"),
    [
        ({}, None),
        ({"count": 1}, None),
        ({"count": 2}, "random generators"),
        ({"per_user": {"max": 5}}, "random generators"),
        ({"secrets": {"TOKEN": {"env": "TOKEN"}}}, "`secrets` would never reach it"),
        ({"count": 2, "hooks": {"after_restore": ["true"]}}, None),
    ],
)
def test_which_warm_agents_need_after_restore(agent, harm):
    document = specs.document({"clerk": agent})
    assert why_a_callback_is_needed(specs.desired(document)["alpha"].agents[CLERK]) is None
    document["images"]["web"]["start"] = "warm"
    objection = why_a_callback_is_needed(specs.desired(document)["alpha"].agents[CLERK])
    assert objection is None if harm is None else harm in objection
