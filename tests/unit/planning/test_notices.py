"""What a plan says of fallbacks, of restarts for secrets, and of wide egress rules."""

from dataclasses import replace

import pytest
from msgspec.structs import replace as changed

from fleetspec.cli import plan_report
from fleetspec.contract import layout
from fleetspec.contract.control import InstanceInfo
from fleetspec.planning import notices, observed, planfile
from fleetspec.planning.hostplan import HostPlan
from tests.support import specs

CLERK = "sales/clerk"
TOKEN = {"secrets": {"TOKEN": {"env": "TOKEN"}}}
TOKEN_PATH = f"{layout.agent_secrets_dir('sales', 'clerk')}/TOKEN"
HOOK = {"hooks": {"after_restore": ["/app/reload"]}}


def plan_for(before, after, *, instances=(), runtime=None, **fields):
    was, wanted = (specs.desired(specs.document({"clerk": a}))["alpha"] for a in (before, after))
    has = replace(
        observed.parse(["end yes"]),
        config=changed(was.config, runtime=runtime or was.config.runtime),
        agents=tuple(was.agents.values()),
        instances=list(instances),
    )
    return notices.add(HostPlan(host="alpha", group="g", state="unchanged", **fields), wanted, has)


def text_of(plan):
    about = {"kind": "fleetspec-plan", "format": 1, "fleet": "shop", "spec": ""}
    return plan_report.plan_text(planfile.Plan(**about, groups=(), waves=(), hosts={"alpha": plan}))


def test_instances_that_fell_back_are_counted_until_the_agent_changes():
    about = {"name": CLERK, "tenant": "sales", "agent": "clerk", "key": "", "host": "alpha"}
    instances = [InstanceInfo(**about, state="asleep", fell_back=each) for each in (True, False)]
    text = text_of(plan_for({}, {}, instances=instances))
    assert f"! 1 instance of {CLERK} failed to start" in text
    assert text.endswith("No changes. Instances that fell back: 1.")
    assert plan_for({}, {"env": {"FIXED": "yes"}}, instances=instances).fell_back == {}


@pytest.mark.parametrize(
    ("before", "after", "secrets", "restarts"),
    [
        (TOKEN, TOKEN, {TOKEN_PATH: "changed"}, True),
        (TOKEN, {}, {TOKEN_PATH: "removed"}, True),
        ({}, TOKEN, {TOKEN_PATH: "added"}, True),
        (TOKEN, TOKEN, {"secrets/tenants/sales/keys/0": "changed"}, False),
        (TOKEN | HOOK, TOKEN | HOOK, {TOKEN_PATH: "changed"}, False),
    ],
)
def test_a_secret_restarts_an_agent_without_after_restore(before, after, secrets, restarts):
    text = text_of(plan_for(before, after, secrets=secrets))
    assert (f"restart {CLERK}: secret TOKEN" in text) == restarts


def test_wide_egress_rules_are_listed_when_they_or_the_scheduler_are_new():
    agent = {"egress": ["0.0.0.0/0:443", "*.shop.test:443", "10.1.0.0/16:5432", "shop.test:443"]}
    upgrade = plan_for(agent, agent, runtime="earlier")
    assert {line.split()[1] for line in upgrade.narrowed_egress} == {*agent["egress"][:2]}
    assert f"egress 0.0.0.0/0:443 of {CLERK} does not open 10.0.0.0/8" in text_of(upgrade)
    assert plan_for({}, agent).narrowed_egress == upgrade.narrowed_egress
    assert plan_for(agent, agent).narrowed_egress == ()


@pytest.mark.parametrize(
    ("guest", "warns"), [("guest-0-code", True), ("guest-1-othercode", False), (None, False)]
)
def test_instances_on_earlier_guest_packages_get_a_warning_and_no_change(guest, warns):
    about = {"name": CLERK, "tenant": "sales", "agent": "clerk", "key": "", "host": "alpha"}
    text = text_of(plan_for({}, {}, instances=[InstanceInfo(**about, state="asleep", guest=guest)]))
    assert ("move them with `fleetspec agent upgrade`" in text) == warns
    assert text.endswith("No changes.")
