"""One intended effect happens once, and distinct effects never merge."""

import subprocess

import msgspec
import pytest

from fleetspec.policy import intents
from fleetspec.scheduler.actions import pipeline
from tests.support import frameworks
from tests.support.waiting import eventually

STRIPE = """
import sys, stripe
stripe.api_base = sys.argv[1]
client = stripe.StripeClient("any", base_addresses={"api": sys.argv[1]}, max_network_retries=2)
for key in ("order-7", "order-7", None):
    options = {"idempotency_key": key} if key else {}
    print(client.v1.refunds.create({"charge": "ch_1", "amount": 5}, options)["number"])
"""


def post(headers, path="/billing/quotes/1", amount=5):
    return "POST", path, {"amount": amount}, {"Content-Type": "application/json", **headers}


def keys(gate):
    return [got.headers["Idempotency-Key"] for got in gate.service.effects("")]


def allow(gate, path):
    policy = gate.spec["risk_policies"]["support"]
    policy["rules"] = [{"path": path, "tier": "medium"}, *policy["rules"]]
    gate.apply()


def test_stripes_sdk_retries_under_one_key(gate):
    allow(gate, "/v1/refunds")
    gate.service.failures = 1
    command = [frameworks.python(), "-c", STRIPE, f"{gate.url}/billing"]
    environment = {"PYTHONPATH": str(frameworks.packages("stripe"))}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    failed, retried, other = keys(gate)
    assert failed == retried != other
    assert done.stdout.split() == ["2", "2", "3"]


def test_a_retry_of_an_approved_action_is_answered_from_the_record(gate):
    request = post({"Idempotency-Key": "order-7"}, "/billing/refunds")
    first = gate.begin(*request)
    shown = gate.command("show", gate.awaiting().id).stdout
    gate.decide("approve")
    assert first.result(30) == gate.begin(*request).result(10)
    (key,) = keys(gate)
    assert f"idempotency key: {key}" in shown


def test_a_retry_waits_for_the_attempt_that_is_being_sent(gate):
    request = post({"Idempotency-Key": "order-7"}, "/billing/quotes/slow")
    first = gate.begin(*request)
    eventually(lambda: gate.service.got)
    second = gate.begin(*request)
    eventually(lambda: len(gate.actions()) == 2)
    gate.service.go_on.set()
    assert first.result(30) == second.result(30)
    assert len(keys(gate)) == 1


def test_a_key_is_the_same_only_for_one_clients_key_in_one_instance(gate):
    for key, amount in (("order-7", 5), ("order-7", 6), ("order-8", 5)):
        gate.ask(*post({"Idempotency-Key": key}, amount=amount))
    first, changed, other = keys(gate)
    assert first == changed != other
    service = gate.instance.agent.config.services["billing"]
    headers = [("idempotency-key", "order-7")]
    assert intents.idempotency_key(gate.instance.row.id, "billing", service, headers) == first
    assert intents.idempotency_key("another", "billing", service, headers) != first


def test_a_new_random_key_after_a_restore_sends_nothing_even_if_retried(gate):
    with gate.undoing():
        first = gate.ask(*post({"Idempotency-Key": "random-1"}))
    for _ in range(2):
        assert gate.ask(*post({"Idempotency-Key": "random-2"})) == first


def upload(boundary, content):
    part = f'Content-Disposition: form-data; name="file"\r\n\r\n{content}'
    body = f"--{boundary}\r\n{part}\r\n--{boundary}--\r\n".encode()
    headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
    return "POST", "/billing/files", body, headers


def test_a_multipart_body_is_compared_by_its_parts(gate):
    allow(gate, "/files")
    with gate.undoing():
        first = gate.ask(*upload("Aa", "one"))
    assert gate.ask(*upload("Bb", "two")) != first
    assert gate.ask(*upload("Cc", "one")) == first


@pytest.mark.parametrize(
    ("header", "sent"),
    [
        *((name, 2) for name in ("Stripe-Account", "If-Match", "X-Update-Mode")),
        *((name, 1) for name in ("traceparent", "X-Stainless-Retry-Count", "X-Amz-Date")),
    ],
)
def test_headers_count_unless_they_change_with_each_attempt(gate, header, sent):
    with gate.undoing():
        gate.ask(*post({header: "1"}))
    gate.ask(*post({header: "2"}))
    assert len(keys(gate)) == sent


def test_a_row_that_has_no_digest_of_its_headers_is_still_recalled(gate):
    with gate.undoing():
        first = gate.ask(*post({"Stripe-Account": "1"}))
    (action,) = gate.actions()
    gate.scheduler.do(gate.host.ledger.change(action.id, ["done"], headers_digest=None))
    assert gate.ask(*post({"Stripe-Account": "1"})) == first


def test_an_action_stays_approvable_when_an_upgrade_reads_its_call_better(gate, monkeypatch):
    read, release = intents.of_request, pipeline.release

    def as_before(*request):
        return msgspec.structs.replace(read(*request), unreadable="an earlier doubt")

    def upgraded(host, errand, action, intent):
        return release(host, errand, action, msgspec.structs.replace(intent, unreadable=None))

    monkeypatch.setattr(intents, "of_request", as_before)
    monkeypatch.setattr(pipeline, "release", upgraded)
    reply = gate.begin(*post({}, "/billing/refunds"))
    gate.decide("approve")
    assert reply.result(30)[0] == 200
