"""The gateway with real VMs: checkpoints, sleeps, restores and kills. tests/native has the rest."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleetspec.contract import control
from fleetspec.ssh.errors import SchedulerDownError
from tests.native.test_classifier import Judge
from tests.support import lab_services
from tests.support.lab_services import KEY, actions, answer, awaiting, decide, tell
from tests.support.services import CREDENTIAL, Service, script
from tests.support.tools import Crm
from tests.support.waiting import eventually
from tests.vm.parts import classifier

pytestmark = pytest.mark.needs("actions")

REFUND = {"method": "POST", "path": "/refunds", "body": {"amount": 5}}


@pytest.fixture(scope="module")
def server(lab):
    with lab_services.serving(lab) as service:
        yield service


@pytest.fixture
def service(server):
    server.got.clear()
    server.go_on.clear()
    yield server
    server.go_on.set()


@pytest.fixture
def actor(agents):
    return agents("demo/actor")


@pytest.mark.full
@pytest.mark.needs("langgraph")
def test_a_langgraph_agent_reads_edits_sleeps_on_its_refund_and_finishes(
    lab, host, app, agents, service
):
    agent = agents("demo/waiter")
    agent.sh("echo order 7 > /data/order")
    app.ask(agent.name, "/load")
    prompt = script(
        ("read_file", {"path": "/data/order"}),
        ("write_file", {"path": "/data/order", "text": "refunded"}),
        ("refund", {"amount": 20}),
    )
    reply = ThreadPoolExecutor().submit(
        app.ask, agent.name, "/chat", json.dumps({"prompt": prompt})
    )
    refund = awaiting(agent)
    eventually(lambda: agent.info.state == "asleep" and host.leftovers() == set(), 240)
    assert (agent.info.pid, agent.info.waiting, service.effects()) == (None, True, [])
    host.restart_scheduler()
    assert not reply.done()
    assert {hook["id"] for hook in service.bodies("/hook")} == {refund.id}
    shown = lab.run("action", "approve", refund.id, "--yes", "--key", KEY).stdout
    assert '{"amount": 20}' in shown
    assert reply.result(240) == "order 7\n | wrote 8 | refund 1"

    (sent,) = service.effects()
    assert sent.headers["Authorization"] == f"Bearer {CREDENTIAL}"
    assert sent.headers["Idempotency-Key"] == refund.id
    edit, refund = actions(agent)
    assert [(a.tier, a.state) for a in (edit, refund)] == [("medium", "done"), ("critical", "done")]
    assert [saved.id for saved in agent.checkpoints()] == [edit.checkpoint, refund.checkpoint]
    assert "read_file" in {event.detail for event in host.call(control.AUDIT, tier="low")}
    changed = lab.run("snapshot", "diff", agent.name, edit.checkpoint, refund.checkpoint).stdout
    assert "/data/order" in changed


def test_a_pending_approval_outlasts_a_sleep_and_a_restart_and_runs_once(host, agents, service):
    """microsoft/agent-framework 7137"""
    agent = agents("demo/waiter")
    tell(agent, "/begin", name="refund", **REFUND)
    action = awaiting(agent)
    eventually(lambda: agent.info.state == "asleep", 120)
    host.restart_scheduler()
    decide(host, action)
    eventually(service.effects, 120)  # no request woke it
    assert answer(agent, "refund")["body"] == {"number": 1, "authorization": "*" * 33}

    # Back to when it had only asked.
    agent.call(control.RESTORE, snapshot=action.checkpoint)
    assert answer(agent, "refund")["body"]["number"] == 1
    assert [(a["id"], a["state"]) for a in tell(agent, "/undone")] == [(action.id, "done")]
    assert len(service.effects()) == 1
    memory = f"/proc/{agent.info.pid}/mem"
    assert host.python(HOLDS, memory, CREDENTIAL, "/refunds") == "False True"


HOLDS = """
import sys
path, *wanted = sys.argv[1:]
found = set()
with open(path, "rb", 0) as memory:
    for line in open(path[:-3] + "maps"):
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if end - start >= 2**27 and line.split()[1].startswith("r"):
            memory.seek(start)
            ram = memory.read(end - start)
            found |= {text for text in wanted if text.encode() in ram}
