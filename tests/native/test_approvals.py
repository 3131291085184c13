"""Approvers with no shell account: by their SSH key, and in a real browser by their token."""

import json
import ssl
import time
import urllib.error
import urllib.request

import msgspec
import pytest
from playwright.sync_api import expect

from fleetspec import spec
from fleetspec.client import approver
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


def test_the_page_shows_arguments_as_text_and_decides(gate):
    hostile = '{"note": "<img src=x onerror=alert(1)>\u202e"}'
    wanted = gate.begin(*REFUND)
    gate.awaiting()
    unwanted = gate.begin("POST", "/billing/refunds", hostile.encode())
    eventually(lambda: len(gate.actions("pending")) == 2)
    with browser.page(ignore_https_errors=True) as page:
        expect.set_options(timeout=30_000)
        page.goto(f"https://127.0.0.1:{gate.port}/approvals")
        for token, said in (("wrong", "not the token"), (approvers.TOKEN, "on this host: 2")):
            page.get_by_label("Your token").fill(token)
            page.get_by_role("button", name="Sign in").click()
            expect(page.get_by_role("status")).to_contain_text(said)
        first, second = page.locator("article").all()
        expect(first).to_contain_text('{"amount": 900}')
        expect(second).to_contain_text("<img src=x onerror=alert(1)>\\u{202e}")
        assert page.locator("img").count() == 0
        page.screenshot(path=gate.root / "page.png", full_page=True)
        first.get_by_role("button", name="Approve").click()
        second.get_by_label("Reason").fill("no order")
        second.get_by_role("button", name="Reject").click()
        expect(second.get_by_role("button", name="Rejected")).to_be_disabled()
    assert (wanted.result(30)[0], unwanted.result(30)[0]) == (200, 403)
    assert [effect.body for effect in gate.service.effects()] == [b'{"amount": 900}']


def test_the_page_says_so_when_a_balancer_sends_it_to_another_host(gate):
    def elsewhere(route):
        """To another host, the action's id is as unknown as this one."""
        statement = route.request.post_data_json
        route.continue_(post_data=statement | ({"id": "0" * 16} if "id" in statement else {}))

    gate.begin(*REFUND)
    gate.awaiting()
    with browser.page(ignore_https_errors=True) as page:
        expect.set_options(timeout=30_000)
        page.goto(f"https://127.0.0.1:{gate.port}/approvals")
        page.get_by_label("Your token").fill(approvers.TOKEN)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_role("status")).to_contain_text("on this host: 1")
        page.route("**/v1/approvals", elsewhere)
        page.get_by_role("button", name="Reject").click()
        expect(page.get_by_role("status")).to_contain_text("nothing was decided")
        expect(page.get_by_role("button", name="Reject", exact=True)).to_be_enabled()
        page.locator("#refresh").click()
        expect(page.get_by_role("status")).to_contain_text("More than one host")
    assert len(gate.actions("pending")) == 1


def test_a_decision_on_an_action_that_is_not_here_is_an_error(gate):
    fleet = spec.load(gate.root)
    statement = Statement(id="0" * 16, decision="reject", seen="pending:other")
    signed = approver.Signer(fleet, gate.key).sign("alpha", statement)
    with pytest.raises(HostError, match="nothing was decided"):
        approver.through_ingress(fleet, fleet.hosts["alpha"], signed, gate.ca)
