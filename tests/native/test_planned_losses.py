"""What `plan` says that an apply would delete or lock out, against what a scheduler then does."""

import time

import pytest
from msgspec.structs import replace

from fleetspec.contract import control
from fleetspec.contract.lifetimes import EARLIER_LIFETIMES_FILE
from fleetspec.errors import FleetspecError
from fleetspec.planning import planfile, tenant_keys
from fleetspec.policy import lifetimes
from fleetspec.rollout import health_check
from fleetspec.scheduler.controllers import expiry
from fleetspec.scheduler.lifecycle import checkpoints, retention
from fleetspec.scheduler.snapshots.keys import TenantKey
from tests.native import planning
from tests.native.hosts import CLERK
from tests.native.planning import NEW_KEY, OLD_KEY, clerk, with_lock

DAY = 86400
ANN, BOB, FORK = f"{CLERK}/ann", f"{CLERK}/bob", f"{CLERK}/fork-1"


def use(site, name, days_ago):
    async def note(host, instance):
        instance.used = time.time() - days_ago * DAY
        await instance.commit()

    site.schedulers["alpha"].on(name, note)


def switch(site, found):
    """An apply up to its soak."""
    planning.write_storage_files(found.targets["alpha"])
    site.prepare()


def after_expiry(site):
    scheduler = site.schedulers["alpha"]
    (agent,) = scheduler.host.release.agents.values()
    scheduler.do(expiry.expire(scheduler.host, agent.config))
    return {each.name for each in site.call("alpha", control.INSTANCES)}


def after_pruning(site):
    async def prune(host, instance):
        await checkpoints.prune(host, instance, retention.expired_checkpoints(host, instance.row))

    site.schedulers["alpha"].on(CLERK, prune)
    return [each.id for each in site.call("alpha", control.SNAPSHOTS, instance=CLERK)]


@pytest.fixture
def users(sites):
    """Ann was last here 40 days ago and has a fork. Bob was here yesterday."""
    site = with_lock(sites({"per_user": {"max": 64}}, secrets={"SALES_KEY": OLD_KEY}))
    site.start(FORK, forked_from=site.start(ANN))
    site.start(BOB)
    use(site, ANN, 40)
    use(site, BOB, 1)
    return site


@pytest.mark.parametrize("stopped", [False, True])
def test_a_new_expire_after_lists_idle_users_and_needs_the_flag(users, stopped):
    clerk(users)["per_user"]["expire_after"] = "30d"
    found = planning.look(users, stopped=stopped)
    assert found.targets["alpha"].plan.expires == (ANN, FORK)
    assert f"! expire {ANN}: needs --allow-destroy" in planning.text_of(found)
    assert "To destroy: 2." in planning.text_of(found)
    for too_little in ((), (ANN,)):
        with pytest.raises(FleetspecError, match=f"give `--allow-destroy {CLERK}`"):
            planning.permit(found, *too_little)
    planning.permit(found, CLERK)


def test_nothing_expires_before_the_soak_has_passed(users):
    clerk(users)["per_user"]["expire_after"] = "30d"
    switch(users, planning.look(users))
    users.restart("alpha")
    assert after_expiry(users) == {ANN, BOB, FORK}

    rerun = planning.look(users).targets["alpha"]
    assert rerun.plan.expires == (ANN, FORK)
    health_check.drop_earlier_lifetimes(rerun)
    assert after_expiry(users) == {BOB}
    assert planning.look(users).targets["alpha"].plan.earlier_lifetimes == {}


def test_the_earlier_expire_after_applies_during_the_soak_and_is_no_loss(users):
    clerk(users)["per_user"]["expire_after"] = "30d"
    users.prepare()
    clerk(users)["per_user"]["expire_after"] = "6m"
    found = planning.look(users)
    assert found.targets["alpha"].plan.expires == (BOB,)
    switch(users, found)
    assert after_expiry(users) == {BOB}


def test_a_damaged_record_of_earlier_lifetimes_lets_nothing_expire(users):
    clerk(users)["per_user"]["expire_after"] = "30d"
    users.prepare()
    (planning.storage_of(users, "alpha") / EARLIER_LIFETIMES_FILE).write_text("{")
    assert after_expiry(users) == {ANN, BOB, FORK}
    assert planning.look(users).targets["alpha"].plan.expires == (ANN, FORK)


@pytest.mark.parametrize("holder", [ANN, FORK])
def test_a_pinned_checkpoint_keeps_an_instance_and_its_forks(users, holder):
    taken = users.call("alpha", control.CHECKPOINT, instance=holder)
    users.call("alpha", control.PIN, instance=holder, snapshot=taken.id)
    clerk(users)["per_user"]["expire_after"] = "30d"
    assert planning.look(users).targets["alpha"].plan.expires == ()
    users.prepare()
    assert after_expiry(users) == {ANN, BOB, FORK}
    users.call("alpha", control.PIN, instance=holder, snapshot=taken.id, pinned=False)
    assert after_expiry(users) == {BOB}


@pytest.mark.parametrize("already_switched", [False, True])
def test_protect_refuses_a_shorter_expire_after(users, already_switched):
    clerk(users)["per_user"]["expire_after"] = "30d"
    if already_switched:
        switch(users, planning.look(users))
    clerk(users)["protect"] = True
    with pytest.raises(FleetspecError, match="it is protected"):
        planning.permit(planning.look(users), CLERK)


