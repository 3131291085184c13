"""A risk policy's classifier, asked by the real gateway."""

import json
from http.server import BaseHTTPRequestHandler

import pytest

from fleetspec.contract import control
from tests.support.services import Service


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.got.append(asked | {"authorization": self.headers["Authorization"]})
        status, body = self.server.answer
        if status is None:
            self.server.go_on.wait(60)
            return
        self.send_response(status)
        self.send_header("Location", self.path)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def judge(gate):
    with Service(Judge) as server:
        gate.secrets["JUDGE"] = "planted-classifier-token"
        policy = gate.spec["risk_policies"]["support"]
        policy["classifier"] = {"url": server.url, "bearer": {"env": "JUDGE"}, "timeout": "2s"}
        del policy["tiers"]["high"]
        policy["rules"] = [rule for rule in policy["rules"] if rule["tier"] != "high"]
        gate.apply()
        yield server


def test_it_sees_the_call_and_raises_a_tier_but_never_lowers_one(gate, judge):
    judge.answer = 200, b'{"tier": "low"}'
    assert gate.ask("POST", "/billing/quotes/1?a=b", {"amount": 5})[0] == 200
    wanted = {"instance": "sales/clerk", "path": "/quotes/1", "query": "a=b", "tier": "medium"}
    wanted |= {"body": '{"amount": 5}', "authorization": "Bearer planted-classifier-token"}
    assert len(judge.got) == 1 and wanted.items() <= judge.got[0].items()
    assert gate.ask("GET", "/billing/orders")[0] == 200
    assert [action.tier for action in gate.actions()] == ["medium"]

    judge.answer = 200, b'{"tier": "high", "why": "the policy has no such tier"}'
    reply = gate.begin("GET", "/billing/orders")
    assert gate.awaiting().tier == "critical"
    assert sum(request.path == "/api/orders" for request in gate.service.got) == 1
    gate.decide("approve")
    assert reply.result(30)[0] == 200 and len(judge.got) == 3


def test_a_call_is_critical_however_the_classifier_fails(gate, judge):
    low = b'{"tier": "low"}'
    failures = {
        (500, low): "answered 500",
        (307, low): "answered 307",
        (200, b'{"tier": "none"}'): "named no tier",
        (200, low + b" " * 2**17): "too long",
        (None, b""): "did not answer within 2 s",
    }
    for judge.answer, cause in failures.items():
        reply = gate.begin("GET", "/billing/orders")
        gate.decide("reject")
        assert reply.result(30)[0] == 403
        events = gate.scheduler.call(control.AUDIT, tier="critical")
        assert any(cause in event.detail for event in events)
    assert not [request for request in gate.service.got if request.path != "/hook"]
