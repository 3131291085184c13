"""One directed test for each fault that the scheduler once had."""

import contextlib
import sqlite3

import msgspec
import pytest

from fleetspec.contract import control, users
from fleetspec.contract.actions import Action
from tests.sim.internals import Refused
from tests.sim.machine import GIB
from tests.support import specs

CLERK = "sales/clerk"


def spec(agents, idle_after="1h"):
    agents = {name: {"suspend": "tested", **keys} for name, keys in agents.items()}
    return specs.document(agents, suspend_policies={"tested": {"idle_after": idle_after}})


def status_lines(sim):
    status = sim.call(control.STATUS)
    return {*status.problems, *status.warnings}


def cancel_at_write(sim, operation, database, statement):
    """The caller hangs up just as the database takes that statement."""

    def hook(name, sql):
        if name == database and sql.startswith(statement):
            sim.host.write_hooks.remove(hook)
            operation.cancel()

    sim.host.write_hooks.append(hook)
    operation.wait()
    assert hook not in sim.host.write_hooks
    sim.advance(1)


@pytest.mark.parametrize("user", ["ann", "zoe"])
def test_a_move_and_an_erasure_of_a_forked_user_both_finish(simulate, user):
    sim = simulate(spec({"clerk": {"per_user": {"max": 9}}}))
    name, unit = f"{CLERK}/{user}", f"{CLERK}/{users.shard_key(user)}"
    sim.write(name, "a fact")
    sim.call(control.FORK, instance=name)
    busy = sim.pause_at("checkpoint.sealed")
    sim.begin_call(control.CHECKPOINT, instance=name)
    busy.wait()
    with sim.operator():
        erasure = sim.begin_call(control.ERASURE, instance=name)
        sim.advance(1)
        hold = sim.begin_call(control.DEPART, unit=unit, final=True)
        sim.advance(1)
        busy.resume()
        hold.result(120)
        sim.call(control.LET_GO, unit=unit)
    assert len(erasure.result(120).names) == 2
    sim.begin_call(control.RELOAD).result(120)


def test_a_migration_lock_that_is_asked_for_twice_at_once_is_released(simulate):
    sim = simulate(spec({"clerk": {}}))
    sim.write(CLERK, "a fact")
    with sim.operator():
        sim.call(control.DEPART, unit=CLERK, final=True)
        repeats = [sim.begin_call(control.DEPART, unit=CLERK, final=True) for _ in range(2)]
        for repeat in repeats:
            repeat.result(120)
        sim.call(control.LET_GO, unit=CLERK)
        assert sim.begin_request(CLERK).result(120).memory == {"a fact"}


def test_a_quarantine_that_cannot_be_saved_stays_in_force_and_is_retried(simulate):
    sim = simulate(spec({"clerk": {}}))
    instance_id = sim.write(CLERK, "a fact").instance_id
    sim.call(control.SLEEP, instance=CLERK)
    sim.advance(60)
    sim.host.commits_fail = True
    sim.begin_call(control.QUARANTINE, instance=CLERK).wait()
    sim.advance(5)
    sim.collect_garbage()
    assert sim.info(CLERK).quarantined
    assert any("saved" in line for line in status_lines(sim))

    sim.host.commits_fail = False
    sim.advance(120)
    assert sim.stored_row(instance_id)["quarantined"]
    assert not any("saved" in line for line in status_lines(sim))
    sim.crash()
    with pytest.raises(Refused, match="quarantined"):
        sim.request(CLERK)


def test_a_quarantine_during_a_first_start_that_fails_is_not_acknowledged(simulate):
    sim = simulate(spec({"clerk": {}}))
    sim.host.commits_fail = True
    for delay in range(12):
        request = sim.begin_request(CLERK)
        sim.advance(delay / 1000)
        with pytest.raises(Refused, match="never run"):
            sim.call(control.QUARANTINE, instance=CLERK)
        request.wait()
        assert not request.succeeded


def test_a_memory_loss_that_cannot_be_saved_is_still_told_and_is_retried(simulate):
    sim = simulate(spec({"clerk": {}}))
    instance_id = sim.write(CLERK, "a fact").instance_id
    sim.advance(60)
    machine = sim.machine(CLERK)
    sim.host.commits_fail = True
    machine.die()
    sim.advance(30)
    sim.collect_garbage()
    info = sim.info(CLERK)
    assert (info.state, "memory was lost" in (info.notice or "")) == ("stopped", True)

    sim.host.commits_fail = False
    sim.advance(120)
    assert sim.stored_row(instance_id)["state"] == "stopped"
    assert "memory was lost" in sim.request(CLERK).notice


def test_wakes_that_arrive_together_are_not_admitted_past_the_memory(simulate):
    sim = simulate(spec({"clerk": {"per_user": {"max": 20}, "memory": "256MiB"}}))
    names = [f"{CLERK}/user-{number}" for number in range(20)]
    for name in names:
        sim.write(name, "a fact")
        sim.call(control.SLEEP, instance=name)
    sim.host.hardware.total_memory = GIB
    wakes = [sim.begin_request(name, seconds=60) for name in names]
    for wake in wakes:
        wake.wait()
    assert [text for kind, text in sim.violations() if kind == "over_admissions"] == []
    assert 2 <= sum(wake.succeeded for wake in wakes) <= 4
    assert {wake.error.code for wake in wakes if wake.error} == {"unavailable"}


