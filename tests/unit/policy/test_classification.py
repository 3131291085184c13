"""A tier follows what the service will do, however the call is spelled."""

import json

import pytest

from fleetspec.contract.risk import TIERS, Condition, RiskPolicy, Rule, Tier
from fleetspec.policy import intents, risk
from fleetspec.render import services
from fleetspec.review import risk as planned
from fleetspec.spec.model import policies
from tests.support import specs
from tests.support.intents import APPROVERS, intent

FORM = [("Content-Type", "application/x-www-form-urlencoded")]
LOW, LARGE = Rule(tier="low"), Condition(min=1000)


def tier(call, *rules):
    tiers = {name: Tier() for name in TIERS}
    return risk.classify(RiskPolicy(tiers=tiers, default="critical", rules=rules), call)


def guarded(call, name, condition=LARGE):
    return tier(call, Rule(when={name: condition}, tier="critical"), LOW)


def post(body, target="/refunds"):
    if isinstance(body, str):
        return intent("POST", target, body.encode(), FORM)
    return intent("POST", target, json.dumps(body).encode())


def mcp(**message):
    return intent("POST", "", json.dumps({"id": 1, **message}).encode(), kind="mcp")


@pytest.fixture(scope="module")
def standard():
    content = specs.document({"clerk": {"risk": "standard"}}, tenant={"approvers": APPROVERS})
    return services.policy(specs.clerk(content)).rules


def test_only_a_models_inference_and_reads_are_low(standard):
    low = [
        *("GET /models", "POST /chat/completions", "POST /v1/messages", "POST /responses"),
        *("POST /openai/deployments/a/embeddings", "POST /v1beta/models/g-2.5:generateContent"),
        *("POST /model/arn:a%2Fb/converse", "POST /v1/messages/count_tokens", "POST /api/chat"),
    ]
    other = ["DELETE /files/f1", "POST /fine_tuning/jobs", "POST /v1/threads/t/messages"]
    for expected, calls in (("low", low), ("critical", other)):
        for call in calls:
            assert tier(intent(*call.split(), kind="model"), *standard) == expected, call


def test_a_name_that_also_says_it_writes_is_not_a_read(standard):
    for name in ("search_replace", "get_or_create_user", "read_and_archive", "list_thenDelete"):
        assert tier(intents.of_tool(name, b"{}"), *standard) == "critical", name
    for name in ("get_updates", "get_post", "list_deleted_files", "search_settings"):
        assert tier(intents.of_tool(name, b"{}"), *standard) == "low", name
    assert (
        tier(intents.of_tool("search_replace", b"{}"), Rule(tool="*_replace", tier="low")) == "low"
    )


@pytest.mark.parametrize(
    ("glob", "path", "expected"),
    [
        ("/quotes/*", "/quotes/7", "medium"),
        ("/quotes/*", "/quotes/7/accept", "critical"),
        ("/quotes/*", "/quotes/7%2Faccept", "critical"),
        ("/quotes*", "/quotes", "medium"),
        ("/quotes*", "/quotes/7", "critical"),
        ("/quotes**", "/quotes", "medium"),
        ("/quotes**", "/quotes/7", "medium"),
        ("/quotes*", "/quotes/7/accept", "critical"),
        ("/quotes/**", "/quotes/7/accept", "medium"),
    ],
)
def test_a_star_lowers_the_tier_of_one_segment(glob, path, expected):
    assert tier(post({}, path), Rule(path=glob, tier="medium")) == expected
    assert tier(post({}, path), Rule(path=glob, tier="high"), LOW) == "high"


@pytest.mark.parametrize(
    ("key", "old", "new"), [("path", "/q/*", "/q/**"), ("tool", "search_*", "search_replace")]
)
def test_a_plan_flags_a_rule_that_lowers_what_a_star_left_out(key, old, new):
    before, after = (
        policies.RiskPolicy(tiers={}, rules=[{key: glob, "tier": "low"}]) for glob in (old, new)
    )
    assert list(planned.lowered(before, after))


@pytest.mark.parametrize(("amount", "expected"), [(5, "low"), (5000, "critical")])
def test_a_nested_argument_is_read_in_every_encoding(amount, expected):
    inner = {"amount": amount}
    for body in (
        *({"items": value} for value in (inner, [inner], {"0": inner}, json.dumps(inner))),
        *(f"{key}={amount}" for key in ("items[0][amount]", "items[][amount]", "items.0.amount")),
        f"items={json.dumps([inner])}",
    ):
        assert guarded(post(body), "items.amount") == expected, body


def test_every_usual_spelling_of_a_boolean_counts():
    true, false = Condition(equals="true"), Condition(equals="false")
    for query in ("force=1", "force=yes", "force=On", "force=t", "force"):
        assert guarded(post({}, f"/x?{query}"), "force", true) == "critical", query
    for query in ("force=0", "force=False", ""):
        assert guarded(post({}, f"/x?{query}"), "force", true) == "low", query
        assert guarded(post({}, f"/x?{query}"), "force", false) == "critical", query


