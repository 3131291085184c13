"""Against a real MinIO."""

# ruff: noqa: F811 (imported fixtures)

import os

import pytest
from obstore.store import S3Store

from fleetspec.contract import control, transit
from fleetspec.scheduler.backup import membership
from fleetspec.scheduler.backup.loss import GENERATION_LEAP
from fleetspec.scheduler.lifecycle import checkpoints, restore
from fleetspec.ssh.errors import RefusedError
from tests.native.hosts import CLERK
from tests.support import gateway
from tests.support.buckets import minio, section, server  # noqa: F401 (fixtures)
from tests.support.stores import OPERATOR_PASSWORD, Minio, Postgres
from tests.support.tls import Authority
from tests.support.waiting import eventually


@pytest.fixture
def site(sites, minio):
    site = sites(backup=section(minio))
    site.start()
    site.write("planted-fact")
    return site


def test_a_backup_is_incremental_and_unreadable(site, minio):
    site.write(os.urandom(2**20).hex())
    site.act("done")
    assert site.back_up() > 2**20
    assert site.back_up() == 0
    site.write("a little")
    assert 0 < site.back_up() < 2**16
    everything = repr(minio.objects())
    assert not any(word in everything for word in ("planted", "sales", "clerk", "alpha", "refund"))
    assert [s.reason for s in site.call("alpha", control.SNAPSHOTS, instance=CLERK)] == ["backup"]


def test_what_is_missing_from_the_bucket_is_sent_again(site, minio):
    site.back_up()
    for name in minio.objects():
        minio.client.delete(name)
    assert site.back_up() > 0
    site.recover()
    assert site.facts() == ["planted-fact"]


def test_pruning_and_erasure_reach_the_bucket_even_after_an_outage(site, minio):
    old = site.call("alpha", control.CHECKPOINT, instance=CLERK)
    site.write("more")
    new = site.call("alpha", control.CHECKPOINT, instance=CLERK)
    site.back_up()
    assert f"snapshots/{old.id}" in repr(list(minio.objects()))

    def prune(host, instance):
        return checkpoints.prune(host, instance, {old.id})

    site.schedulers["alpha"].on(CLERK, prune)
    site.back_up()
    names = repr(list(minio.objects()))
    assert (f"snapshots/{old.id}" in names, f"snapshots/{new.id}" in names) == (False, True)

    minio.kill()
    site.write("during the outage")
    assert "cannot be reached" in site.call("alpha", control.BACK_UP).failure
    status = site.call("alpha", control.STATUS)
    assert status.backup.behind > 0
    assert any("backup is behind" in problem for problem in status.problems)
    (left,) = site.call("alpha", control.ERASURE, instance=CLERK).unreached
    assert left.startswith("its backup")
    minio.start()
    site.restart("alpha")
    site.back_up()
    assert [name for name in minio.objects() if "/costs/" not in name] == []


def test_a_store_that_ignores_conditions_is_refused(site, monkeypatch):
    put = S3Store.put_async
    with monkeypatch.context() as patched:
        patched.setattr(S3Store, "put_async", lambda *args, mode: put(*args))
        with pytest.raises(RefusedError, match="does not honour conditional writes"):
            site.call("alpha", control.CHECK_BACKUP)
    site.secrets["KEY"] = "planted-wrong-secret"
    site.prepare()
    with pytest.raises(RefusedError, match=r"s3://vault/some/where: it says \w+; check") as refusal:
        site.call("alpha", control.CHECK_BACKUP)
    assert "planted" not in str(refusal.value)


def test_a_store_behind_tls_is_used_once_its_certificate_is_trusted(site, minio, monkeypatch):
    authority = Authority(site.root)
    with authority.fronting(minio.url) as site.spec["backup"]["endpoint"]:
        site.prepare()
        with pytest.raises(RefusedError, match="does not trust its certificate"):
            site.call("alpha", control.CHECK_BACKUP)
        authority.install(monkeypatch)
        for name in site.spec["hosts"]:
            site.restart(name)
        site.back_up()
        site.recover()
    assert site.facts() == ["planted-fact"]


def test_a_recovery_keeps_what_was_sent_and_voids_what_waited(site):
    actions = [site.act("pending"), site.act("approved", "medium"), site.act("done")]
    site.back_up()
    before = site.call("alpha", control.INSTANCE, instance=CLERK)
    site.write("lost")
    actions.append(site.act("dispatching", witnessed=True))
    (report,) = site.recover()

    assert (report.instance, report.voided, report.unknown) == (CLERK, 1, 2)
    assert site.facts() == ["planted-fact"]
    after = site.call("beta", control.INSTANCE, instance=CLERK)
    assert (after.id, after.generation) == (before.id, before.generation + GENERATION_LEAP)
    assert "alpha was lost" in after.notice
    shown = [site.call("beta", control.ACTIONS, id=action.id)[0] for action in actions]
    assert [each.action.state for each in shown] == ["withdrawn", "unknown", "done", "unknown"]
    assert shown[-1].intent.body == b"planted arguments"
    assert site.back_up("beta") > 0


