"""What a breach of a review leads to. The gateway is real, and the VM's checkpoints are not."""

import time
from types import SimpleNamespace

import pytest

from fleetspec.scheduler.actions import tier_checkpoints
from fleetspec.scheduler.inspection import diffs
from fleetspec.scheduler.lifecycle import checkpoints, quarantine, restore
from fleetspec.scheduler.system.errors import OperationError
from tests.support.waiting import eventually

DEPLOY = ("POST", "/billing/deploy", {})


class Reviewed:
    """An agent whose `high` tier has a review, and whose every action breaches it."""

    def __init__(self, gate, monkeypatch):
        self.gate, self.taken, self.restored = gate, {}, []
        self.meanwhile = None  # runs once the action has been sent
        self.while_sealing = None  # runs between the first checkpoint's freeze and its manifest
        self.policy = gate.spec["risk_policies"]["support"]
        self.high = self.policy["tiers"]["high"]
        self.high["review"] = {"deny_paths": ["/app/**"]}
        monkeypatch.setattr(tier_checkpoints, "checkpoint", self._checkpoint)
        monkeypatch.setattr(checkpoints, "find", lambda _host, _instance, id: self.taken[id])
        monkeypatch.setattr(diffs, "changed_paths", self._changed_paths)
        monkeypatch.setattr(restore, "restore", self._restore)
        monkeypatch.setattr(quarantine, "begin", self._quarantine)

    async def _checkpoint(self, _host, instance, _depth):
        instance.frozen_at = time.time()
        if self.while_sealing and not self.taken:
            await self.while_sealing()
        name = f"checkpoint-{len(self.taken)}"
        info = SimpleNamespace(id=name, created=time.time(), leaves_out_stores=False)
        self.taken[name] = SimpleNamespace(info=info)
        return name

    async def _changed_paths(self, *_):
        if self.meanwhile:
            await self.meanwhile()
        return {"/app/extra": "-rw"}

    async def _restore(self, host, instance, wanted, **_):
        self.admitted_during_restore = instance.admitting() is not None
        self.restored.append(wanted)
        await host.ledger.restored(instance.row.id, self.taken[wanted].info.created)

    async def _quarantine(self, host, instance):
        async with host.lock(instance) as locked:
            await locked.commit_or_retry(quarantined=True)

    async def serve_another_caller(self):
        async with self.gate.host.lease(self.gate.instance):
            pass

    async def fail_to_compare(self):
        raise OperationError("failed", "the scratch VM did not start")

    async def open_a_websocket(self):
        self.gate.instance.vm.callers.sending = 1

    def deploy(self):
        self.gate.apply()
        return self.gate.begin(*DEPLOY)


@pytest.fixture
def agent(gate, monkeypatch):
    return Reviewed(gate, monkeypatch)


def test_a_breach_is_rolled_back_when_nobody_else_was_served(agent, gate):
    gate.scheduler.do(agent.serve_another_caller())
    status, answer = agent.deploy().result(30)
    assert (status, answer["error"]["type"]) == (424, "rolled_back")
    assert agent.restored == ["checkpoint-0"]
    assert not agent.admitted_during_restore
    assert gate.instance.admitting()


@pytest.mark.parametrize(
    "meanwhile", ["serve_another_caller", "open_a_websocket", "fail_to_compare"]
)
def test_a_person_decides_when_a_rollback_is_in_doubt(agent, gate, meanwhile):
    agent.meanwhile = getattr(agent, meanwhile)
    reply = agent.deploy()
    assert gate.awaiting("breached").approvers == "finance"
    assert agent.restored == []
    gate.command("reject", gate.awaiting("breached").id, "--yes")
    assert reply.result(30)[0] == 424
    assert agent.restored == ["checkpoint-0"]


def test_a_request_answered_while_the_checkpoint_is_sealed_is_not_undone(agent, gate):
    agent.while_sealing = agent.serve_another_caller
    agent.deploy()
    assert "would undo the work" in gate.awaiting("breached").detail
    assert agent.restored == []


def test_with_nobody_to_ask_the_agent_is_quarantined_with_its_work(agent, gate):
    del agent.policy["tiers"]["critical"]
    agent.policy["default"] = "high"
    agent.meanwhile = agent.serve_another_caller
    agent.deploy()
    detail = gate.awaiting("done").detail
    assert "quarantined" in detail and "checkpoint-0" in detail
    assert gate.instance.quarantined and agent.restored == []


@pytest.mark.parametrize("meanwhile", ["serve_another_caller", "fail_to_compare"])
def test_a_written_rollback_always_rolls_back(agent, meanwhile):
    agent.high["review"]["otherwise"] = "rollback"
    agent.meanwhile = getattr(agent, meanwhile)
    assert agent.deploy().result(30)[0] == 424
    assert agent.restored == ["checkpoint-0"]


@pytest.mark.parametrize("served", [False, True])
def test_a_question_that_expires_undoes_no_other_callers_work(agent, gate, served):
    agent.high["review"]["otherwise"] = "ask"
    agent.meanwhile = agent.serve_another_caller if served else None
    agent.deploy()
    asked = gate.awaiting("breached")
    gate.scheduler.do(gate.host.ledger.change(asked.id, ["breached"], expires=1.0))
    gate.awaiting("done" if served else "rolled_back")
    assert (gate.instance.quarantined, bool(agent.restored)) == (served, not served)


def test_the_checkpoint_is_taken_again_after_an_approval(agent, gate):
    agent.high["approval"] = {"by": "finance"}
    reply = agent.deploy()
    assert gate.awaiting().checkpoint == "checkpoint-0"
    gate.scheduler.do(agent.serve_another_caller())
    gate.decide("approve")
    assert reply.result(30)[0] == 424
    assert agent.restored == ["checkpoint-1"]


def test_an_approved_action_does_not_run_if_its_second_checkpoint_fails(agent, gate, monkeypatch):
    agent.high["approval"] = {"by": "finance"}
    reply = agent.deploy()
    gate.awaiting()
    monkeypatch.setattr(tier_checkpoints, "checkpoint", lambda *_: agent.fail_to_compare())
    gate.decide("approve")
    status, answer = reply.result(30)
    assert (status, answer["error"]["type"], gate.service.effects("/deploy")) == (
        424,
        "not_run",
        [],
    )


def test_the_bucket_hears_of_a_high_action_before_the_service_does(agent, gate):
    del agent.high["review"]
    gate.apply()
    heard = []

    async def replicate(_instance, action):
        heard.append((action.tier, action.state, len(gate.service.effects("/deploy"))))

    gate.host.hooks.backup = SimpleNamespace(replicate=replicate)
    assert gate.ask(*DEPLOY)[0] == 200
    eventually(lambda: len(heard) == 2)
    assert gate.ask("POST", "/billing/quotes/1", {"amount": 1})[0] == 200
    assert heard == [("high", "dispatching", 0), ("high", "done", 1)]
