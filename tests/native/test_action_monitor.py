"""Open actions stay right when callers leave, and cost nothing while nothing happens to them."""

import asyncio
import time

import msgspec

from fleetspec.contract import control
from fleetspec.contract.actions import Statement
from fleetspec.scheduler.actions import approvers, decisions, monitor
from fleetspec.scheduler.state.ledger import Ledger
from tests.support.ingress import until
from tests.support.waiting import eventually

REFUND = ("POST", "/billing/refunds", {"amount": 900})


def test_a_change_makes_the_monitor_look_only_at_that_instance(gate, monkeypatch):
    gate.begin(*REFUND)
    first, seen = gate.awaiting(), []

    async def look(_manager, action):
        seen.append(action.id)
        return time.time() + 3600

    async def add(name):
        ids = dict.fromkeys(["id", "call", "instance_id"], name)
        await gate.host.ledger.add(msgspec.structs.replace(first, announced=True, **ids))
        await until(lambda: name in seen)

    eventually(lambda: gate.awaiting().announced)
    monkeypatch.setattr(monitor, "_look_at", look)
    names = [f"other-{number}" for number in range(10)]
    for name in names:
        gate.scheduler.do(add(name))
    assert [name for name in seen if name != first.id] == names


def test_an_action_is_withdrawn_when_its_agent_stops(gate):
    gate.begin(*REFUND)
    eventually(lambda: gate.awaiting().announced)
    gate.force(state="stopped")
    assert gate.awaiting("withdrawn").detail == "its agent lost its memory"


def test_an_action_that_arrives_before_its_instances_row_stays_pending(gate):
    gate.begin(*REFUND)
    ids = dict.fromkeys(["id", "call", "instance_id"], "a" * 16)
    arrived = msgspec.structs.replace(gate.awaiting(), announced=True, **ids)
    (directory := gate.host.storage.instances / arrived.instance_id).mkdir()

    async def adopt():
        await gate.host.ledger.adopt(arrived.instance_id, [arrived], [])
        await monitor._look_at(gate.host, arrived)
        return gate.host.ledger.open.get(arrived.id)

    assert gate.scheduler.do(adopt()) == arrived
    directory.rmdir()
    eventually(lambda: arrived.id not in gate.host.ledger.open)


def test_an_action_is_withdrawn_when_a_restore_undoes_it(gate):
    with gate.undoing():
        gate.begin(*REFUND)
        eventually(lambda: gate.awaiting().announced)
    assert "a restore" in gate.awaiting("withdrawn").detail


def test_a_decision_is_completed_when_its_approver_disconnects(gate, monkeypatch):
    reply = gate.begin(*REFUND)
    eventually(lambda: gate.awaiting().announced)
    action, commit, ledger = gate.awaiting(), Ledger._commit, gate.host.ledger

    async def decide():
        async def commit_and_disconnect(*arguments):
            request.cancel()
            await commit(*arguments)

        monkeypatch.setattr(Ledger, "_commit", commit_and_disconnect)
        statement = Statement(id=action.id, decision="reject")
        seats = [approvers.Seat("sales", "finance", "lead")]
        request = asyncio.create_task(decisions.hear(gate.host, seats, statement))
        await asyncio.wait([request])
        assert request.cancelled()

    followed = []
    monkeypatch.setattr(monitor, "follow_up", lambda _, moved: followed.append(moved.state))
    gate.scheduler.do(decide())
    assert gate.actions("rejected") and not ledger.open
    last = gate.scheduler.call(control.AUDIT, action="action")[-1]
    assert (last.actor, last.detail.split(": ")[1]) == ("approver:lead", "rejected")
    assert followed == ["rejected"], "a sleeping agent would never be woken"
    assert reply.result(30)[0] == 403


def test_a_tool_fails_if_its_agent_hangs_up_while_its_release_is_recorded(gate, monkeypatch):
    change = Ledger.change

    async def hang_up_first(ledger, action_id, of, **changes):
        if changes.get("state") == "dispatching":
            (call,) = gate.scheduler.wired.gateway._open(gate.instance).calls.values()
            call.abandon()
            monkeypatch.setattr(call, "attach", lambda _: None)  # The guest does not ask again.
        return await change(ledger, action_id, of, **changes)

    monkeypatch.setattr(Ledger, "change", hang_up_first)
    caller = gate.open("POST", "/-/begin", {"tool": "write_file"})
    assert gate.awaiting("failed").detail == "its agent stopped asking"
    caller.close()