def test_a_lost_host_that_returns_does_nothing_until_it_is_put_back(site, minio):
    site.back_up()
    site.recover()
    site.write("elsewhere", host="beta")
    with pytest.raises(RefusedError, match="another host owns"):
        site.act("dispatching", witnessed=True)
    assert "declared lost" in site.call("alpha", control.BACK_UP).failure
    minio.kill()
    site.restart("alpha")
    for call in (control.WAKE, control.ERASURE):
        with pytest.raises(RefusedError, match="declared lost"):
            site.call("alpha", call, instance=CLERK)
    minio.start()

    site.spec["hosts"]["alpha"]["state"] = "active"
    assert site.prepare().stale == {"alpha": {CLERK: "beta"}}
    site.apply(beta="draining")
    assert (site.owners(), site.facts(host="alpha")) == (["alpha"], ["planted-fact", "elsewhere"])
    assert site.back_up() > 0


def test_after_a_boot_a_host_waits_for_the_bucket_or_an_operator(site, minio, monkeypatch):
    site.back_up()
    minio.kill()
    site.restart("alpha")
    assert site.call("alpha", control.HEALTH).standing == "member"
    for boot, reassure in (("1", control.VOUCH), ("2", control.BACK_UP)):
        (site.root / "boot").write_text(boot)
        monkeypatch.setattr(membership, "BOOT_ID", site.root / "boot")
        site.restart("alpha")
        with pytest.raises(RefusedError, match="not reached the bucket since it booted"):
            site.call("alpha", control.WAKE, instance=CLERK)
        if reassure is control.BACK_UP:
            minio.start()
        site.call("alpha", reassure)
        assert site.call("alpha", control.HEALTH).standing == "member"


def test_a_move_that_the_bucket_never_heard_of_is_still_recovered(site, minio):
    site.apply(alpha="draining")
    site.back_up("beta")
    minio.kill()
    site.apply(alpha="active", beta="draining")
    minio.start()
    site.spec["hosts"]["beta"]["state"] = "active"
    site.recover()
    assert site.facts() == ["planted-fact"]


def test_a_damaged_backup_is_named_and_nothing_starts_blank_unasked(site, minio):
    site.back_up()
    (pack,) = (name for name in minio.objects() if "/packs/" in name)
    minio.client.put(pack, b"other")
    (report,) = site.recover()
    assert "does not match its recorded SHA-256" in report.failure
    assert site.owners() == ["alpha"]
    site.recover(partial=True)
    assert site.call("beta", control.INSTANCE, instance=CLERK).state == "new"


def keys_on(site, host):
    return list((site.root / f"{host}-storage").glob("[!t]*/**/key"))


def test_erasure_reaches_what_a_returned_host_set_aside_unless_the_owner_refuses(site, minio):
    parent = site.call("alpha", control.INSTANCE, instance=CLERK).id
    site.start(fork := f"{CLERK}/fork-1", forked_from=parent)
    site.back_up()
    site.prepare(alpha="lost")
    said = str(site.command("agent", "erase", CLERK, "--yes", fails=True).exception)
    assert "If it was on a lost host, run `fleetspec host recover`" in said
    site.recover()
    site.call("alpha", control.BACK_UP)
    site.spec["tenants"]["sales"]["agents"]["clerk"]["protect"] = True
    site.apply(alpha="active")
    assert (site.owners(), len(keys_on(site, "alpha"))) == (["beta"], 2)

    assert "protect" in str(site.command("agent", "erase", CLERK, "--yes", fails=True).exception)
    assert len(keys_on(site, "alpha")) == 2
    site.spec["tenants"]["sales"]["agents"]["clerk"]["protect"] = False
    site.apply()
    said = site.command("agent", "erase", CLERK, "--yes").stdout
    assert said.splitlines() == [f"erased {CLERK}", f"erased {fork}"]
    assert list(site.root.glob("*-storage/superseded/*/*")) == []
    assert keys_on(site, "alpha") + keys_on(site, "beta") == []
    assert not any("/records/" in name for name in minio.objects())
    events = site.call("alpha", control.AUDIT, action="erase")
    assert {event.instance for event in events} == {CLERK, fork}


