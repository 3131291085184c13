"""Everything that a released fleetspec stored opens whole. tests/vm has the real upgrade."""

import asyncio
import contextlib
import json
import sqlite3
import time

import msgspec
import pytest
from redis import Redis as RedisClient

from fleetspec.contract import control
from fleetspec.contract.actions import Action, Intent
from fleetspec.contract.host import Applied
from fleetspec.contract.manifest import Platform, Template
from fleetspec.guest import image
from fleetspec.placement.lock import parse_lock
from fleetspec.planning import planfile, release
from fleetspec.scheduler.actions import payloads
from fleetspec.scheduler.actions.errand import Reply
from fleetspec.scheduler.backup import records, uploads
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.groups import store_inventory
from fleetspec.scheduler.lifecycle import recovery, templates
from fleetspec.scheduler.lifecycle.running_vm import Pages
from fleetspec.scheduler.migration import exports
from fleetspec.scheduler.network import parking
from fleetspec.scheduler.snapshots import frames
from fleetspec.scheduler.stores import naming
from fleetspec.scheduler.stores.client import Stores
from fleetspec.scheduler.system import files
from tests.native.bare_scheduler import Scheduler
from tests.stores.harness import Blocking, fresh, store
from tests.support import released
from tests.support.buckets import section
from tests.support.released import ANN, ANNS_FACTS, BOB
from tests.support.stores import Minio, Postgres, Redis


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The clock is set to just after the files were written, since old records expire."""
    directory = released.unpack(tmp_path / "released")
    written = json.loads((directory / "storage/backup.json").read_text())["began"]
    clock, age = time.time, time.time() - written - 60
    monkeypatch.setattr(time, "time", lambda: clock() - age)
    return directory


@pytest.fixture
def scheduler(stored):
    with contextlib.closing(Scheduler(stored / "release")) as running:
        yield running


def test_instances_and_their_checkpoints_open(scheduler):
    assert {each.name for each in scheduler.call(control.INSTANCES)} == {ANN, BOB}
    assert scheduler.disk(ANN).read_text().split() == ANNS_FACTS
    listed = scheduler.call(control.SNAPSHOTS, instance=ANN)
    reasons = ["asked", "asked", "restart", "before-restore", "scheduled", "backup"]
    assert [each.reason for each in listed] == reasons
    assert (listed[0].name, listed[1].pinned) == ("named", True)
    assert [each.problem for each in scheduler.call(control.VERIFY, instance=ANN)] == [None] * 6
    assert scheduler.call(control.HEALTH).handovers == {"sales/clerk/00": "beta"}
    assert scheduler.call(control.STATUS).backup.behind < 3600


def test_a_lost_database_is_rebuilt_from_the_stored_rows_and_manifests(stored):
    (stored / "storage/state.db").unlink()
    with contextlib.closing(Scheduler(stored / "release")) as scheduler:
        for directory in (stored / "storage/instances").iterdir():
            scheduler.do(recovery._index_or_discard(scheduler.host, directory))
        assert len(scheduler.call(control.SNAPSHOTS, instance=ANN)) == 6
        assert scheduler.disk(BOB).read_text().split() == ["his"]


def test_the_ledger_and_its_payloads_open(scheduler):
    done, *others = (each.action for each in scheduler.call(control.ACTIONS, closed=True))
    assert [each.state for each in (done, *others)] == ["done", "pending", "dispatching"]

    async def load(host, instance):
        bodies = [payloads.load(instance, done.id, kind).body for kind in (Intent, Reply)]
        return bodies, host.ledger.tokens_today("sales"), len(host.ledger.restores(instance.row.id))

    assert scheduler.on(ANN, load) == ([b"planted arguments", b"the reply"], 1234, 1)


def test_the_audit_trail_and_the_meter_open(scheduler):
    events = scheduler.call(control.AUDIT, instance=ANN, action="checkpoint")
    assert [event.outcome for event in events] == ["ok"] * 6
    (use,) = (each for each in scheduler.call(control.USE, since=0).agents if each.wakes)
    assert (use.agent, use.wakes, use.delay) == ("clerk", 1, pytest.approx(0.5))
    assert use.awake == pytest.approx(2 + use.checkpointing)


def test_a_backup_is_recovered(stored, sites):
    with Minio() as minio:
        for path in (stored / "bucket").rglob("*"):
            if path.is_file():
                minio.client.put(str(path.relative_to(stored / "bucket")), path.read_bytes())
        backup = section(minio) | {"url": "s3://vault/backups"}
        secrets = {"SALES_KEY": released.TENANT_KEY}
        site = sites({"per_user": {"max": 9}}, secrets=secrets, backup=backup)
        assert {(each.instance, each.failure) for each in site.recover()} == {
            (ANN, None),
            (BOB, None),
        }
        assert (site.facts(ANN), site.facts(BOB)) == (ANNS_FACTS, ["his"])
        verified = site.call("beta", control.VERIFY, instance=ANN)
        assert [each.problem for each in verified] == [None] * 6
        actions = site.call("beta", control.ACTIONS, closed=True)
        assert [each.action.state for each in actions] == ["done", "withdrawn", "unknown"]
        drive = site.root / "beta-storage/artifacts/image-1/image.squashfs"
        assert drive.read_bytes() == b"the image"


def test_the_captures_of_stores_restore(tmp_path):
    captures = released.unpack(tmp_path) / "captures"
    with Postgres() as postgres, Redis("valkey") as redis, asyncio.Runner() as runner:
        client = Blocking(runner.run, Stores(), tmp_path)
        memory = store("postgres", postgres.url)
        cache = store("redis", redis.url, "cache", instance=memory.instance)
        files, token = {name: captures / name for name in ("memory", "cache")}, fresh()
        try:
            client.stage([memory, cache], files, token)
            client.switch([memory, cache], files, token)
            expected = json.loads((captures / "fingerprints.json").read_text())
            assert client.fingerprints([memory, cache]) == expected
            assert postgres.sql("TABLE facts", client.url(memory)) == "1|kept"
            with RedisClient.from_url(client.url(cache), protocol=2) as guest:
                assert guest.lrange(f"{naming.place(cache)}facts", 0, -1) == [b"kept", b"too"]
        finally:
            client.close()


def differences(new, old, path=""):
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from differences(new.get(key, ...), value, f"{path}/{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(new) == len(old):
        for pair in zip(new, old, strict=True):
            yield from differences(*pair, path)
    elif new != old:
        yield path


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("applied.json", Applied),
        ("connections.json", parking._Ticket),
        ("files.json", release.ReleaseManifest),
        ("footprint.json", store_inventory._Inventory),
        ("pages.json", Pages),
        ("plan.json", planfile.Plan),
        ("template.json", Template),
    ],
)
def test_no_field_of_a_record_is_lost(stored, name, kind):
    lost = lost_fields(msgspec.json, (stored / "records" / name).read_bytes(), kind)
    assert lost <= {"/routed", "/template/routed"}  # Every released template has a route.


def lost_fields(codec, content, kind):
    """A renamed field that has a default would decode without an error, and lose its value."""
    again = codec.encode(codec.decode(content, type=kind))
    return set(differences(codec.decode(again), codec.decode(content)))


def test_no_field_of_the_ledger_or_of_a_payload_is_lost(stored, scheduler):
    with contextlib.closing(sqlite3.connect(stored / "storage/ledger.db")) as ledger:
        rows = [row for (row,) in ledger.execute("SELECT row FROM actions")]
    assert [lost_fields(msgspec.json, row, Action) for row in rows] == [set()] * 3
    ann = scheduler.do(scheduler.host.registry.find(ANN))
    for suffix, kind in ((".intent", Intent), (".reply", Reply)):
        path = min((ann.directory / "actions").glob(f"*{suffix}"))
        content = b"".join(frames.unseal(path, ann.vault().key))
        assert not lost_fields(msgspec.msgpack, content, kind)


def test_no_field_of_a_bucket_record_or_of_an_export_is_lost(stored, scheduler):
    ann = scheduler.do(scheduler.host.registry.find(ANN))
    (record,) = (stored / "bucket").rglob(f"records/{ann.row.id}")
    (export,) = (stored / "bucket").rglob(f"{ann.row.id}/parcel-*")
    sealed = msgspec.msgpack.decode(record.read_bytes())["contents"]
    for content, kind in (
        (record.read_bytes(), records.Entry),
        (frames.unseal_small(sealed, ann.vault().key), records.Contents),
    ):
        assert not lost_fields(msgspec.msgpack, content, kind)
    content = frames.unseal_small(export.read_bytes(), ann.vault().key)
    # The one intended change is that a named checkpoint, which 176145e left unpinned, is pinned.
    assert lost_fields(msgspec.msgpack, content, exports.Export) == {"/checkpoints/info/pinned"}


@pytest.mark.parametrize(("warm", "key"), [(False, "08af8ce9fc5cceee"), (True, "66cef207d603066b")])
def test_an_unchanged_agent_keeps_its_template(scheduler, monkeypatch, warm, key):
    """176145e made the first key. 1e0df9f made the second, which also covers `after_restore`."""
    host = scheduler.host
    platform = Platform(architecture="x86_64", cpu="a cpu", kernel="6.12")
    monkeypatch.setattr(type(host.vmm), "platform", platform)
    monkeypatch.setattr(templates, "_find", lambda _, wanted: wanted)
    agent = host.release.agents["sales", "clerk"]
    assert scheduler.do(templates.obtain(host, None, agent, 2**31, warm=warm)) == key


@pytest.mark.parametrize(
    ("name", "signature"), [(ANN, "a6079edc41a52d2c"), (BOB, "22c77be695140eca")]
)
def test_an_unchanged_instance_is_not_backed_up_again(scheduler, monkeypatch, name, signature):
    """1e0df9f made these. Those of 176145e differ on purpose, as its records list no blobs.

    If a new field of the row breaks this, add its name to `uploads._LATER_FIELDS`.
    """
    monkeypatch.setattr(files, "stamp", lambda _: "a stamp")  # A real one holds an inode number.

    async def sign(host, instance):
        bucket = Bucket(host.release, host.storage.artifacts)
        return uploads.Round(host, bucket, None, None, set())._signature(instance)

    assert scheduler.on(name, sign) == signature


def test_a_lock_of_format_2_opens(stored):
    placement = parse_lock((stored / "records/fleet.lock").read_text(), "fleet.lock").placement
    assert placement.instances == {"sales/clerk": "beta", "sales/temp": "beta"}
    assert placement.origins == {"sales/clerk": ("alpha",)}
    assert placement.abandoned == {"sales/temp": ("alpha",)}


def test_the_settings_of_a_container_image_open(stored):
    program = image.program({"command": [], "env": {}, "workdir": ""}, stored / "records")
    assert (program.command, program.env) == (["serve", "--port=8080"], {"MODE": "a"})
    assert (program.workdir, program.user.uid) == ("/app", 1234)
