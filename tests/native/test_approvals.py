"""Approvers with no shell account: by their SSH key, and in a real browser by their token."""

import json
import ssl
import time
import urllib.error
import urllib.request
from unittest import mock

import msgspec
import pytest
from playwright.sync_api import expect

from fleetspec import spec
from fleetspec.client import approver, console
from fleetspec.contract import control
from fleetspec.contract.actions import Statement
from fleetspec.ssh.errors import HostError
from tests.support import approvers, browser, gateway
from tests.support.services import CREDENTIAL
from tests.support.waiting import eventually

REFUND = ("POST", "/billing/refunds", {"amount": 900})


def test_an_approver_is_told_sees_the_arguments_and_approves_once(gate):
    reply = gate.begin(*REFUND)
    action = gate.awaiting()
    eventually(lambda: gate.service.bodies("/hook"))
    (announced,) = gate.service.bodies("/hook")
    assert announced["id"] == action.id and "amount" not in json.dumps(announced)
    assert action.id in gate.command("list").stdout
    assert gate.service.effects() == []
    assert '  | {"amount": 900}' in gate.decide("approve", "--reason", "order 7")
    assert reply.result(30)[1]["number"] == 1
    again = gate.command("approve", action.id, "--yes")
    assert again.returncode == 1 and "is done already" in again.stderr
    trail = gate.scheduler.call(control.AUDIT, tier="critical", action="action")
    assert [(event.actor, event.detail.split(": ")[1]) for event in trail] == [
        ("agent", "pending"),
        ("approver:lead", "approved"),
        ("agent", "dispatching"),
        ("agent", "done"),
    ]


def test_a_retried_critical_call_goes_to_a_person_as_a_possible_repeat(gate):
    """crewAIInc/crewAI 5802"""
    first = gate.begin(*REFUND)
    gate.decide("approve")
    assert first.result(30)[0] == 200
    second = gate.begin(*REFUND)
    shown = gate.decide("reject", "--reason", "paid already")
    assert f"WARNING: a possible repeat of action {gate.actions()[0].id}" in shown
    status, answer = second.result(30)
    assert status == 403 and "paid already" in answer["error"]["message"]
    assert len(gate.service.effects()) == 1


def test_expiry_rejects(tmp_path):
    with gateway.running(tmp_path, within="1s") as site:
        status, answer = site.ask(*REFUND)
        assert status == 403 and "nobody decided in time" in answer["error"]["message"]
        assert site.command("approve", site.actions()[0].id, "--yes").returncode == 1
        assert site.service.effects() == []


def test_a_call_that_its_agent_gives_up_is_withdrawn(gate):
    connection = gate.open(*REFUND)
    action = gate.awaiting()
    connection.close()
    assert gate.awaiting("withdrawn").id == action.id


def test_nobody_else_can_approve_and_no_other_arguments_are_approved(gate, monkeypatch):
    gate.begin(*REFUND)
    action = gate.awaiting()
    (shown,) = gate.scheduler.call(control.ACTIONS, id=action.id)
    statement = Statement(id=action.id, decision="approve", seen=shown.seen)
    for token in (gateway.CLIENT_TOKEN, CREDENTIAL, ""):
        request = urllib.request.Request(
            f"https://127.0.0.1:{gate.port}/v1/approvals",
            msgspec.json.encode(statement),
            {"Authorization": f"Bearer {token}"},
        )
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(request, context=ssl.create_default_context(cafile=gate.ca))
    assert gate.ask("POST", "/-/approve", {"id": action.id})[0] == 400
    outsider = gate.command("approve", action.id, "--yes", key=gate.root / "outsider")
    assert outsider.returncode and "there is no action" in outsider.stderr

    fleet = spec.load(gate.root)
    sign, replace = approver.Signer(fleet, gate.key).sign, msgspec.structs.replace
    rejection = sign("alpha", replace(statement, decision="reject"))
    with monkeypatch.context() as patch:
        patch.setattr(approver, "time", type("Then", (), {"time": lambda: time.time() - 600}))
        stale = sign("alpha", statement)
    refused = {
        "not signed by": replace(sign("alpha", statement), signature=rejection.signature),
        "another fleet or host": sign("beta", statement),
        "last five minutes": stale,
        "not what you were shown": sign("alpha", replace(statement, seen="pending:other")),
    }
    for cause, signed in refused.items():
        with pytest.raises(HostError, match=cause):
            approver.through_ingress(fleet, fleet.hosts["alpha"], signed, gate.ca)
    assert (gate.actions(), gate.service.effects()) == (gate.actions("pending"), [])


