"""Validation fails the specs that hosts could not carry out."""

import pytest

from fleetspec import spec
from tests.support.specs import document, problems, write

CLIENTS = {"clients": {"web": {"tokens": {"env": "WEB"}}}}
BACKUP = {"url": "s3://vault/fleet", "instance_role": True}
COLD = {"cold": {"idle_after": "1m", "cold_after": "7d"}}
INSTANCE_ENV = {"env": {"WHO": "{instance}"}}


def with_members(members):
    return document(tenant={"approvers": {"ops": {"members": members}}})


def with_tier(tier):
    policies = {"own": {"tiers": {"low": tier}, "default": "low"}}
    return document({"clerk": {"risk": "own"}}, risk_policies=policies)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (document({"clerk": INSTANCE_ENV}), "clerk.env.WHO` with {instance}"),
        (document(blueprints={"base": INSTANCE_ENV}), "base.env.WHO` with {instance}"),
        (document(images={"web": {"oci": "web:1", **INSTANCE_ENV}}), "web.env.WHO` with"),
        (document(tenant=CLIENTS), "no ingress to call"),
        (document(failover={}, ingress={}), "`failover` needs `backup`"),
        (document(failover={}, backup=BACKUP), "`failover` needs `ingress`"),
        (document({"clerk": {"write_log": {"durable": "bucket"}}}), "`write_log` has no bucket"),
        (document({"clerk": {"hooks": {"replay": ["redo"]}}}), "`replay` hook would never run"),
        (document({"clerk": {"suspend": "cold"}}, suspend_policies=COLD), "there is no bucket"),
        (with_members({}), "nobody could approve"),
        (with_members({"ann": {"token": {"env": "ANN"}}}), "no page to use it on"),
        (with_tier({"review": {}}), "nothing to review against"),
        (with_tier({"checkpoint": "vm", "review": {"otherwise": "ask"}}), "nobody to ask"),
    ],
)
def test_an_infeasible_spec_loads_only_as_the_older_side_of_a_diff(tmp_path, content, words):
    [(_, message)] = problems(content)
    assert words in message
    assert spec.load(write(tmp_path, content), as_baseline=True).name == "shop"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (document(tenant=CLIENTS, ingress="yes"), "must be a mapping"),
        (document(failover=None), "write `failover: {}`"),
        (document({"clerk": {"write_log": None}}), "write `write_log: {}`"),
        (with_members({"ann": {}}), "no way to approve"),
        (with_tier({"checkpoint": "wm", "review": {}}), "not a choice"),
    ],
)
def test_a_malformed_key_causes_no_second_error(content, words):
    [(_, message)] = problems(content)
    assert words in message


def test_a_blank_write_log_clears_a_blueprints(tmp_path):
    agents = {"clerk": {"extends": "base", "write_log": None}}
    content = document(agents, blueprints={"base": {"write_log": {}}})
    assert [agent.write_log for agent in spec.load(write(tmp_path, content)).agents()] == [None]
