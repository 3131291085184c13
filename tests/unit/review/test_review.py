"""What a change is said to do, and which changes are flagged."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetspec.cli.review_report import as_markdown, as_text
from fleetspec.contract.risk import TIERS
from fleetspec.review import risk
from fleetspec.review.comparison import Revision, review
from fleetspec.spec.model.policies import RiskPolicy
from tests.support.command import CHECKOUT
from tests.support.specs import ARTIFACTS, document, host, image_names, load

EVERYTHING = (CHECKOUT / "tests" / "support" / "everything.yaml").read_text()


def revision(content):
    fleet = load(content)
    return Revision(fleet, None, ARTIFACTS, image_names(fleet))


def reviewed(old, new):
    return review(revision(old), revision(new))


def edited(old, new):
    assert old in EVERYTHING
    return reviewed(EVERYTHING, EVERYTHING.replace(old, new, 1))


def test_an_equal_spec_changes_nothing():
    result = reviewed(EVERYTHING, EVERYTHING.replace("20GiB", "20480 Mi"))
    assert (result.changes, result.settings, result.waves, result.findings) == ([], [], [], [])
    assert as_text(result).startswith("museum: no changes")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({}, {"memory": "1GiB"}, ["restarted sales/clerk: memory 256MiB -> 1GiB"]),
        ({"env": {"A": "x"}}, {"env": {"A": "hunter2"}}, ["restarted sales/clerk: env A"]),
        ({}, {"suspend": "batch"}, ["updated sales/clerk: suspend: idle_after 30s -> 5m"]),
        (
            {"per_user": {"max": 5}},
            {"per_user": {"max": 5, "expire_after": "9d"}, "egress": ["a.test:443"]},
            [
                "updated sales/clerk: per_user: unused instances are erased after never -> 9d, "
                "egress +a.test:443"
            ],
        ),
        ({"count": 1}, {"count": 3}, ["added sales/clerk (2 instances)"]),
        ({"count": 3}, {"count": 2}, ["destroyed sales/clerk/3"]),
        ({}, {"count": 1}, ["renamed sales/clerk/1: from sales/clerk"]),
        (
            {"secrets": {"A": {"env": "X"}}},
            {"secrets": {"A": {"env": "Y"}}, "health": "/up"},
            ["updated sales/clerk: health, source of the secret A"],
        ),
    ],
)
def test_changes_to_an_agent(old, new, expected):
    result = reviewed(document({"clerk": old}), document({"clerk": new}))
    assert sorted(map(str, result.changes)) == sorted(expected)
    assert not result.failed


def test_a_rename_keeps_state_only_if_it_is_declared():
    declared = reviewed(document(), document({"teller": {"renamed_from": "clerk"}}))
    assert list(map(str, declared.changes)) == ["renamed sales/teller: from sales/clerk"]
    bare = reviewed(document(), document({"teller": {}}))
    assert {change.kind for change in bare.changes} == {"added", "destroyed"}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (document({"clerk": {"protect": True}}), document({}), "protected"),
        (document(), document({"clerk": {"disk": "1GiB"}}), "cannot shrink"),
        (document(), document(storage={"path": "/srv/a"}), "storage.path cannot change"),
        (document(), document(name="other"), "name cannot change"),
    ],
)
def test_what_hosts_cannot_take_fails_the_review(old, new, words):
    result = reviewed(old, new)
    assert result.failed
    assert words in result.findings[0].detail


def test_only_changed_hosts_are_in_the_waves():
    agents = {"clerk": {"count": 4}}
    result = reviewed(document(agents, ["p", "q"]), document(agents, ["a", "p", "q"]))
    assert list(map(str, result.changes)) == ["host added a"]
    assert [wave.hosts for wave in result.waves] == [("a",)]


def test_a_move_is_shown_as_the_loss_that_it_is():
    result = reviewed(document(hosts=["p"]), document(hosts=["q"]))
    assert "destroyed sales/clerk: starts blank on q" in map(str, result.changes)


def test_a_new_address_is_shown_though_no_file_changes():
    result = reviewed(document(), document(hosts={"alpha": host("other", ssh={"port": 23})}))
    assert (result.settings, result.waves) == (["host alpha: address, ssh.port"], [])


@pytest.mark.parametrize(
    ("old", "new", "flags"),
    [
        ("192.0.2.0/24:22", "192.0.0.0/16:22", {"egress_widened"}),
        ("192.0.2.0/24:22", "192.0.2.0/24:23", {"egress_widened"}),
        ("192.0.2.0/24:22", "0.0.0.0/0:22", {"egress_widened", "egress_open"}),
        ("192.0.2.0/24:22", "[2001:db8::1]:22", {"egress_widened"}),
        ("192.0.2.0/24:22", "192.0.2.9:22", set()),
        ("*.cdn.example", "a.cdn.example", set()),
        ("*.cdn.example", "evilcdn.example", {"egress_widened"}),
        ("llm.example", "other.example", {"egress_widened"}),
        ("DELETE, tier: critical", "DELETE, tier: medium", {"risk_lowered"}),
        ("      - {service: tickets, method: DELETE, tier: critical}\n", "", {"risk_lowered"}),
        ("    rules:", "    default: medium\n    rules:", {"risk_lowered"}),
        ("max: 20", "max: 21", {"risk_lowered"}),
        ("max: 20", "max: 19", set()),
        ("/prices/*", "/*", {"risk_lowered"}),
        ("/prices/*", "/prices/today", set()),
        ("llm, tier: low", "llm, tier: medium", set()),
        ("checkpoint: group", "checkpoint: vm", {"risk_lowered"}),
        ("max_changed_files: 9", "max_changed_files: 10", {"risk_lowered"}),
        ("consistency: application", "consistency: crash", {"consistency_weakened"}),
        ("tools: {type: mcp, service: tickets}", "tools: none", {"consistency_weakened"}),
        ("chat: big, ", "", {"consistency_weakened"}),
        ("    consistency_group: recall\n", "", {"consistency_weakened"}),
        ("within: 2h", "within: 1h", {"retention_shortened"}),
        ("within: 2h", "within: 3h", set()),
        ("daily: 3", "weekly: 3", {"retention_shortened"}),
        ("    snapshots: often\n", "", {"retention_shortened"}),
        ("snapshots: often", "snapshots: none", {"retention_shortened"}),
        ("expire_after: 30d", "expire_after: 7d", {"retention_shortened"}),
        ("suspend: nap", "suspend: nap\n        persist: [/data]", {"retention_shortened"}),
        ("protect: true", "protect: false", {"protection_removed"}),
        ("level: fail", "level: warn", {"review_weakened"}),
    ],
)
def test_flags(old, new, flags):
    assert {finding.flag for finding in edited(old, new).findings} == flags


RULES = st.fixed_dictionaries(
    {"tier": st.sampled_from(TIERS)},
    optional={
        "service": st.sampled_from("ab"),
        "path": st.sampled_from(["/*", "/x*", "/x", "/y"]),
        "when": st.sampled_from([{"n": {"max": "1"}}, {"n": {"min": "1"}}, {"n": {"min": "2"}}]),
    },
)
POLICIES = st.builds(
    lambda rules, default: RiskPolicy(tiers={}, rules=rules, default=default),
    st.lists(RULES, max_size=4),
    st.sampled_from(TIERS),
)


def tier_of(policy, service, path, number):
    for rule in policy.rules:
        test = rule.when.get("n")
        if (
            rule.service in (None, service)
            and (rule.path in (None, path) or (rule.path[-1] == "*" and rule.path[:-1] in path))
            and (not test or (test.min or 0) <= number <= (test.max or 9))
        ):
            return TIERS.index(rule.tier)
    return TIERS.index(policy.default)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(POLICIES, POLICIES)
def test_no_call_gets_a_lower_tier_unflagged(old, new):
    calls = itertools.product("abc", ["/x", "/xx", "/y", "/z"], [0, 1, 2])
    if any(tier_of(new, *call) < tier_of(old, *call) for call in calls):
        assert list(risk.lowered(old, new))
    assert not list(risk.lowered(old, old.model_copy(update={"rules": old.rules * 2})))


@pytest.mark.parametrize(
    ("rules", "levels"),
    [
        ({}, ["warn"]),
        ({"destroyed": {"level": "fail"}}, ["fail"]),
        ({"destroyed": {"level": "off"}}, []),
        ({"mine": {"flag": "restarted", "level": "fail", "over": 2}}, ["fail", "warn"]),
        ({"mine": {"flag": "restarted", "level": "fail", "over": 3}}, ["warn"]),
        ({"mine": {"flag": "restarted", "tenants": ["sales"]}}, ["warn", "warn"]),
    ],
)
def test_a_fleet_extends_and_overrides_the_rules(rules, levels):
    old = document({"clerk": {"count": 4}}, review=rules)
    new = document({"clerk": {"count": 3, "vcpus": 2}}, review=rules)
    assert [finding.level for finding in reviewed(old, new).findings] == levels


def test_markdown_keeps_users_text_as_text():
    rules = {"mine": {"flag": "restarted", "message": "<img src=x> [a](b) @team\n# ``x` _y_"}}
    result = reviewed(document(), document({"clerk": {"vcpus": 2}}, review=rules))
    expected = r"\<img src=x> \[a\](b) @&#8203;team \# \`\`x\` \_y\_"
    assert expected in as_markdown(result)


def test_markdown_fits_a_pull_request_comment():
    def fleet(name):
        agents = {f"{name}-with-a-long-name-{n}": {"disk": "64MiB"} for n in range(1500)}
        return document(agents)

    markdown = as_markdown(reviewed(fleet("old"), fleet("new")))
    assert len(markdown) < 65_000
    assert "1,500 instances destroyed" in markdown


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (None, 2, ["added sales/clerk/2", "renamed sales/clerk/1: from sales/clerk"]),
        (2, None, ["destroyed sales/clerk/2", "renamed sales/clerk: from sales/clerk/1"]),
    ],
)
def test_the_first_instance_outlives_a_change_of_count(old, new, expected):
    result = reviewed(*(document({"clerk": {"count": count}}) for count in (old, new)))
    assert list(map(str, result.changes)) == expected