def test_an_absent_number_is_a_doubt():
    for call in (post({}), post("charge=1"), post({"AMOUNT": 5}), post({}, "/x?amount=5")):
        assert guarded(call, "amount") == "critical", call
    assert guarded(post({"items": [{"amount": 5}, {}]}), "items.amount") == "critical"
    for call in (post({"amount": 5}), intent("GET", "/x"), intent("POST", "/x?amount=5")):
        assert guarded(call, "amount") == "low", call


@pytest.mark.parametrize(("amount", "expected"), [(5, "low"), (5000, "critical")])
def test_an_answer_to_a_tools_question_is_classified_with_the_tool(amount, expected):
    answer = {"action": "accept", "content": {"amount": amount}}
    params = {"name": "refund", "arguments": {"amount": 1}, "inputResponses": {"q": answer}}
    raising = (Rule(tool="refund", when={"amount": LARGE}, tier="critical"), LOW)
    lowering = (Rule(tool="refund", when={"amount": Condition(max=50)}, tier="low"),)
    for rules in (raising, lowering):
        assert tier(mcp(method="tools/call", params=params), *rules) == expected
        assert tier(mcp(result=answer), *rules) == expected
        assert tier(mcp(result={"action": "decline"}), *rules) == "low"
    unanswered = mcp(method="tools/call", params=params | {"inputResponses": {}})
    answered = mcp(method="tools/call", params=params)
    assert intents.fingerprint(unanswered) != intents.fingerprint(answered)
    careful = RiskPolicy(tiers={"critical": Tier(checkpoint="vm")}, default="critical")
    assert risk.precautions(careful, mcp(result=answer), "critical").checkpoint == "vm"


def test_a_call_is_low_if_every_reading_of_it_is(standard):
    for target in ("/projects/group%2Fapp", "/questions?tagged=a;b", "/wiki/Acme_Inc."):
        assert tier(intent("GET", target), *standard) == "low", target
    for target in ("/x?a=1;_method=DELETE", "/x%3F_method=DELETE", "/x%250d%250a"):
        assert tier(intent("GET", target), *standard) == "critical", target
    assert guarded(post("amount=5&a=1;amount=5000"), "amount") == "critical"
    small = Rule(when={"amount": Condition(max=50)}, tier="low")
    assert tier(post("a=1;amount=5"), small) == "critical"


def test_a_method_field_is_an_override_only_if_it_could_be_one():
    rule = Rule(path="/quotes", tier="low")
    assert tier(post({"method": "card"}, "/quotes"), rule) == "low"
    for body in ({"method": "delete"}, {"_method": "x"}, "_METHOD=PURGE", ".method=PUT"):
        assert tier(post(body, "/quotes"), rule) == "critical", body


def test_mcps_own_reads_are_low():
    for method in ("tasks/get", "tasks/list", "tasks/result", "completion/complete"):
        assert tier(mcp(method=method)) == "low"
    assert tier(mcp(method="tasks/cancel")) == "critical"


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ([{"path": "refunds"}], "begin it with `/`"),
        ([{"path": "/refunds/{id}"}], "write `*`"),
        ([{"path": "/refunds/:id"}], "write `*`"),
        ([{"path": "/refunds?force=1"}], "under `when`"),
        ([{"path": "/a//b"}], "empty"),
        ([{"path": "/v1/refunds"}], "leave out `/v1`"),
        ([{"service": "billing", "tool": "refund"}], "`tool`"),
        ([{"service": "billing", "kind": "mcp"}], "`kind`"),
        ([{"service": "crm", "path": "/refunds/*"}], "`path`"),
        ([{"kind": "mcp", "path": "/mcp"}], "`path`"),
        ([{"tool": "refund", "path": "/refunds"}], "`path`"),
        ([{"tool": "tasks/get"}], "always free"),
        ([{"kind": "guest", "method": "POST"}], "`method`"),
        ([{"when": {"n": {"min": 2, "max": 1}}}], "`min`"),
        ([{"path": "/a/*"}, {"path": "/a/b"}], "move it above"),
    ],
)
def test_a_rule_that_can_never_match_is_refused(rules, cause):
    policy = {"tiers": {"low": {}}, "default": "low", "rules": [r | {"tier": "low"} for r in rules]}
    content = specs.document(
        {"clerk": {}},
        services={
            "billing": {"kind": "http", "url": "https://billing.example/v1"},
            "crm": {"kind": "mcp", "url": "https://crm.example/v1"},
        },
        risk_policies={"own": policy},
    )
    ((_, message),) = specs.problems(content)
    assert "can never match" in message and cause in message
