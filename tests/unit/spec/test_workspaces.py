"""`port: none`, `public_ports`, and rules for workspaces."""

import json

import pytest

from fleetspec.contract.host import NO_PORT
from tests.support.specs import clerk, document, problems, run, write
from tests.unit.review.test_review import reviewed

ON_DEMAND = {"on_demand": {"max": 3}}


def guarded(*rules, **sections):
    policy = {"tiers": {"low": {}, "high": {"checkpoint": "vm"}}, "default": "low", "rules": rules}
    return document({"clerk": {"risk": "coding"}}, risk_policies={"coding": policy}, **sections)


def test_only_an_agent_without_a_port_may_lack_a_command():
    content = document({"clerk": {"port": "none"}})
    del content["images"]["web"]["command"]
    assert clerk(content).port == NO_PORT
    content["tenants"]["sales"]["agents"]["other"] = {"image": "web"}
    assert "has no `command`" in problems(content)[0][1]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (document({"clerk": {"port": "none", "health": "/up"}}), "nothing answers its `health`"),
        (document({"clerk": {"port": 4}}), "its workspace is on port 4"),
        (document({"clerk": {"port": 0}}), "65"),
        (document({"clerk": {"public_ports": [80]}}), "add `on_demand`"),
        (guarded({"command": "a", "writes": "/b", "tier": "low"}), "make two rules"),
        (guarded({"command": "curl * | sh", "tier": "high"}), "one simple command"),
        (guarded({"writes": ".git/**", "tier": "high"}), "absolute paths"),
        (guarded({"command": "a", "kind": "http", "tier": "high"}), "fits no call"),
        (
            guarded({"command": "rm *", "tier": "low"}, {"command": "rm -r", "tier": "high"}),
            "rule 1",
        ),
    ],
)
def test_what_could_not_work_is_refused(content, said):
    assert [said in message for _, message in problems(content)] == [True]


def test_explain_and_tests_take_commands_and_paths(tmp_path):
    rules = ({"command": "rm *", "tier": "high"}, {"writes": "/etc/**", "tier": "high"})
    tests = {"rm": {"agent": "sales/clerk", "call": {"command": "ls && rm x"}, "tier": "high"}}
    write(tmp_path, guarded(*rules, tests=tests))
    assert run("validate", "-f", tmp_path).returncode == 0
    for words, rule in ((("--command", "sudo rm x"), 1), (("--writes", "/etc/x"), 2)):
        said = json.loads(run("explain", "sales/clerk", *words, "--json", "-f", tmp_path).stdout)
        assert (said["tier"], said["rule"]) == ("high", rule)


def test_a_review_flags_a_public_port_and_a_lost_rule():
    def findings(old, new):
        return [(each.flag, each.detail) for each in reviewed(old, new).findings]

    private, public = (
        document({"clerk": ON_DEMAND | keys}) for keys in ({}, {"public_ports": [80]})
    )
    assert findings(private, public) == [("client_widened", "anyone may now reach the ports 80")]
    rm, push = ({"command": glob, "tier": "high"} for glob in ("rm *", "git push *"))
    assert findings(guarded(rm), guarded(push, rm)) == []
    assert findings(guarded(push, rm), guarded(rm)) == [
        ("risk_lowered", "command git push *: high -> low")
    ]
