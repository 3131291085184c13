"""A host that keeps its name and loses its storage. The recoveries use a real MinIO."""

import shutil
from dataclasses import replace

import pytest

from fleetspec.contract import control
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.placement import lockfile
from fleetspec.placement.lock import format_lock, parse_lock
from fleetspec.rollout import passes, recovery
from fleetspec.rollout.recovery import Rescue
from fleetspec.ssh.errors import RefusedError
from tests.native import planning
from tests.native.hosts import CLERK, Served
from tests.native.planning import OLD_KEY, clerk
from tests.native.test_backup import minio, section, server  # noqa: F401


def apply(site, **options):
    """The steps of an apply that concern storage."""
    found = planning.look(site, **options)
    planning.permit(found)
    found.storage_ids.require_recorded(found.targets.values())
    found.intent.save_placement()
    found.storage_ids.before_rollout(found.targets.values())
    for name, target in found.targets.items():
        planning.storage_of(site, name).mkdir(exist_ok=True)
        planning.write_storage_files(target)
        if name not in site.schedulers:
            site.schedulers[name] = Served(site.root / name)
        if target.plan.recovers:
            recovery.fence_earlier_machine(target)
        if target.record_storage_id:
            target.record_storage_id()
    return found


def recover(site, found, *, partial=False):
    rescue = Rescue.of(found.intent.fleet, "alpha", partial=partial)
    rescue.require_loss(found.ownership)
    failures = rescue.refill(list(found.targets.values()), print)
    if not failures:
        passes._settle(found.targets.values(), None)
    return failures


def replace_server(site, name="alpha"):
    """Returns where its old storage now is."""
    site.schedulers.pop(name).close()
    return planning.storage_of(site, name).rename(site.root / "old-storage")


def lock_of(site):
    return parse_lock((site.root / "fleet.lock").read_text(), "fleet.lock")


def save_lock(site, lock):
    (site.root / "fleet.lock").write_text(format_lock(lock))


def provisioned(sites, *agent, **sections):
    site = sites(*agent, secrets={"SALES_KEY": OLD_KEY}, **sections)
    found = planning.look(site)
    save_lock(site, replace(found.intent.lock, placement=site.placement))
    apply(site)
    return site


@pytest.fixture
def site(sites):
    site = provisioned(sites)
    site.start()
    return site


@pytest.fixture
def backed_up(sites, minio, monkeypatch):  # noqa: F811
    monkeypatch.setattr(recovery, "_NOTICE", 0)
    site = provisioned(sites, backup=section(minio))
    site.start()
    site.write("remembered")
    site.back_up()
    return site


def test_the_lock_records_each_id_once(site):
    lock = lock_of(site)
    ids = {n: (planning.storage_of(site, n) / "storage-id").read_text() for n in ("alpha", "beta")}
    assert lock.storage == {name: text.strip() for name, text in ids.items()}
    assert "\nformat 3\n" in format_lock(lock)
    assert list(apply(site, locked=True).storage_ids.after_rollout()) == []
    assert lock_of(site) == lock


def test_a_fresh_lock_takes_the_ids_that_hosts_have(site):
    lock = lock_of(site)
    save_lock(site, replace(lock, storage={}))
    with pytest.raises(UsageError, match=f"\nstorage alpha {lock.storage['alpha']}\n"):
        apply(site, locked=True)
    assert "2 new storage ids; commit it" in next(apply(site).storage_ids.after_rollout())
    assert lock_of(site) == lock


def test_a_locked_first_apply_writes_nothing_and_prints_the_lines(site):
    save_lock(site, before := replace(lock_of(site), storage={}))
    for name in ("alpha", "beta"):
        (planning.storage_of(site, name) / "storage-id").unlink()
    (said,) = apply(site, locked=True).storage_ids.after_rollout()
    assert lock_of(site) == before
    with (site.root / "fleet.lock").open("a") as file:
        file.write(said.partition("\n")[2])
    apply(site, locked=True)


def test_a_replaced_server_is_refused_until_it_is_forgotten(site):
    before = lock_of(site)
    replace_server(site)
    with pytest.raises(FleetspecError, match=f"{CLERK} would start blank.*lock --forget alpha"):
        apply(site)
    assert lock_of(site) == before
    save_lock(site, lockfile.forget(before, ["alpha"]))
    apply(site)
    assert lock_of(site).storage["alpha"] not in ("forgotten", before.storage["alpha"])


