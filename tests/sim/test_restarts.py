"""When the host restarts an agent, and what it says of crashes and failures."""

import contextlib
import sqlite3

import pytest

from fleetspec.contract import control, layout
from tests.sim import releases
from tests.sim.internals import FOREIGN, Refused
from tests.sim.scenarios import CLERK, checkpoints, spec

TOKEN = {"TOKEN": {"env": "TOKEN"}}
RELOAD = {"after_restore": ["reload"]}
SIGNALS = {1: "stop", 0: "exec"}
either_revision = pytest.mark.parametrize("revision", [1, 0])
asleep_or_awake = pytest.mark.parametrize("asleep", [True, False])


@pytest.fixture
def start(simulate):
    def start(revision=1, asleep=False, **keys):
        sim = simulate(spec(secrets=TOKEN, **keys), secrets={"TOKEN": "first"})
        sim.guests.revision = revision
        sim.write(CLERK, "a fact")
        if asleep:
            sim.call(control.SLEEP, instance=CLERK)
        sim.guests.revision = 1  # An old guest outlives its template, and later boots are current.
        for template in sim.host.storage.glob("templates/*"):
            (template / FOREIGN).touch()
        sim.guests.calls.clear()
        return sim

    return start


def rotate(sim, new_spec=None):
    sim.secrets["TOKEN"] = "second"
    sim.apply(new_spec or sim.spec)
    sim.advance(5)


def secrets_of_process(sim):
    sim.request(CLERK)
    held = sim.machine(CLERK).guest.state["agent_secrets"]
    return {name: bytes.fromhex(value).decode() for name, value in held.items()}


def reasons(sim):
    return [each.reason for each in checkpoints(sim)]


@either_revision
@asleep_or_awake
def test_the_agent_is_signalled_after_its_checkpoint_and_before_its_restart(
    start, revision, asleep
):
    sim, calls = start(revision, asleep), []
    sim.at("checkpoint.committed", lambda _: sim.guests.calls.clear())
    sim.at("wake.verified", lambda _: calls.extend(sim.guests.calls), skip=1)
    sim.apply(spec(secrets=TOKEN, env={"MODE": "b"}))
    sim.advance(5)
    assert reasons(sim) == ([] if asleep else ["restart"])
    assert sim.request(CLERK).memory == set()
    assert [c for c in calls if c != "clock"] == [
        "handover",
        "release",
        SIGNALS[revision],
        "freeze",
    ]
    assert reasons(sim) == ["restart"]
    assert "ended on its stop signal" in sim.events("restart")[0].detail


def test_a_cold_start_does_not_run_the_memory_that_it_gives_up(start):
    sim = start(asleep=True)
    sim.call(control.WAKE, instance=CLERK, cold=True)
    assert (sim.guests.calls.count("handover"), "stop" in sim.guests.calls) == (1, False)
    assert sim.request(CLERK).memory == set()


@either_revision
@asleep_or_awake
@pytest.mark.parametrize("removed", [True, False])
def test_a_changed_secret_restarts_the_process_once(start, revision, asleep, removed):
    sim = start(revision, asleep)
    rotate(sim, spec() if removed else None)
    assert reasons(sim) == ([] if asleep else ["restart"])
    assert secrets_of_process(sim) == ({} if removed else {"TOKEN": "second"})
    assert SIGNALS[revision] in sim.guests.calls
    sim.call(control.SLEEP, instance=CLERK)
    sim.request(CLERK)
    (restart,) = sim.events("restart")
    assert f"{'a removed secret' if removed else 'TOKEN'} changed" in restart.detail


@either_revision
@asleep_or_awake
def test_an_agent_with_after_restore_runs_that_once_and_is_not_restarted(start, revision, asleep):
    sim = start(revision, asleep, hooks=RELOAD)
    rotate(sim)
    assert secrets_of_process(sim) == {"TOKEN": "second"}
    assert sim.guests.calls.count("freeze") == (not revision and not asleep)
    sim.crash()
    assert (sim.request(CLERK).memory, reasons(sim)) == ({"a fact"}, [])
    assert str(sim.machine(CLERK).guest.state["hooks"]).count("after_restore") == 1


@either_revision
def test_an_agent_with_callbacks_is_not_restarted(start, revision):
    sim = start(revision)
    sim.guests.has_callbacks = True
    rotate(sim)
    assert (sim.request(CLERK).memory, reasons(sim)) == ({"a fact"}, [])


@either_revision
@pytest.mark.parametrize("is_stale", [False, True])
def test_a_fork_starts_from_its_disk_only_if_it_holds_an_old_secret(start, revision, is_stale):
    sim = start(revision, asleep=True)
    if is_stale:
        rotate(sim)
    (fork,) = sim.call(control.FORK, instance=CLERK)
    reply = sim.request(fork.name)
    assert (reply.memory, reply.disk) == (set() if is_stale else {"a fact"}, ["a fact"])
    assert (SIGNALS[revision] in sim.guests.calls) == is_stale