def test_a_notifications_link_leads_a_phone_to_the_exact_arguments_and_a_decision(gate):
    hostile = '{"note": "<img src=x onerror=alert(1)>\u202e"}'
    wanted = gate.begin(*REFUND)
    eventually(lambda: gate.service.bodies("/hook"))
    (message,) = gate.service.bodies("/hook")
    assert message["text"].endswith(message["url"])
    with browser.page(ignore_https_errors=True, has_touch=True) as page:
        browser.sign_in(page, message["url"], "wrong")
        expect(page.get_by_role("alert")).to_contain_text("not the token")
        browser.check_widths(page, "sign-in")
        browser.sign_in(page, message["url"], approvers.TOKEN)
        expect(page.get_by_label("The exact arguments")).to_contain_text('{"amount": 900}')
        browser.check_widths(page, "approval")
        page.set_viewport_size(browser.PHONE)
        page.get_by_role("button", name="Approve").tap()
        assert wanted.result(30)[0] == 200

        page.get_by_role("link", name="All approvals").tap()
        expect(page.get_by_role("status")).to_have_text("Nothing waits for you on this host.")
        unwanted = gate.begin("POST", "/billing/refunds", hostile.encode())
        card = page.locator("article")
        expect(card).to_contain_text("<img src=x onerror=alert(1)>\\u{202e}")
        assert page.locator("img").count() == 0
        card.get_by_label("Reason").fill("no order")
        card.get_by_role("button", name="Reject").tap()
        expect(card.get_by_role("status")).to_have_text("Rejected.")
        expect(card.get_by_role("button", name="Approve")).to_be_disabled()
    assert "no order" in unwanted.result(30)[1]["error"]["message"]
    assert [effect.body for effect in gate.service.effects()] == [b'{"amount": 900}']


def test_the_console_over_ssh_signs_a_decision_with_the_operators_key(gate, monkeypatch):
    def connect(_):
        client = mock.MagicMock()
        client.channel().call = lambda call, request, timeout: gate.scheduler.call(
            call, **msgspec.structs.asdict(request)
        )
        return client

    monkeypatch.setattr(console, "HostClient", connect)
    monkeypatch.setattr(console, "Signer", lambda fleet, _: approver.Signer(fleet, gate.key))
    reply = gate.begin(*REFUND)
    with console.serving(spec.load(gate.root)) as server, browser.page() as page:
        page.goto(server.url)
        page.get_by_role("link", name="1 action to decide").click()
        expect(page.get_by_label("The exact arguments")).to_contain_text('{"amount": 900}')
        page.get_by_role("button", name="Approve").click()
        assert reply.result(30)[0] == 200
    assert gate.actions()[0].decided_by == "lead"


def test_the_console_says_so_when_a_balancer_sends_it_to_another_host(gate):
    def elsewhere(route):
        """To another host, the action's id is as unknown as this one."""
        statement = route.request.post_data_json
        route.continue_(post_data=statement | ({"id": "0" * 16} if "id" in statement else {}))

    gate.begin(*REFUND)
    gate.awaiting()
    with browser.page(ignore_https_errors=True) as page:
        browser.sign_in(page, f"https://127.0.0.1:{gate.port}/approvals", approvers.TOKEN)
        expect(page.get_by_text("for you on this host: 1")).to_be_visible()
        page.route("**/v1/approvals", elsewhere)
        page.get_by_role("button", name="Reject").click()
        expect(page.locator("article")).to_contain_text("nothing was decided")
        expect(page.get_by_role("button", name="Reject")).to_be_enabled()
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text("more than one host")
    assert len(gate.actions("pending")) == 1


def test_a_decision_on_an_action_that_is_not_here_is_an_error(gate):
    fleet = spec.load(gate.root)
    statement = Statement(id="0" * 16, decision="reject", seen="pending:other")
    signed = approver.Signer(fleet, gate.key).sign("alpha", statement)
    with pytest.raises(HostError, match="nothing was decided"):
        approver.through_ingress(fleet, fleet.hosts["alpha"], signed, gate.ca)