def test_only_backups_that_were_given_up_are_pruned_and_only_when_asked(sites, minio):
    def recorded():
        return {name.split("/")[-1] for name in minio.objects() if "/records/" in name}

    site = sites({"per_user": {"max": 9}}, backup=section(minio))
    ids = {key: site.start(f"{CLERK}/{key}") for key in ("ann", "bob")}
    ids["fork-1"] = site.start(f"{CLERK}/fork-1", forked_from=ids["ann"])
    for key in ids:
        site.write(key, f"{CLERK}/{key}")
    site.back_up()
    for name in minio.objects():
        if "/packs/" in name and ids["ann"] not in name:
            minio.client.put(name, b"other")
    nothing = "no backup is of an instance that was given up\n"
    assert site.command("host", "prune-backups", "--yes").stdout == nothing
    site.recover()  # it fails for both shards, which are still the lost host's
    assert site.command("host", "prune-backups", "--yes").stdout == nothing

    site.recover(partial=True)
    ids["again"] = site.start(f"{CLERK}/bob", "beta")
    site.back_up("beta")
    asked = site.command("host", "prune-backups", fails=True)
    assert [key for key in ids if ids[key] in asked.stdout] == ["bob", "fork-1"]
    assert site.call("beta", control.PRUNE_BACKUPS, ids=(ids["ann"], ids["again"])) == []
    with pytest.raises(RefusedError, match="declared lost"):
        site.call("alpha", control.PRUNE_BACKUPS, ids=(ids["again"],))
    site.spec["hosts"]["gamma"] = {**site.spec["hosts"]["beta"], "address": "gamma.example"}
    silent = site.command("host", "prune-backups", "--yes", fails=True)
    assert "Nothing is deleted until all hosts answer" in str(silent.exception)
    assert recorded() == set(ids.values())

    del site.spec["hosts"]["gamma"]
    assert "deleted 2 backups" in site.command("host", "prune-backups", "--yes").stdout
    assert recorded() == {ids["ann"], ids["again"]}
    assert not any(ids[key] in name for key in ("bob", "fork-1") for name in minio.objects())


def test_a_recovery_needs_only_the_newest_tenant_key_once_a_round_has_run(site):
    site.back_up()
    site.secrets["NEW"] = "n" * 32
    for keys in (["NEW", "SALES_KEY"], ["NEW"]):
        site.spec["tenants"]["sales"]["key"] = [{"env": name} for name in keys]
        site.prepare()
        site.back_up()
    site.recover()
    assert site.facts() == ["planted-fact"]


def test_a_backup_under_a_dropped_key_or_none_at_all_is_reported(site, minio):
    site.back_up()
    site.secrets["SALES_KEY"] = "another key, of enough bytes"
    (report,) = site.recover()
    assert "list the earlier one after it" in report.failure
    for name in minio.objects():
        minio.client.delete(name)
    assert site.recover() == [transit.Recovered(instance=CLERK, host="beta")]


def test_stores_go_back_with_a_recovered_instance_and_their_later_rows_are_kept(sites, minio):
    with Postgres() as postgres:
        group = {"consistency": "crash", "memory": {"type": "postgres", "url": {"env": "PG"}}}
        group |= dict.fromkeys(("models", "prompts", "tools", "vector_index"), "none")
        sections = {"backup": section(minio), "consistency_groups": {"g": group}}
        site = sites({"consistency_group": "g"}, secrets={"PG": postgres.url}, **sections)
        site.start()
        old = site.schedulers["alpha"].admit(CLERK)["MEMORY_URL"]
        postgres.sql("CREATE TABLE facts AS SELECT 'saved' AS fact", old)
        site.write("saved")
        site.back_up()
        postgres.sql("INSERT INTO facts VALUES ('later')", old)
        site.recover()
        beta = site.schedulers["beta"]
        beta.on(CLERK, restore.finish_recovery)
        assert postgres.sql("TABLE facts", beta.admit(CLERK)["MEMORY_URL"]) == "saved"
        with pytest.raises(AssertionError, match="password authentication failed"):
            postgres.sql("TABLE facts", old)
        saved, undo = site.call("beta", control.SNAPSHOTS, instance=CLERK)
        versions = (
            site.call("beta", control.SHOW, instance=CLERK, snapshot=each.id).manifest["group"]
            for each in (saved, undo)
        )
        assert len({each["stores"]["memory"]["fingerprint"] for each in versions}) == 2


def test_a_critical_call_waits_out_an_outage_that_stops_no_other(tmp_path, minio):
    with gateway.running(tmp_path) as gate:
        gate.spec["backup"] = section(minio)
        gate.secrets |= {"ID": Minio.ACCESS_KEY, "KEY": OPERATOR_PASSWORD}
        gate.apply()
        minio.kill()
        reply = gate.begin("POST", "/billing/refunds", {"amount": 5})
        gate.decide("approve")
        eventually(lambda: "waits for the bucket" in gate.actions()[0].detail)
        assert gate.ask("POST", "/billing/quotes/1", {"amount": 5})[0] == 200
        assert gate.service.effects() == []
        minio.start()
        assert reply.result(60)[0] == 200
        assert any(gate.actions()[0].id in name for name in minio.objects())

        gate.scheduler.call(control.FENCE, transit.Loss(host="alpha"))
        gate.instance.vm, vm = None, gate.instance.vm  # it has no VM to be saved
        gate.scheduler.do(gate.scheduler.backup.ask_standing())
        gate.instance.vm = vm
        assert gate.ask("GET", "/billing/orders")[0] == 403