def test_an_emptied_volume_is_refused_even_without_a_lock(site):
    (site.root / "fleet.lock").unlink()
    planning.storage_of(site, "alpha").rename(site.root / "old-storage")
    with pytest.raises(FleetspecError, match="replaced or emptied"):
        apply(site, stopped=True)


def test_draining_a_replaced_server_starts_nothing_blank_elsewhere(site):
    site.spec["hosts"]["alpha"]["state"] = "draining"
    planning.look(site).intent.save_placement()
    replace_server(site)
    found = planning.look(site)
    assert found.ownership.held.instances == {CLERK: "alpha"}
    assert "replaced or emptied" in found.targets["alpha"].plan.refusals[0]


def test_a_replaced_server_that_held_nothing_is_taken_as_it_is(site):
    site.apply(alpha="draining")
    before = apply(site).intent.lock
    assert before.placement.origins == {CLERK: ("alpha",)}
    replace_server(site)
    apply(site)
    assert lock_of(site).storage["alpha"] != before.storage["alpha"]


def test_an_interrupted_apply_does_not_make_a_new_server_look_emptied(site):
    replace_server(site, "beta")
    clerk(site)["count"] = 4
    found = planning.look(site)
    found.intent.save_placement()
    found.storage_ids.before_rollout(found.targets.values())
    assert "beta" in lock_of(site).placement.units.values()
    assert planning.look(site).ownership.missing == {}


def test_other_storage_with_instances_is_refused_and_never_recovered_onto(site):
    (planning.storage_of(site, "alpha") / "storage-id").write_text("0" * 16 + "\n")
    with pytest.raises(FleetspecError, match=f"change its line to `storage alpha {'0' * 16}`"):
        apply(site, refilled=["alpha"])


def test_a_host_with_its_own_storage_has_nothing_to_recover(backed_up):
    with pytest.raises(UsageError, match="alpha is not declared lost"):
        recover(backed_up, planning.look(backed_up, refilled=["alpha"]))


def test_recovery_onto_the_same_host_serves_nothing_until_it_is_done(backed_up):
    site = backed_up
    replace_server(site)
    with pytest.raises(FleetspecError, match="fleetspec host recover alpha"):
        apply(site)

    apply(site, refilled=["alpha"])  # and it is interrupted here
    with pytest.raises(RefusedError, match=r"belongs on the host \(backup\)"):
        site.start()
    site.back_up()
    for stopped in (False, True):
        with pytest.raises(FleetspecError, match="fleetspec host recover alpha"):
            apply(site, stopped=stopped)

    assert recover(site, apply(site, refilled=["alpha"])) == {}
    assert site.facts(host="alpha") == ["remembered"]
    health = site.call("alpha", control.HEALTH)
    assert (health.standing, health.unsettled) == ("member", False)
    site.back_up()
    apply(site, locked=True)


def test_the_old_storage_runs_nothing_if_it_comes_back(backed_up):
    site = backed_up
    old = replace_server(site)
    recover(site, apply(site, refilled=["alpha"]))
    site.schedulers["alpha"].close()
    shutil.rmtree(planning.storage_of(site, "alpha"))
    old.rename(planning.storage_of(site, "alpha"))
    site.schedulers["alpha"] = Served(site.root / "alpha")
    assert "declared lost" in site.call("alpha", control.BACK_UP).failure
    with pytest.raises(FleetspecError, match="has instances, but is not the storage"):
        apply(site)


def test_a_damaged_backup_starts_blank_only_with_partial(backed_up, minio):  # noqa: F811
    site = backed_up
    replace_server(site)
    for name in minio.objects():
        if "/parcel-" in name:
            minio.client.delete(name)
    assert "--partial" in recover(site, apply(site, refilled=["alpha"]))["alpha"]
    assert site.owners() == []
    assert recover(site, apply(site, refilled=["alpha"]), partial=True) == {}
    assert site.owners() == ["alpha"]


def test_every_user_comes_back(sites, minio, monkeypatch):  # noqa: F811
    monkeypatch.setattr(recovery, "_NOTICE", 0)
    site = provisioned(sites, {"per_user": {"max": 64}}, backup=section(minio))
    for user in ("ann", "bob"):
        site.start(f"{CLERK}/{user}")
        site.write(user, f"{CLERK}/{user}")
    site.back_up()
    replace_server(site)
    assert recover(site, apply(site, refilled=["alpha"])) == {}
    assert [site.facts(f"{CLERK}/{u}", "alpha") for u in ("ann", "bob")] == [["ann"], ["bob"]]
