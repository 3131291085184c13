"""Try-outs before a switch, canaries, and what stops a rollout."""

import os

import pytest

from fleetspec.contract import control
from fleetspec.policy import releases as judgement
from tests.sim import releases
from tests.sim.internals import Refused
from tests.sim.scenarios import CLERK, HOOKS, spec

USERS = [f"{CLERK}/{key}" for key in ("ann", "bob", "qa")]
CANARY = {"image": "next", "keys": ["qa"]}


def per_user(start="fresh", **keys):
    document = spec(per_user={"max": 20}, hooks=HOOKS, suspend={"idle_after": "never"}, **keys)
    for name, image in document["images"].items():
        document["images"][name] = {**image, "start": start}
    return document


@pytest.fixture
def sim(simulate):
    sim = simulate(per_user())
    for name in USERS:
        sim.write(name, f"first of {name}")
    return sim


def try_staged(sim, document, **fields):
    directories, images = releases.render(document, sim.secrets)
    releases.push_artifacts(sim.host.storage, images)
    staged = directories["alpha"].name
    return sim.call(control.TRY_OUT, tenant="sales", agent="clerk", staged=staged, **fields)


def images(sim):
    return [sim.request(name).image for name in USERS]


def restarts(sim):
    return sorted(event.instance.rpartition("/")[2] for event in sim.events("restart"))


@pytest.mark.parametrize("keys", [{"image": "next"}, {"canary": CANARY}])
def test_a_staged_image_that_cannot_start_is_found_before_any_instance_meets_it(sim, keys):
    sim.guests.failing_images.add("next")
    result = try_staged(sim, per_user(**keys), canary="canary" in keys)
    assert (result.verdict, "does not answer" in result.cause) == ("failed", True)
    assert (images(sim), restarts(sim)) == (["web"] * 3, [])
    assert len(list(sim.host.storage.glob("instances/*"))) == 3


def test_the_name_of_a_staged_release_is_no_path(sim):
    with pytest.raises(Refused, match="not the name of a release"):
        sim.call(control.TRY_OUT, tenant="sales", agent="clerk", staged="../hosts")


@pytest.mark.parametrize("egress", [[], ["api.example:443"]])
@pytest.mark.parametrize("start", ["fresh", "warm"])
def test_no_user_waits_for_a_template_even_days_after_the_try_out(sim, start, egress):
    for name in USERS:
        sim.call(control.SLEEP, instance=name)
    document = per_user(start, image="next", egress=egress)
    assert try_staged(sim, document).verdict == "coherent"
    bakes = len(sim.events("bake"))
    sim.apply(document)
    for template in sim.host.storage.glob("templates/*"):
        os.utime(template, (0, 0))
    sim.advance(3700)  # The collector runs once in an hour.
    assert sim.request(f"{CLERK}/newcomer").image == "next"
    assert (images(sim), len(sim.events("bake"))) == (["next"] * 3, bakes)


def test_no_user_waits_for_a_template_on_the_way_back_from_a_warm_canary(simulate):
    sim = simulate(per_user("warm"))
    images(sim)
    assert try_staged(sim, per_user("warm", canary=CANARY), canary=True).verdict == "coherent"
    for keys in ({"canary": CANARY}, {}):
        sim.apply(per_user("warm", **keys))
        images(sim)
    users = [event.instance.rpartition("/")[2] for event in sim.events("bake")]
    assert (restarts(sim), "qa" in users) == (["qa", "qa"], False)


@pytest.mark.parametrize("promoted", [True, False])
def test_only_members_meet_a_canary_and_its_end_loses_no_write(sim, promoted):
    sim.apply(per_user(canary=CANARY))
    assert (images(sim), restarts(sim)) == (["web", "web", "next"], ["qa"])
    assert [sim.info(name).canary for name in USERS] == [False, False, True]
    for name in USERS:
        sim.write(name, f"second of {name}")
    sim.crash()
    sim.apply(per_user(image="next") if promoted else per_user())
    assert images(sim) == ["next" if promoted else "web"] * 3
    assert restarts(sim) == (["ann", "bob", "qa"] if promoted else ["qa", "qa"])
    for name in USERS:
        assert sim.request(name).disk == [f"first of {name}", f"second of {name}"]


def test_a_fork_stays_on_its_parents_side_whatever_its_own_key(sim):
    sim.apply(per_user(canary=CANARY | {"share": "50%"}))
    for name in USERS:
        image = sim.request(name).image
        for fork in sim.call(control.FORK, instance=name, count=4):
            sim.call(control.SLEEP, instance=fork.name)
            reply = sim.request(fork.name)
            assert (reply.image, reply.notice) == (image, None)
            sim.call(control.ERASURE, instance=fork.name)


def test_a_canary_that_fails_on_real_disks_is_judged_apart_from_the_stable_side(sim):
    sim.guests.crashing_images.add("next")
    sim.apply(per_user(canary=CANARY))
    assert [side.restarting for side in sim.call(control.SIDES)] == [0, 1]
    assert images(sim) == ["web"] * 3
    stable, canary = sim.call(control.STATUS).canaries
    assert (stable.crashes, canary.crashes, canary.restarting) == (0, 2, 0)
    assert judgement.why_failing(stable, stable) is None
    assert "1 of 1 instances failed (crash-looping" in judgement.why_failing(canary, stable)
    sim.apply(per_user(image="next", canary={"image": "web", "keys": ["qa"]}))
    assert sim.call(control.SIDES)[1].failed_instances == 0