def test_a_rename_that_waits_for_a_busy_instance_delays_only_that_agent(simulate):
    sim = simulate(spec({"clerk": {}, "other": {}}))
    sim.write(CLERK, "a fact")
    sim.write("sales/other", "another")
    busy = sim.pause_at("checkpoint.sealed")
    sim.begin_call(control.CHECKPOINT, instance=CLERK)
    busy.wait()
    (reload,) = sim.begin_apply(spec({"teller": {"renamed_from": "clerk"}, "other": {}}))
    sim.advance(1)
    assert sim.begin_request("sales/other").result(5).memory == {"another"}

    busy.resume()
    reload.result()
    assert sim.request("sales/teller").memory == {"a fact"}


def test_a_background_loop_that_raises_shows_in_status_and_restarts(simulate):
    sim = simulate(spec({"clerk": {}}))
    trash = sim.host.storage / "trash"

    def make_trash():
        sim.request(CLERK)
        sim.call(control.SLEEP, instance=CLERK)

    make_trash()
    sim.advance(10)
    before, shown = status_lines(sim), set()
    sim.host.programs_fail = True
    make_trash()
    for _ in range(10):
        sim.advance(0.5)
        shown |= status_lines(sim) - before
    sim.host.programs_fail = False
    sim.kernel.errors.clear()  # The loop's failure is this test's own doing.
    make_trash()
    sim.advance(300)
    assert list(trash.iterdir()) == []
    assert any("Resource temporarily unavailable" in line for line in shown)


def test_a_caller_that_hangs_up_during_a_commit_leaves_memory_and_database_equal(simulate):
    sim = simulate(spec({"clerk": {}}))
    instance_id = sim.write(CLERK, "first").instance_id
    sim.advance(1)
    sleep = sim.begin_call(control.SLEEP, instance=CLERK)
    cancel_at_write(sim, sleep, "state.db", "INSERT INTO instances")
    assert sim.info(CLERK).state == sim.stored_row(instance_id)["state"]

    sim.write(CLERK, "second")
    sim.crash()
    assert sim.request(CLERK).memory == {"first", "second"}


def test_a_decision_is_audited_even_if_its_caller_hangs_up(simulate):
    """An operator's resolution changes the ledger in the same way as an approval does."""
    sim = simulate(spec({"clerk": {}}))
    instance_id = sim.request(CLERK).instance_id
    keys = {"id": "a" * 16, "instance_id": instance_id, "call": "c", "family": instance_id}
    keys |= {"fingerprint": "", "instance": CLERK, "created": sim.kernel.wall_time()}
    action = Action(**keys, tenant="sales", tier="high", what="refund", digest="", state="unknown")
    sim.crash()
    with contextlib.closing(sqlite3.Connection(sim.host.storage / "ledger.db")) as ledger, ledger:
        values = (*keys.values(), msgspec.json.encode(action))
        ledger.execute("INSERT INTO actions VALUES (?, ?, ?, ?, ?, ?, ?, 1, ?)", values)

    decision = sim.begin_call(control.RESOLVE, id=action.id, happened=True)
    cancel_at_write(sim, decision, "ledger.db", "INSERT INTO actions")
    assert sim.call(control.ACTIONS, id=action.id)[0].action.state == "done"
    assert [action.id in event.detail for event in sim.events("action")] == [True]


@pytest.mark.parametrize("idle_after", ["10m", "1h", "never"])
def test_a_guest_that_stops_answering_is_replaced_within_five_minutes(simulate, idle_after):
    sim = simulate(spec({"clerk": {}}, idle_after))
    sim.write(CLERK, "a fact")
    hung = sim.machine(CLERK)
    hung.guest.log("the agent's last line")
    sim.call(control.LOGS, instance=CLERK)
    before, hung_at = status_lines(sim), sim.kernel.wall_time()
    hung.hang("watchdog: BUG: soft lockup")
    sim.advance(300)
    assert not hung.alive

    assert any(CLERK in line for line in status_lines(sim) - before)
    assert any(e.outcome == "failed" for e in sim.events(instance=CLERK) if e.at > hung_at)
    reply = sim.request(CLERK)
    assert reply.disk == ["a fact"]
    assert "answer" in reply.notice
    log = sim.call(control.LOGS, instance=CLERK).text
    assert "the agent's last line" in log
    assert "soft lockup" in log


def test_an_agent_that_was_quarantined_during_a_cold_start_starts_after_its_release(sim):
    sim.write(CLERK, "a fact")
    sim.reboot()
    starting = sim.pause_at("wake.resumed")
    sim.begin_request(CLERK)
    starting.wait()
    quarantine = sim.begin_call(control.QUARANTINE, instance=CLERK)
    sim.advance(1)
    starting.resume()
    quarantine.result()
    sim.call(control.QUARANTINE, instance=CLERK, release=True)
    assert sim.request(CLERK).disk == ["a fact"]


def test_a_quarantine_whose_caller_hangs_up_leaves_a_usable_instance(sim):
    sim.write(CLERK, "a fact")
    quarantine = sim.begin_call(control.QUARANTINE, instance=CLERK)
    sim.advance(0)
    quarantine.cancel()
    sim.advance(5)
    sim.call(control.QUARANTINE, instance=CLERK, release=True)
    assert sim.begin_request(CLERK).result(10).memory == {"a fact"}
    assert sim.call(control.SLEEP, instance=CLERK).state == "asleep"


@pytest.mark.parametrize("revision", [0, 1])
@pytest.mark.parametrize("save", [control.SLEEP, control.CHECKPOINT], ids=lambda call: call.name)
def test_an_agent_that_crashes_just_before_it_is_saved_is_reported(sim, save, revision):
    sim.guests.revision = revision
    sim.write(CLERK, "a fact")
    sim.machine(CLERK).crash_agent()
    sim.call(save, instance=CLERK)
    assert sim.request(CLERK).memory == set()
    sim.advance(120)
    assert len(sim.events("lose-memory")) == 1
