"""Who is in a canary, what a change to one is called, and when its figures stop a rollout."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.contract.host import Boot, Canary
from fleetspec.contract.releases import SideReport
from fleetspec.placement.placer import place
from fleetspec.policy import releases
from fleetspec.review.changes import compare
from fleetspec.rollout import agent_check
from fleetspec.scheduler.telemetry.tallies import Tally
from fleetspec.ssh.errors import HostError
from tests.support import specs

BOOT = Boot(image="a", command=(), memory=1, disk=1)
USERS = {"per_user": {"max": 9}}
QA = {"canary": {"image": "next", "keys": ["2"]}}


def document(**keys):
    images = {name: {"oci": name, "env": {"OWN": name}} for name in ("web", "next")}
    return specs.document({"clerk": keys}, images=images)


def side(name="stable", **figures):
    return SideReport(agent="sales/clerk", side=name, **figures)


@given(st.text(min_size=1), st.floats(0, 1), st.floats(0, 1))
def test_a_larger_share_keeps_its_members(key, one, other):
    smaller, larger = (Canary(boot=BOOT, share=share) for share in sorted((one, other)))
    assert smaller.includes(key) <= larger.includes(key) <= Canary(boot=BOOT, share=1).includes(key)


def test_a_share_is_that_share_of_the_keys_and_always_the_same_ones():
    members = [n for n in range(10_000) if Canary(boot=BOOT, share=0.1).includes(f"user-{n}")]
    assert 900 < len(members) < 1100
    assert members[:3] == [5, 14, 15]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (QA, "needs several instances"),
        ({"count": 1, **QA}, "there is no instance `2`"),
        ({**USERS, "canary": {"image": "next"}}, "has no members"),
        ({**USERS, "canary": {"image": "nxet", "share": "1%"}}, "did you mean `next`"),
        ({**USERS, "canary": {"image": "web", "share": "1%"}}, "already has the image"),
        ({**USERS, "canary": {"image": "next", "share": "10"}}, "not a percentage"),
        ({**USERS, "canary": {"image": "next", "keys": [""]}}, "a key has from 1"),
    ],
)
def test_a_mistake_is_named(keys, message):
    ((_, said),) = specs.problems(document(**keys))
    assert message in said


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ({}, QA, "restarted sales/clerk/2: canary (1 key): new image, env OWN"),
        (QA, {}, "restarted sales/clerk/2: the canary's members leave it"),
        (
            QA,
            {"image": "next"},
            "restarted sales/clerk/1: new image, env OWN, the canary is promoted",
        ),
    ],
)
def test_a_plan_names_the_instances_that_restart(before, after, change):
    old, new = (document(count=2, **keys) for keys in (before, after))
    fleet = specs.load(new)
    (found,) = compare(specs.desired(old), specs.desired(new), place(fleet), fleet)
    assert str(found) == change


@pytest.mark.parametrize(
    ("changed", "stable", "fails"),
    [
        (side(instances=5, failed_instances=1), None, True),
        (side(instances=6, failed_instances=1), None, False),
        (side(requests=9, errors=9), None, False),
        (side(requests=20, errors=5), None, True),
        (side(requests=20, errors=20, earlier_error_share=0.9), None, False),
        (side("canary", requests=20, errors=10), side(requests=20, errors=0), True),
        (side("canary", requests=20, errors=10), side(requests=20, errors=9), False),
    ],
)
def test_only_what_the_change_made_worse_stops_a_rollout(changed, stable, fails):
    assert bool(releases.why_failing(changed, stable or changed)) == fails


def test_the_hosts_figures_are_summed():
    tallies = Tally(), Tally()
    for number in range(100):
        tallies[number % 2].note_request(200, 0.01 if number < 90 else 2.0)
    reports = [side(requests=each.requests, latency=tuple(each.latency)) for each in tallies]
    stable, canary = releases.merged([side("canary"), *reports])
    assert (stable.requests, releases.latency_bound(canary, 0.5)) == (100, None)
    assert 0.01 <= releases.latency_bound(stable, 0.5) < 0.015
    assert 2 <= releases.latency_bound(stable, 0.95) < 3


def test_the_check_waits_for_restarts_and_judges_only_what_changed(monkeypatch):
    monkeypatch.setattr(agent_check, "_POLL_SECONDS", 0)
    old, new = (specs.desired(document(**USERS, **keys))["alpha"] for keys in ({}, QA))
    target = SimpleNamespace(
        name="alpha",
        host=SimpleNamespace(kvm=True),
        observed=SimpleNamespace(agents=old.agents.values()),
        desired=new,
        progress=SimpleNamespace(should_stop=bool),
        say=print,
    )
    broken = {"instances": 1, "failed_instances": 1, "cause": "a cause"}
    canaries = iter([side("canary", restarting=1), side("canary", **broken)])
    scheduler = SimpleNamespace(call=lambda _: [side(**broken), next(canaries)])
    with pytest.raises(HostError, match=r"the canary of sales/clerk is failing.*\(a cause\)"):
        agent_check.require_healthy(target, scheduler)