print(*(text in found for text in wanted))
"""


@pytest.mark.full
def test_a_restore_or_a_fork_during_a_slow_call_has_its_effect_once(actor, service):
    """langchain-ai/langgraph 7417"""
    actor.call(control.WAKE)
    actor.checkpoint("before")
    quote = {"method": "POST", "path": "/quotes/slow", "body": {"item": 1}}
    tell(actor, "/begin", name="quote", **quote)
    action = awaiting(actor, "dispatching")
    actor.call(control.RESTORE, snapshot=action.checkpoint)
    (forked,) = actor.call(control.FORK)
    refusal = answer(actor.host.agent(forked.name), "quote")["body"]["error"]
    assert "belongs to the parent" in refusal["message"]
    service.go_on.set()
    assert answer(actor, "quote")["body"]["number"] == 1
    # Further back, it has forgotten the call, and makes it anew.
    actor.call(control.RESTORE, snapshot="before")
    assert tell(actor, "/call", **quote)["body"]["number"] == 1
    assert len(service.effects("/quotes")) == 1


@pytest.mark.full
def test_an_mcp_server_restarts_during_a_sleep_and_the_next_call_works(lab, actor):
    """modelcontextprotocol/python-sdk 3556"""
    for name in ("before", "after"):
        with Crm().running() as crm, lab_services.forwarded(lab, lab_services.MCP_PORT, crm.url):
            assert f'"text":"{name}"' in tell(actor, "/search", name=name)
            actor.sleep()


@pytest.mark.full
def test_a_breach_of_a_review_is_rolled_back_kept_in_a_sandbox_or_asked_about(
    host, agents, actor, service
):
    assert tell(actor, "/tool", name="patch", path="/data/allowed") == len("patch")
    tell(actor, "/begin_tool", name="patch", path="/app/extra")
    awaiting(actor, "rolled_back")
    assert "it changed /app/extra, against `deny_paths`" in answer(actor, "patch")
    assert actor.sh("cat /data/allowed; test ! -e /app/extra") == "patch"

    boxed = agents("demo/sandboxed")
    tell(boxed, "/begin_tool", name="patch", path="/app/extra")
    sandbox = host.agent(awaiting(boxed, "rolled_back").detail.rpartition(" ")[2])
    assert (sandbox.sh("cat /app/extra"), boxed.sh("cat /app/extra || true")) == ("patch", "")
    assert tell(sandbox, "/call", method="GET", path="/orders")["status"] == 403

    asker = agents("demo/asker")
    tell(asker, "/begin_tool", name="patch", path="/app/extra")
    decide(host, awaiting(asker, "breached"))
    assert answer(asker, "patch") == len("patch")
    assert asker.sh("cat /app/extra") == "patch"


@pytest.mark.full
def test_a_rollback_keeps_what_the_agent_did_while_it_waited_for_approval(host, agents):
    agent = agents("demo/careful")
    tell(agent, "/begin_tool", name="patch", path="/app/extra")
    pending = awaiting(agent)
    agent.sh("echo kept > /data/meanwhile")
    decide(host, pending)
    assert awaiting(agent, "rolled_back").checkpoint != pending.checkpoint
    assert agent.sh("cat /data/meanwhile; test ! -e /app/extra") == "kept"


@pytest.mark.full
def test_killed_at_each_step_of_an_action_it_is_sent_at_most_once(host, actor, service, faulty):
    outcomes = {}
    for step in ("saved", "approved", "witnessed", "recorded", "sent", "finished"):
        critical = step == "witnessed"  # no other action has that step
        path = f"/refunds/{step}" if critical else f"/quotes/{step}"
        host.sh(f"echo action.{step} > /run/fault")
        with contextlib.suppress(SchedulerDownError):
            tell(actor, "/begin", name=step, method="POST", path=path)
            if critical:
                decide(host, awaiting(actor))
        eventually(lambda: host.sh("cat /run/fault 2>&- || true") == "", 120)
        host.client.close()
        status = answer(actor, step)["status"]
        outcomes[step] = (status, actions(actor)[-1].state, len(service.effects(path)))
    assert outcomes == {
        "saved": (200, "done", 1),
        "approved": (200, "done", 1),
        "witnessed": (200, "done", 1),
        "recorded": (424, "unknown", 0),
        "sent": (424, "unknown", 1),
        "finished": (200, "done", 1),
    }


@pytest.mark.full
@pytest.mark.needs("classifier")
def test_a_classifier_raises_a_tier_and_its_failure_makes_a_call_critical(
    lab, host, agents, service
):
    agent, read = agents("demo/judged"), {"method": "GET", "path": "/orders"}

    def reads():
        return sum(request.path == "/api/orders" for request in service.got)

    with Service(Judge) as judge, lab_services.forwarded(lab, classifier.PORT, judge.url):
        judge.answer = 200, b'{"tier": "low"}'
        assert (tell(agent, "/call", **read)["status"], actions(agent)) == (200, [])
        wanted = {"instance": agent.name, "path": "/orders", "tier": "low"}
        assert judge.got[0].items() >= wanted.items()
        assert judge.got[0]["authorization"] == f"Bearer {classifier.TOKEN}"

        judge.answer = 200, b'{"tier": "medium"}'
        assert tell(agent, "/call", **read)["status"] == 200
        (raised,) = actions(agent)
        assert raised.tier == "medium"
        assert [saved.id for saved in agent.checkpoints()] == [raised.checkpoint]

    # The classifier is gone. The call waits for a person, and its agent may sleep meanwhile.
    tell(agent, "/begin", name="read", **read)
    held = awaiting(agent)
    agent.sleep()
    assert (held.tier, reads()) == ("critical", 2)
    decide(host, held)
    assert (answer(agent, "read")["status"], reads()) == (200, 3)
    causes = [event.detail for event in agent.events("call")]
    assert any("critical, because the classifier is out of reach" in cause for cause in causes)
