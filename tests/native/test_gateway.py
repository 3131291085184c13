"""What reaches a service through the gateway, and what comes back."""

import asyncio
import json

import pytest
from mcp import Client

from fleetspec.contract import control
from tests.support import gateway
from tests.support.services import CREDENTIAL, TOKENS_EACH_CALL, script
from tests.support.tls import Authority
from tests.support.tools import Crm
from tests.support.waiting import eventually

SMALL = {"amount": 5}


def test_the_host_adds_the_credential_and_the_guest_never_sees_it(gate):
    headers = {"Authorization": "Bearer mine", "X-HTTP-Method-Override": "DELETE", "X-Own": "1"}
    reply = gate.open("GET", "/billing/orders?page=2", None, headers).getresponse()
    assert (reply.status, reply.headers["Set-Cookie"]) == (200, None)
    assert set(json.load(reply)["authorization"]) == {"*"}
    (got,) = gate.service.got
    assert (got.path, got.headers["X-Own"]) == ("/api/orders?page=2", "1")
    assert got.headers.get_all("Authorization") == [f"Bearer {CREDENTIAL}"]
    assert "X-HTTP-Method-Override" not in got.headers
    assert gate.actions() == []
    (event,) = gate.scheduler.call(control.AUDIT, tier="low")
    assert (event.detail, event.actor) == ("billing GET /orders", "agent")


def test_a_stream_is_passed_on_as_it_comes_and_goes_on_after_a_reset(gate):
    reply = gate.open("GET", "/billing/stream").getresponse()
    assert reply.readline() == b"data: one\n"
    gate.scheduler.do(gate.reset())
    gate.service.go_on.set()
    assert reply.read() == b"\ndata: two\n\n"
    assert len(gate.service.got) == 1


def test_a_call_that_is_asked_again_after_a_reset_is_sent_once_with_its_key(gate):
    reply = gate.begin("POST", "/billing/quotes/slow", SMALL)
    eventually(lambda: gate.service.got)
    gate.scheduler.do(gate.reset())
    gate.service.go_on.set()
    assert reply.result(30)[1]["number"] == 1
    (action,), (got,) = gate.actions(), gate.service.got
    assert (action.tier, action.state) == ("medium", "done")
    assert got.headers["Idempotency-Key"] == action.id


@pytest.mark.parametrize(
    ("target", "body"),
    [
        ("/billing/quotes/../refunds", b'{"amount": 5}'),
        ("/billing/quotes/%2e%2e/refunds", b'{"amount": 5}'),
        ("/billing/quotes/1", b'{"amount": 5, "amount": 5000}'),
        ("/billing/quotes/1", b'{"amount": 5, "\\u0041mount": 5000}'),
        ("/billing/quotes/1?amount=5000", b'{"amount": 5}'),
        ("/billing/quotes/1", b'{"amount": 5'),
    ],
)
def test_another_spelling_or_an_unreadable_body_waits_for_a_person(gate, target, body):
    gate.begin("POST", target, body)
    assert gate.awaiting().tier == "critical"
    assert gate.service.effects("") == []


def test_what_cannot_be_sent_is_refused_with_its_cause(gate):
    asked = {
        "leads out of": ("GET", "/billing/../v1/models"),
        "has no service 'payroll'": ("GET", "/payroll/"),
        "up to 8 MiB": ("POST", "/billing/x", b" " * (8 * 2**20 + 1)),
        "crm is out of reach": ("DELETE", "/crm"),
    }
    for cause, request in asked.items():
        status, answer = gate.ask(*request)
        assert status >= 400 and cause in answer["error"]["message"]
    assert gate.service.got == []


def test_an_action_whose_checkpoint_fails_does_not_run(gate):
    gate.force(state="new")  # so it has nothing to save
    status, answer = gate.ask("POST", "/billing/deploy")
    assert status == 424 and "it could not be saved first" in answer["error"]["message"]
    assert ([a.state for a in gate.actions()], gate.service.got) == (["failed"], [])


def test_an_unknown_outcome_blocks_its_repeat_until_it_is_resolved(gate):
    request = ("POST", "/billing/quotes/drop", SMALL)
    assert gate.ask(*request)[1]["error"]["type"] == "unknown_outcome"
    assert "an operator must resolve" in gate.ask(*request)[1]["error"]["message"]
    (unknown,) = gate.actions("unknown")
    assert len(gate.service.effects("")) == 1
    assert [a["id"] for a in gate.ask("GET", "/-/undone")[1]["actions"]] == [unknown.id]
    gate.scheduler.call(control.RESOLVE, id=unknown.id, happened=False)
    gate.ask(*request)
    assert len(gate.service.effects("")) == 2


def test_what_a_restore_made_it_forget_is_answered_from_the_record_once(gate):
    with gate.undoing():
        first = gate.ask("POST", "/billing/quotes/1", b'{"amount": 5, "for": "a"}')
    (undone,) = gate.ask("GET", "/-/undone")[1]["actions"]
    assert (undone["what"], undone["state"]) == ("billing POST /quotes/1", "done")
    assert gate.ask("POST", "/billing//quotes/1", b'{"for":"a","amount":5.0}') == first
    assert len(gate.service.effects("")) == 1
    assert gate.ask("POST", "/billing/quotes/1", {"amount": 5, "for": "a"})[1]["number"] == 2


def test_model_tokens_are_counted_and_the_days_budget_is_enforced(gate):
    gate.spec["tenants"]["sales"]["budget"]["model_tokens_per_day"] = 2 * TOKENS_EACH_CALL
    gate.apply()
    request = (
        "POST",
        "/model/chat/completions",
        {"messages": [{"role": "user", "content": script()}]},
    )
    assert [gate.ask(*request)[0] for _ in range(3)] == [200, 200, 429]
    assert len(gate.service.got) == 2


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_an_mcp_client_goes_on_after_its_server_has_restarted(tmp_path, mode):
    """modelcontextprotocol/python-sdk 3556"""

    async def converse(site, restart):
        async with Client(f"{site.url}/crm", mode=mode) as client:
            first = await client.call_tool("search", {"name": "before"})
            await asyncio.to_thread(restart)
            second = await client.call_tool("search", {"name": "after"})
            return [result.content[0].text for result in (first, second)]

    with (
        Crm().running() as old,
        Crm().running() as new,
        gateway.running(tmp_path, mcp_url=old.url) as site,
    ):

        def restart():
            site.spec["services"]["crm"]["url"] = new.url  # which knows no session of the old
            site.apply()

        assert asyncio.run(converse(site, restart)) == ["before", "after"]
        assert site.actions("pending") == []


def test_a_service_gets_nothing_until_the_host_trusts_its_certificate(gate, tmp_path, monkeypatch):
    authority, billing = Authority(tmp_path), gate.spec["services"]["billing"]
    with authority.fronting(billing["url"]) as billing["url"]:
        gate.apply()
        _, answer = gate.ask("POST", "/billing/quotes/1", SMALL)
        assert "does not trust its certificate" in answer["error"]["message"]
        assert (gate.service.got, gate.actions("unknown")) == ([], [])
        authority.install(monkeypatch)
        assert gate.ask("POST", "/billing/quotes/1", SMALL)[0] == 200
        assert len(gate.service.got) == 1