def test_a_rename_hides_no_expiry_and_lifts_no_delay(users):
    agents = users.spec["tenants"]["sales"]["agents"]
    agents["teller"] = {**agents.pop("clerk"), "renamed_from": "clerk"}
    agents["teller"]["per_user"]["expire_after"] = "30d"
    found = planning.look(users)
    assert found.targets["alpha"].plan.expires == (ANN, FORK)
    switch(users, found)
    assert len(after_expiry(users)) == 3


def test_the_schedulers_list_stands_in_for_a_damaged_row_file(users):
    ann = users.call("alpha", control.INSTANCE, instance=ANN).id
    (planning.storage_of(users, "alpha") / "instances" / ann / "instance.json").write_text("")
    users.secrets["SALES_KEY"] = NEW_KEY
    assert "of 3 instances" in planning.look(users).targets["alpha"].plan.refusals[0]


def test_a_saved_plan_goes_stale_when_its_losses_grow(users, tmp_path):
    clerk(users)["per_user"]["expire_after"] = "30d"
    planfile.write(planning.look(users).document(), tmp_path / "plan")
    earlier = planfile.read(tmp_path / "plan")
    planning.permit(planning.look(users), CLERK, earlier=earlier)
    use(users, BOB, 31)
    with pytest.raises(FleetspecError, match=f"does not have `expire {BOB}`"):
        planning.permit(planning.look(users), CLERK, earlier=earlier)
    was = replace(earlier.hosts["alpha"], prunes={BOB: 2})
    assert planfile.staleness(was, replace(was, prunes={BOB: 1})) is None
    assert "prune 3 checkpoints" in planfile.staleness(was, replace(was, prunes={BOB: 3}))


def test_a_new_keep_counts_what_it_prunes_and_waits_for_the_soak(sites):
    site = with_lock(sites({"snapshots": "none"}, secrets={"SALES_KEY": OLD_KEY}))
    site.start()
    named = site.call("alpha", control.CHECKPOINT, instance=CLERK, snapshot="before-change").id
    others = [site.call("alpha", control.CHECKPOINT, instance=CLERK).id for _ in range(3)]

    del clerk(site)["snapshots"]
    planning.permit(planning.look(site))

    site.spec["snapshot_policies"] = {"brief": {"keep": {"daily": 1}}}
    clerk(site)["snapshots"] = "brief"
    found = planning.look(site)
    assert found.targets["alpha"].plan.prunes == {CLERK: 2}
    assert f"! prune 2 checkpoints of {CLERK}" in planning.text_of(found)
    with pytest.raises(FleetspecError, match="would prune checkpoints"):
        planning.permit(found)
    planning.permit(found, CLERK)
    switch(site, found)
    assert after_pruning(site) == [named, *others]
    health_check.drop_earlier_lifetimes(found.targets["alpha"])
    assert after_pruning(site) == [named, others[-1]]


def test_removing_a_keep_counts_the_action_checkpoints_that_it_held(sites, monkeypatch):
    monkeypatch.setattr(lifetimes, "ACTION_CHECKPOINTS_KEPT", 1)
    policies = {"all": {"keep": {"within": "1d"}}}
    site = sites({"snapshots": "all"}, secrets={"SALES_KEY": OLD_KEY}, snapshot_policies=policies)
    with_lock(site).start()
    for _ in range(3):
        site.schedulers["alpha"].on(CLERK, lambda h, i: checkpoints.create(h, i, "action"))
    clerk(site)["snapshots"] = "none"
    assert planning.look(site).targets["alpha"].plan.prunes == {CLERK: 2}


@pytest.mark.parametrize("stopped", [False, True])
def test_a_replaced_key_is_refused_and_a_rotation_is_not(users, stopped):
    tenant = users.spec["tenants"]["sales"]
    users.secrets |= {"SALES_KEY": NEW_KEY, "OLD_KEY": OLD_KEY}
    with pytest.raises(FleetspecError, match=f"lacks the key of 3 instances here, such as {ANN}"):
        planning.permit(planning.look(users, stopped=stopped))
    tenant["key"] = [{"env": "SALES_KEY"}, {"env": "OLD_KEY"}]
    planning.permit(planning.look(users, stopped=stopped))
    users.prepare()
    tenant["key"] = {"env": "SALES_KEY"}
    planning.permit(planning.look(users, stopped=stopped))


def test_a_key_that_plan_cannot_read_is_not_taken_for_a_wrong_one(users):
    del users.secrets["SALES_KEY"]
    assert planning.look(users).targets["alpha"].plan.refusals == ()


def test_the_operator_and_the_host_give_a_key_the_same_id():
    assert tenant_keys.key_id(f"{OLD_KEY}\n".encode()) == TenantKey(OLD_KEY.encode()).id


def test_a_scheduler_reports_the_instances_that_fell_back(users):
    users.schedulers["alpha"].on(ANN, lambda host, i: i.commit(rejected=i.row.boot))
    listed = users.call("alpha", control.INSTANCES)
    assert [each.name for each in listed if each.fell_back] == [ANN]
