"""What a host loses, the bucket keeps. Against a real MinIO."""

import shutil

import msgspec
import pytest

from fleetspec.contract import control
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.lifecycle import checkpoints
from fleetspec.scheduler.system.errors import OperationError
from tests.native.hosts import CLERK, Served
from tests.support.buckets import minio, section, server  # noqa: F401 (fixtures)


@pytest.fixture
def bucket(minio):  # noqa: F811
    return minio


@pytest.fixture
def site(sites, bucket):
    """Only alpha has the instance's image, so a recovery needs its blob."""
    site = sites(backup=section(bucket))
    image = site.root / "alpha-storage/artifacts/image-1"
    image.mkdir(parents=True)
    (image / "image.squashfs").write_bytes(b"an image")
    site.start()
    site.write("planted-fact")
    return site


def blobs(bucket):
    return [name for name in bucket.objects() if "/blobs/" in name]


def without_costs(bucket):
    return {name: content for name, content in bucket.objects().items() if "/costs/" not in name}


def lose_storage(site):
    site.schedulers["alpha"].close()
    shutil.rmtree(site.root / "alpha-storage")
    site.schedulers["alpha"] = Served(site.root / "alpha")


def scheduled_checkpoint(site):
    return site.schedulers["alpha"].on(
        CLERK, lambda host, instance: checkpoints.create(host, instance, "scheduled")
    )


def restore_on_beta(site, checkpoint):
    site.call("beta", control.QUARANTINE, instance=CLERK)  # so that the restore boots no VM
    site.call("beta", control.RESTORE, instance=CLERK, snapshot=checkpoint.id)


@pytest.mark.parametrize("lists_blobs", [True, False], ids=["record", "earlier record"])
def test_an_empty_host_deletes_nothing_that_old_backups_need(site, bucket, lists_blobs):
    site.back_up()
    if not lists_blobs:
        ((name, record),) = (x for x in bucket.objects().items() if "/records/" in x[0])
        fields = msgspec.msgpack.decode(record)
        fields.pop("blobs", None)
        bucket.client.put(name, msgspec.msgpack.encode(fields))
    before = without_costs(bucket)
    lose_storage(site)
    for host in ("alpha", "beta", "alpha"):
        site.back_up(host)
    assert without_costs(bucket) == before
    (report,) = site.recover()
    assert (report.failure, site.facts()) == (None, ["planted-fact"])


def test_a_blob_goes_with_the_last_record_that_needs_it(site, bucket):
    site.back_up()
    lose_storage(site)
    site.back_up()
    assert len(blobs(bucket)) == 1
    site.command("host", "prune-backups", "--yes")
    site.back_up()
    assert blobs(bucket) == []


def test_a_blob_stays_while_the_record_of_a_moved_instance_needs_it(site, bucket):
    site.back_up()
    site.apply(alpha="draining")
    site.back_up()
    assert len(blobs(bucket)) == 1


def test_damage_that_reaches_the_bucket_leaves_the_scheduled_checkpoint_there(site):
    daily = scheduled_checkpoint(site)
    for damage in ("damage", "more-damage"):
        site.write(damage)
        site.back_up()
    site.recover()
    assert site.facts() == ["planted-fact", "damage", "more-damage"]
    restore_on_beta(site, daily)
    assert site.facts() == ["planted-fact"]


def test_files_that_a_host_loses_stay_in_the_bucket(site, bucket):
    daily = scheduled_checkpoint(site)
    site.write("later")
    site.back_up()
    storage = site.root / "alpha-storage"
    (directory,) = storage.glob(f"instances/*/snapshots/{daily.id}")
    shutil.rmtree(directory)
    shutil.rmtree(storage / "artifacts/image-1")
    for fact in ("still-later", "last"):
        site.write(fact)
        site.back_up()
    assert len(blobs(bucket)) == 1
    site.recover()
    restore_on_beta(site, daily)
    assert site.facts() == ["planted-fact"]


@pytest.mark.parametrize("request_kind", ["get", "download"])
def test_a_partial_recovery_gives_nothing_up_for_an_outage(site, request_kind, monkeypatch):
    working = getattr(Bucket, request_kind)

    async def failing(self, name, *arguments):
        if name.startswith(("records/", "instances/")):
            raise OperationError("unavailable", "the store did not answer in time")
        return await working(self, name, *arguments)

    facts = site.facts(host="alpha")
    site.back_up()
    with monkeypatch.context() as patched:
        patched.setattr(Bucket, request_kind, failing)
        (report,) = site.recover(partial=True)
    assert "did not answer" in report.failure
    site.recover()
    assert site.facts() == facts


def test_a_partial_recovery_gives_up_a_backup_that_lacks_a_blob(site, bucket):
    site.back_up()
    for name in blobs(bucket):
        bucket.client.delete(name)
    (report,) = site.recover(partial=True)
    assert "is missing from the bucket" in report.failure
    assert site.call("beta", control.INSTANCE, instance=CLERK).state == "new"


@pytest.mark.parametrize("keeps_the_backup", [True, False])
def test_storage_from_an_older_copy_replaces_no_later_backup(site, keeps_the_backup):
    storage, copy = site.root / "alpha-storage", site.root / "copy"
    site.back_up()
    shutil.copytree(storage, copy)
    site.write("later")
    site.back_up()
    site.schedulers["alpha"].close()
    shutil.rmtree(storage)
    copy.rename(storage)
    site.schedulers["alpha"] = Served(site.root / "alpha")

    for fact in ("diverged", "further"):
        site.write(fact)
        assert "is later than this host's storage" in site.call("alpha", control.BACK_UP).failure
    if not keeps_the_backup:
        (receipt,) = storage.glob("instances/*/backup.json")
        receipt.unlink()
        site.back_up()
    site.recover()
    assert site.facts()[1:] == (["later"] if keeps_the_backup else ["diverged", "further"])
