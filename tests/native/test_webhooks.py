"""Approvals and alerts reach a webhook in its format, however long it is down."""

import asyncio
from http.server import BaseHTTPRequestHandler

import pytest

from fleetspec.contract import control
from fleetspec.policy.webhooks import Message
from fleetspec.scheduler.actions import announcements, monitor
from fleetspec.scheduler.system.webhook import Webhook
from tests.native.bare_scheduler import Scheduler
from tests.support import gateway
from tests.support.services import Service
from tests.support.waiting import eventually

REFUND = ("POST", "/billing/refunds", {"amount": 900})
ALWAYS = 10**6


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(announcements, "_FIRST_PAUSE", 0.01)
    monkeypatch.setattr(announcements, "_LONGEST_PAUSE", 0.01)


def unannounced(scheduler):
    return [text for text in scheduler.call(control.STATUS).problems if "announced" in text]


def notify(gate):
    return gate.spec["tenants"]["sales"]["approvers"]["finance"]["notify"]


def test_an_announcement_is_retried_and_shown_until_it_arrives(gate, quick):
    gate.service.failures = ALWAYS
    gate.begin(*REFUND)
    eventually(lambda: len(gate.service.bodies("/hook")) > 10)
    (problem,) = unannounced(gate.scheduler)
    assert "sales/finance: 1 (status 503)" in problem
    gate.service.failures = 0
    eventually(lambda: gate.awaiting().announced)
    assert unannounced(gate.scheduler) == []
    trail = gate.scheduler.call(control.AUDIT, action="announce")
    assert [event.detail.split(": ")[1] for event in trail] == ["status 503", "delivered"]
    gate.decide("reject")


def test_a_decision_ends_the_retries(gate, quick):
    gate.service.failures = ALWAYS
    gate.begin(*REFUND)
    eventually(lambda: unannounced(gate.scheduler))
    gate.decide("reject")
    assert unannounced(gate.scheduler) == []
    eventually(lambda: not gate.host.alerts.unannounced)


def test_an_apply_mends_the_url_for_a_pending_action(gate, quick):
    gate.secrets["HOOK"] = f"{gate.service.url}/drop"
    gate.apply()
    gate.begin(*REFUND)
    eventually(lambda: unannounced(gate.scheduler))
    gate.secrets["HOOK"] = f"{gate.service.url}/hook"
    gate.apply()
    eventually(lambda: gate.awaiting().announced)
    gate.decide("reject")


def test_the_next_scheduler_announces_what_the_last_could_not(tmp_path):
    async def mind(host):
        return host.tasks.spawn(monitor.run(host))

    async def stop(task):
        task.cancel()

    with gateway.running(tmp_path) as gate:
        gate.service.failures = ALWAYS
        caller = gate.open(*REFUND)
        action = gate.awaiting()
        eventually(lambda: unannounced(gate.scheduler))
    caller.close()
    with Service() as service:
        (hook,) = (tmp_path / "release").glob("secrets/**/webhook")
        hook.write_text(f"{service.url}/hook")
        scheduler = Scheduler(tmp_path / "release")
        task = scheduler.do(mind(scheduler.host))
        eventually(lambda: scheduler.host.ledger.open[action.id].announced)
        scheduler.do(stop(task))
        scheduler.close()
    assert [body["id"] for body in service.bodies("/hook")] == [action.id]


@pytest.mark.parametrize(
    ("kind", "path", "key"),
    [
        ("slack", "/hook", "text"),
        ("teams", "/hook", "attachments"),
        ("discord", "/hook?wait=true", "content"),
        ("pagerduty", "/hook", "payload"),
    ],
)
def test_approvals_and_alerts_use_the_chosen_format(gate, kind, path, key):
    notify(gate)["format"] = kind
    if kind == "pagerduty":
        notify(gate)["routing_key"], gate.secrets["ROUTE"] = {"env": "ROUTE"}, "r" * 32
    gate.spec["alerts"] = notify(gate)
    gate.apply()
    gate.scheduler.do(gate.host.alerts.send(gate.host.release, "damage found", "-", "a disk"))
    gate.begin(*REFUND)
    eventually(lambda: gate.awaiting().announced)
    alert, approval = gate.service.bodies(path)
    assert "shop/alpha: damage found: a disk" in str(alert[key])
    assert f"fleetspec action show {gate.awaiting().id}" in str(approval[key])
    if kind == "pagerduty":
        assert alert["routing_key"] == approval["routing_key"] == "r" * 32
        assert [each[key]["severity"] for each in (alert, approval)] == ["error", "warning"]
    gate.decide("reject")


def test_a_redirect_to_a_login_page_is_no_delivery():
    class Redirecting(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200 if self.path == "/login" else 302)
            self.send_header("Location", "/login")
            self.end_headers()

        do_POST = do_GET

    with Service() as service:
        service.RequestHandlerClass = Redirecting
        failure = asyncio.run(Webhook(f"{service.url}/hook").post(Message("text", "shop/alpha")))
    assert failure == "a redirect dropped the message"
