"""An agent's only instance and its instance 1 are the same, in the plan and on the host."""

import pytest

from fleetspec.contract import control
from fleetspec.errors import FleetspecError
from tests.native import planning
from tests.native.hosts import CLERK
from tests.native.test_planned_losses import NEW_KEY, clerk, with_lock
from tests.support.buckets import section
from tests.support.stores import Minio

FIRST = f"{CLERK}/1"


def plan_of(site):
    return planning.look(with_lock(site)).targets["alpha"].plan


def test_the_first_instance_keeps_its_state_when_count_comes_and_goes(sites):
    site = sites({"protect": True}, secrets={"SALES_KEY": NEW_KEY})
    instance_id = site.start()
    site.start(f"{CLERK}/fork-1", forked_from=instance_id)
    site.write("one")
    checkpoint = site.call("alpha", control.CHECKPOINT, instance=CLERK, snapshot="then")
    for count, was, name in ((1, CLERK, FIRST), (None, FIRST, CLERK), (2, CLERK, FIRST)):
        clerk(site)["count"] = count
        plan = plan_of(site)
        assert (plan.destroys, plan.refusals) == ((), ())
        assert f"renamed {name}: from {was}" in plan.changes
        site.apply()
        assert site.owners(name) == ["alpha"]
        assert site.call("alpha", control.INSTANCE, instance=name).id == instance_id
        assert site.facts(name, "alpha") == ["one"]
        assert checkpoint.id in {c.id for c in site.call("alpha", control.SNAPSHOTS, instance=name)}
        assert not any(each.problem for each in site.call("alpha", control.VERIFY, instance=name))
        assert site.call("alpha", control.INSTANCE, instance=f"{CLERK}/fork-1").forked_from == name


def test_removing_count_destroys_only_the_others(sites):
    site = sites({"count": 2})
    site.start(FIRST)
    site.start(f"{CLERK}/2")
    del clerk(site)["count"]
    assert plan_of(site).destroys == (f"{CLERK}/2",)


def test_count_can_come_with_a_new_name_and_a_move(sites):
    site = sites()
    site.start()
    site.write("one")
    agents = site.spec["tenants"]["sales"]["agents"]
    agents["teller"] = {**agents.pop("clerk"), "renamed_from": "clerk", "count": 2}
    site.apply(alpha="draining")
    assert site.facts("sales/teller/1") == ["one"]


def test_count_can_come_before_a_move_is_settled(sites):
    site = sites()
    site.start()
    site.write("one")
    assert not site.move(site.prepare(alpha="draining").moves)
    clerk(site)["count"] = 1
    assert site.prepare().moves == ()
    assert site.facts(FIRST) == ["one"]


def test_a_backup_from_before_count_is_recovered_as_instance_1(sites):
    with Minio() as minio:
        site = sites(backup=section(minio))
        site.start()
        site.write("one")
        site.back_up()
        clerk(site)["count"] = 1
        site.recover()
        assert site.facts(FIRST) == ["one"]


def test_a_user_whose_key_is_1_does_not_become_the_only_instance(sites):
    site = sites({"per_user": {"max": 9}})
    site.start(FIRST)
    del clerk(site)["per_user"]
    with pytest.raises(FleetspecError, match=f"{FIRST}: this user's state"):
        planning.permit(planning.look(site), CLERK)