@pytest.mark.parametrize(("token", "restarts"), [("first", []), ("second", ["restart"])])
def test_a_new_scheduler_restarts_an_old_guest_only_if_a_secret_changed_too(
    start, monkeypatch, token, restarts
):
    sim = start(0, asleep=True)
    sim.advance(1)
    sim.crash()
    with contextlib.closing(sqlite3.Connection(sim.host.storage / "state.db")) as state, state:
        # An older scheduler recorded no digests.
        forget = "CAST(json_remove(CAST(row AS TEXT), '$.secret_digests') AS BLOB)"
        state.execute(f"UPDATE instances SET row = {forget}")
    monkeypatch.setattr(layout, "CONFIG_ROOT", str(sim.host.current.parent))
    sim.host.current.rename(sim.host.current.with_name("previous"))
    sim.switch_releases(*releases.render(sim.spec, {"TOKEN": token}))
    assert (secrets_of_process(sim), reasons(sim)) == ({"TOKEN": token}, restarts)


@either_revision
def test_a_scheduler_that_dies_after_the_stop_signal_still_tells_of_the_lost_memory(
    start, revision
):
    sim = start(revision)
    sim.crash_at("restart.signalled")
    rotate(sim)
    reply = sim.request(CLERK)
    assert (reply.memory, reply.disk) == (set(), ["a fact"])
    assert "is from before" in reply.notice


def test_a_rollback_to_the_disk_alone_says_so(start):
    sim = start()
    sim.machine(CLERK).die()
    sim.advance(1)
    sim.guests.failing_images.add("next")
    sim.apply(spec(secrets=TOKEN, image="next"))
    reply = sim.request(CLERK)
    assert (reply.image, reply.memory, reply.disk) == ("web", set(), ["a fact"])
    assert "only the disk was restored" in reply.notice


def test_a_rollback_brings_back_a_notice_that_no_caller_has_had(start):
    sim = start()
    sim.machine(CLERK).crash_agent()
    sim.advance(5)
    sim.guests.failing_images.add("next")
    sim.apply(spec(secrets=TOKEN, image="next"))
    reply = sim.request(CLERK)
    assert (reply.image, reply.memory) == ("web", set())
    assert "memory was lost (the agent's process ended" in reply.notice


def test_a_crash_is_lost_memory_and_alerts_only_once_in_a_while(start):
    sim = start(hooks={"verify": ["check"]})
    sim.machine(CLERK).crash_agent(-9, out_of_memory=True)
    sim.advance(0)
    assert "memory was lost (the agent's process ran out of memory" in sim.request(CLERK).notice
    sim.guests.failing_hooks.add("verify")
    sim.machine(CLERK).crash_agent(3)
    sim.advance(0)
    with pytest.raises(Refused, match="the verify hook ended"):
        sim.request(CLERK)
    assert ["status 3" in event.detail for event in sim.events("lose-memory")] == [False, True]
    assert [alert["event"] for alert in sim.alerts] == ["memory lost"]


@either_revision
def test_a_crash_is_reported_once_although_the_log_tells_of_it_too(start, revision):
    sim = start(revision)
    sim.machine(CLERK).crash_agent()
    sim.advance(60)
    assert len(sim.events("lose-memory")) == len(sim.alerts) == 1


@pytest.mark.parametrize("call", ["activity", "freeze"])
def test_an_old_guests_crash_is_reported_although_the_answer_with_its_log_was_lost(start, call):
    sim = start(0)
    machine = sim.machine(CLERK)
    carry_out = getattr(machine.guest, f"_{call}")

    def answer_a_dying_scheduler(args):
        delattr(machine.guest, f"_{call}")
        machine.crash_agent()
        sim.kernel.loop.call_soon(sim.host.crash)
        return carry_out(args)

    setattr(machine.guest, f"_{call}", answer_a_dying_scheduler)
    if call == "freeze":
        sim.host.begin_call(control.CHECKPOINT, instance=CLERK)
    sim.advance(120)
    assert sim.request(CLERK).memory == set()
    assert len(sim.events("lose-memory")) == 1
    assert sim.call(control.LOGS, instance=CLERK).text.count("the agent ended") == 1


def test_a_failed_hooks_output_reaches_only_the_agents_log(start):
    sim = start(0, hooks={"verify": ["check"]})
    sim.call(control.CHECKPOINT, instance=CLERK)
    sim.call(control.SLEEP, instance=CLERK)
    sim.guests.failing_hooks.add("verify")
    sim.guests.hook_output = "hunter2"
    with pytest.raises(Refused, match="the verify hook ended with status 1") as refusal:
        sim.request(CLERK)
    drill = sim.call(control.DRILL, instance=CLERK)
    public = (refusal.value, drill, sim.events(), sim.info(CLERK), sim.journal, sim.alerts)
    assert "hunter2" not in str(public)
    assert "`fleetspec agent logs`" in sim.events("wake")[0].detail
    own, of_drill = sim.call(control.LOGS, instance=CLERK).text.splitlines()
    assert "hunter2" in own and "hunter2" in of_drill and "in drill-" in of_drill


def test_a_cold_start_does_not_put_off_a_users_expiry(simulate):
    sim = simulate(spec(per_user={"max": 5, "expire_after": "60s"}))
    sim.request(f"{CLERK}/ann")
    sim.advance(45)
    sim.call(control.WAKE, instance=f"{CLERK}/ann", cold=True)
    sim.advance(30)
    assert sim.call(control.INSTANCES) == []
