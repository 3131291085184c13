"""`explain`, and a fleet's `tests`."""

import json

import pytest

from tests.support.specs import document, run, write

APPROVERS = {"finance": {"members": {"lead": {"public_key": "ssh-ed25519 AAAAlead"}}}}
RULES = [
    {"service": "billing", "method": "GET", "tier": "low"},
    {"path": "/refunds", "when": {"amount": {"min": 100}}, "tier": "high"},
    {"path": "/refunds", "tier": "medium"},
    {"tool": "search", "tier": "low"},
]
TIERS = {"low": {}, "medium": {}, "high": {"checkpoint": "vm"}}


def fleet(classifier=None, **sections):
    egress = ["*.example:443", "10.0.0.0/7:22", "db.internal:5432"]
    tiers = TIERS | {"critical": {"approval": {"by": "finance"}}}
    return document(
        {"clerk": {"services": ["billing", "crm"], "risk": "support", "egress": egress}},
        tenant={"approvers": APPROVERS},
        services={
            "billing": {"url": "https://billing.example"},
            "crm": {"kind": "mcp", "url": "https://crm.example/mcp"},
        },
        risk_policies={"support": {"tiers": tiers, "rules": RULES, "classifier": classifier}},
        **sections,
    )


@pytest.fixture
def explain(tmp_path):
    return lambda *words: run("explain", "sales/clerk", *words, "-f", write(tmp_path, fleet()))


@pytest.mark.parametrize(
    ("words", "tier", "rule", "reason"),
    [
        ("--service billing --path /orders", "low", 1, "fleet.yaml:"),
        ("--service billing --path /refunds -d amount=5", "medium", 3, "rule 3 of `support`"),
        ('--service billing --path /refunds -d {"amount":500}', "high", 2, "matches"),
        ("--service billing --path /refunds -X post", "high", 2, "may match"),
        ("--service billing --path /other -X DELETE", "critical", None, "the default is"),
        ("--service billing --path /refunds -d {broken", "critical", None, "is not JSON"),
        ("--service crm --tool search", "low", 4, "rule 4"),
        ("--tool send_email", "critical", None, "no rule certainly matches"),
    ],
)
def test_a_call_gets_its_tier_and_the_rule_that_gives_it(explain, words, tier, rule, reason):
    said = json.loads(explain(*words.split(), "--json").stdout)
    assert (said["tier"], said["rule"]) == (tier, rule)
    assert reason in explain(*words.split()).stdout


@pytest.mark.parametrize(
    ("destination", "said"),
    [
        ("docs.example:443", "allowed\n  its `egress` has *.example:443"),
        ("DB.internal:5432", "allowed"),
        ("11.1.2.3:22", "allowed"),
        ("docs.example:80", "denied\n  no rule"),
        ("billing.example:443", "denied\n  *.example:443 covers it, but one of its `services`"),
        ("10.1.2.3:22", "denied\n  10.0.0.0/7:22 covers it, but a wide rule opens no private"),
        ("alpha.example:443", "denied"),
        ("127.0.0.1:22", "denied\n  it is the host itself"),
    ],
)
def test_a_destination_is_allowed_or_denied_with_the_reason(explain, destination, said):
    assert explain("--egress", destination).stdout.startswith(said)


@pytest.mark.parametrize(
    "words",
    [
        "",
        "--service bill",
        "--service billing -X FETCH",
        "--egress *.a:1",
        "--service billing --tool x",
    ],
)
def test_a_bad_question_is_a_usage_error(explain, words):
    done = explain(*words.split())
    assert (done.returncode, done.stdout) == (2, "") and done.stderr


def test_validate_names_each_test_that_breaks(tmp_path):
    refund = {"service": "billing", "path": "/refunds", "body": {"amount": 5000}}
    tests = {
        "holds": {"agent": "sales/clerk", "call": refund, "tier": "high"},
        "refund": {"agent": "sales/clerk", "call": refund, "tier": "critical"},
        "paste": {"agent": "sales/clerk", "egress": "paste.example:443", "allowed": False},
        "nobody": {"agent": "sales/clark", "egress": "paste.example:443", "allowed": False},
    }
    done = run("validate", "-f", write(tmp_path, fleet(tests=tests)))
    refund, paste, nobody = done.stderr.splitlines()
    assert done.returncode == 2
    assert "the test `refund` expects critical, but gets high: rule 2" in refund
    assert "expects denied, but gets allowed: its `egress` has *.example:443" in paste
    assert "did you mean `sales/clerk`" in nobody
    assert run("explain", "sales/clerk", "--tool", "search", "-f", tmp_path).returncode == 0


def test_diff_flags_a_removed_test_and_a_removed_classifier(tmp_path):
    test = {"agent": "sales/clerk", "egress": "paste.example:80", "allowed": False}
    before = fleet({"url": "https://judge.example"}, tests={"paste": test})
    old, new = write(tmp_path / "old", before), write(tmp_path / "new", fleet())
    said = run("diff", "-f", new, "--against", old).stdout
    assert "the test paste is removed" in said and "its classifier is removed" in said
