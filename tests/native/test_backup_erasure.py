"""Erasure reaches given-up backups, and names the buckets that it cannot reach."""

import re
from unittest import mock

import pytest

from fleetspec.contract import control
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.backup.collector import Collector
from tests.native.hosts import CLERK
from tests.support.buckets import minio, section, server  # noqa: F401 (fixtures)
from tests.support.stores import Postgres

ANN, BOB = f"{CLERK}/ann", f"{CLERK}/bob"


@pytest.fixture
def bucket(minio):  # noqa: F811
    return minio


@pytest.fixture
def site(sites, bucket):
    site = sites({"per_user": {"max": 9}}, backup=section(bucket))
    site.ids = {name: site.start(name) for name in (ANN, BOB)}
    site.ids["fork"] = site.start(f"{CLERK}/fork-1", forked_from=site.ids[ANN])
    for name in (ANN, BOB, f"{CLERK}/fork-1"):
        site.write("planted-fact", name)
    site.back_up()
    return site


def ids_in(bucket):
    return set(re.findall(r"/(?:records|instances)/(\w+)", " ".join(bucket.objects())))


def give_up_all(site, bucket):
    for name in bucket.objects():
        if "/packs/" in name:
            bucket.client.put(name, b"damaged")
    site.recover(partial=True)


def erase(site, name, **options):
    return site.command("agent", "erase", name, "--yes", **options)


@pytest.mark.parametrize("came_back", [True, False], ids=["used again", "never used again"])
def test_erasure_deletes_the_given_up_backups_of_that_name(site, bucket, came_back):
    give_up_all(site, bucket)
    if came_back:
        site.start(ANN, "beta")
        site.back_up("beta")
    assert erase(site, ANN).stdout.splitlines() == [f"erased {ANN}", f"erased {CLERK}/fork-1"]
    assert ids_in(bucket) == {site.ids[BOB]}


def test_a_hosts_own_erasure_deletes_them_too_but_spares_a_later_instance(site, bucket):
    """Expiry and `--allow-destroy` erase in this way."""
    give_up_all(site, bucket)
    site.start(ANN, "beta")
    site.call("beta", control.ERASURE, instance=ANN)
    later = site.start(ANN, "beta")
    site.restart("beta")
    site.back_up("beta")
    assert ids_in(bucket) == {site.ids[BOB], later}


def test_a_later_erasure_reads_only_the_records_that_may_be_of_its_name(site, bucket, monkeypatch):
    def erase_and_back_up(name):
        site.start(name, "beta")
        site.call("beta", control.ERASURE, instance=name)
        read.clear()
        site.back_up("beta")

    async def noting(self, name, *arguments):
        read.append(name)
        return await get(self, name, *arguments)

    give_up_all(site, bucket)
    read, get = [], Bucket.get
    monkeypatch.setattr(Bucket, "get", noting)
    monkeypatch.setattr(Collector, "collect", mock.AsyncMock())  # It reads records too.
    erase_and_back_up(f"{CLERK}/cy")
    assert f"records/{site.ids[BOB]}" in read
    erase_and_back_up(ANN)
    assert f"records/{site.ids[BOB]}" not in read
    assert ids_in(bucket) == {site.ids[BOB]}


def test_a_given_up_backup_that_cannot_be_reached_or_read_is_reported(site, bucket):
    give_up_all(site, bucket)
    bucket.kill()
    assert "any given-up backup of it" in str(erase(site, ANN, fails=True).exception)
    bucket.start()
    site.secrets["SALES_KEY"] = "the tenant's next key, of enough bytes"
    site.prepare()
    assert f"the backup {site.ids[ANN]}, which may be" in str(
        erase(site, ANN, fails=True).exception
    )


def test_the_stores_of_a_given_up_instance_are_erased_with_its_backup(sites, bucket):
    with Postgres() as postgres:
        group = {"consistency": "crash", "memory": {"type": "postgres", "url": {"env": "PG"}}}
        group |= dict.fromkeys(("models", "prompts", "tools", "vector_index"), "none")
        sections = {"backup": section(bucket), "consistency_groups": {"g": group}}
        site = sites({"consistency_group": "g"}, secrets={"PG": postgres.url}, **sections)
        site.start()
        postgres.sql("CREATE TABLE facts ()", site.schedulers["alpha"].admit(CLERK)["MEMORY_URL"])
        site.write("saved")
        site.back_up()
        give_up_all(site, bucket)
        tables = "SELECT count(*) FROM pg_tables WHERE tablename = 'facts'"
        assert postgres.sql(tables) == "1"
        erase(site, CLERK)
        assert (postgres.sql(tables), ids_in(bucket)) == ("0", set())


@pytest.mark.parametrize("change", ["removed", "changed", "changed in an upgrade"])
def test_an_earlier_bucket_is_listed_until_the_operator_has_emptied_it(site, change):
    if change == "removed":
        del site.spec["backup"]
    else:
        site.spec["backup"]["url"] = "s3://vault/elsewhere"
    site.prepare()
    address = "s3://vault/some/where"
    if change == "changed in an upgrade":
        storage, address = site.root / "alpha-storage", "a bucket"
        (storage / "buckets").rename(storage / "not-written-by-earlier-releases")
    site.restart("alpha")
    said = str(erase(site, ANN, fails=True).exception)
    assert said.count(f"not reached: alpha: any backup of it in {address}") == 1
    (identity,) = re.findall(r"forget-bucket (\w+)", said)
    wrong = site.command("host", "forget-bucket", "../instances", "--yes", fails=True)
    assert "no host remembers" in str(wrong.exception)
    assert "alpha: forgot" in site.command("host", "forget-bucket", identity, "--yes").stdout
    site.restart("alpha")
    assert erase(site, BOB).stdout == f"erased {BOB}\n"


def test_erasures_are_done_in_an_earlier_bucket_when_it_is_named_again(site, bucket):
    backup = site.spec.pop("backup")
    site.prepare()
    erase(site, ANN, fails=True)
    site.spec["backup"] = backup
    site.prepare()
    site.back_up()
    assert ids_in(bucket) == {site.ids[BOB]}


def test_an_erasure_that_an_earlier_release_left_unfinished_is_done(site, bucket):
    give_up_all(site, bucket)
    (unerased := site.root / "beta-storage/unerased").mkdir()
    (unerased / site.ids[BOB]).write_text("9999999999")
    site.restart("beta")
    site.back_up("beta")
    assert ids_in(bucket) == {site.ids[ANN], site.ids["fork"]}
