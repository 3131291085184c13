"""Bit rot: bytes that change while their file's size and times stay as they were."""

import asyncio
import errno
import time
from unittest import mock

import pytest

from fleetspec.contract import control
from fleetspec.scheduler.controllers import scrubber
from fleetspec.scheduler.lifecycle import checkpoints as taking
from fleetspec.scheduler.lifecycle import verification
from fleetspec.scheduler.migration import exports
from fleetspec.scheduler.snapshots import blobs, digests
from fleetspec.scheduler.state.agenda import Agenda
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.ssh.errors import RefusedError
from tests.native.hosts import CLERK
from tests.native.sleepers import change_row, checkpoints, listen_for_alerts, put_to_sleep
from tests.support.stores import Minio


@pytest.fixture
def flip(monkeypatch):
    """Flips a bit, and hides that write, but no later one, from the file's stamp."""
    real, hidden = files.stamp, {}
    monkeypatch.setattr(files, "stamp", lambda path: hidden.get(real(path), real(path)))

    def flip(path):
        before, content = files.stamp(path), path.read_bytes()
        path.write_bytes(bytes([content[0] ^ 1]) + content[1:])
        hidden[real(path)] = before

    return flip


@pytest.fixture
def site(sites):
    site = sites()
    site.start()
    site.write("a fact")
    site.template = put_to_sleep(site)
    site.disk = site.schedulers["alpha"].disk(CLERK)
    return site


def scrub(site, before=None):
    """By default everything is due."""
    scheduler = site.schedulers["alpha"]

    async def one_round(manager):
        await scrubber.scrub(manager, Agenda(manager.database), before or time.time() + 60)

    scheduler.do(one_round(scheduler.host))


def check_for_wake(site):
    def check(host, instance):
        vault = instance.vault()
        return asyncio.to_thread(verification.verified, host, instance, vault, instance.row.sleep)

    return site.schedulers["alpha"].on(CLERK, check)


def problems(site):
    return " ".join(site.call("alpha", control.STATUS).problems)


@pytest.mark.parametrize("which", ["disk", "template"])
def test_rot_is_reported_once_and_holds_the_wake_until_the_file_is_put_back(site, flip, which):
    path, alerts = getattr(site, which), listen_for_alerts(site)
    sound = path.read_bytes()
    scrub(site)
    assert "damaged" not in problems(site)
    flip(path)
    check_for_wake(site)  # the stamp alone does not show it
    scrub(site)
    scrub(site)
    assert alerts() == ["damage found"]
    site.restart("alpha")
    assert f"{path} is damaged" in problems(site)
    with pytest.raises(RefusedError, match=str(path)):
        check_for_wake(site)
    path.unlink()
    path.write_bytes(sound)
    check_for_wake(site)


@pytest.mark.parametrize("which", ["disk", "template"])
def test_rot_that_verify_finds_also_holds_the_wake(site, flip, which):
    flip(getattr(site, which))
    assert site.call("alpha", control.VERIFY, instance=CLERK)[0].problem
    with pytest.raises(RefusedError, match=str(getattr(site, which))):
        check_for_wake(site)


def test_a_file_is_hashed_once_in_a_period_also_across_restarts(site):
    def hashed(before):
        with mock.patch.object(digests, "still_matches", wraps=digests.still_matches) as spy:
            scrub(site, before)
        assert all(call.args[2] == scrubber.BYTES_PER_SECOND for call in spy.call_args_list)
        return {call.args[0] for call in spy.call_args_list}

    assert hashed(time.time() - scrubber.EVERY) == set()
    change_row(site, since=time.time() - 2 * scrubber.EVERY)
    assert hashed(time.time() - scrubber.EVERY) == {site.disk}
    assert hashed(time.time() + 60) == {site.disk, site.template}
    site.restart("alpha")
    assert hashed(time.time() - scrubber.EVERY) == set()


def test_a_disk_that_cannot_be_read_counts_as_damaged(site):
    with mock.patch.object(files, "read_at", side_effect=OSError(errno.EIO, "I/O error")):
        scrub(site)
    assert f"{site.disk} is damaged" in problems(site)


def test_writes_after_a_wake_during_the_scrub_are_not_damage(site):
    real = digests.still_matches

    def wake_meanwhile(path, digest, *pace):
        if path == site.disk:
            change_row(site, sleep=None)
            site.write("awake")
        return real(path, digest, *pace)

    with mock.patch.object(digests, "still_matches", wake_meanwhile):
        scrub(site)
    assert "damaged" not in problems(site)


@pytest.mark.parametrize("scrubbed", [False, True])
@pytest.mark.parametrize("reason", ["scheduled", "restart", control.FOR_BACKUP, control.FOR_MOVE])
def test_a_rotten_disk_enters_no_checkpoint_or_backup(site, flip, reason, scrubbed):
    def save(host, instance):
        if reason in (control.FOR_BACKUP, control.FOR_MOVE):
            return exports.bring_up_to_date(host, instance, reason)
        return taking.create(host, instance, reason, salvage=reason == "restart")

    flip(site.disk)
    if scrubbed:
        scrub(site)
    with pytest.raises(RefusedError, match=str(site.disk)):
        site.schedulers["alpha"].on(CLERK, save)
    assert checkpoints(site) == [] and f"{site.disk} is damaged" in problems(site)
    with pytest.raises(RefusedError, match=str(site.disk)):
        check_for_wake(site)


def test_a_recovery_gets_the_last_sound_backup_and_the_pins_as_they_were(sites, flip):
    with Minio() as minio:
        keys = {"access_key": {"env": "ID"}, "secret_key": {"env": "KEY"}}
        site = sites(backup={"url": "s3://vault/rot", "endpoint": minio.url, **keys})
        site.start()
        for name in ("kept", "freed"):
            site.call("alpha", control.CHECKPOINT, instance=CLERK, snapshot=name)
        site.call("alpha", control.PIN, instance=CLERK, snapshot="freed", pinned=False)
        site.write("sound")
        site.back_up()
        site.write("later")
        put_to_sleep(site)
        flip(site.schedulers["alpha"].disk(CLERK))
        assert "is damaged" in site.call("alpha", control.BACK_UP).failure
        site.recover()
        assert site.facts() == ["sound"]
        recovered = checkpoints(site, host="beta")
        assert {c.name: c.pinned for c in recovered if c.name} == {"kept": True, "freed": False}


def test_a_restore_replaces_a_rotten_disk_and_labels_the_copy_that_it_keeps(site, flip):
    site.call("alpha", control.CHECKPOINT, instance=CLERK, snapshot="sound")
    flip(site.disk)
    change_row(site, quarantined=True)  # a restore then starts no VM
    undo = site.call("alpha", control.RESTORE, instance=CLERK, snapshot="sound").undo
    assert site.schedulers["alpha"].disk(CLERK).read_text() == " a fact"
    kept = site.call("alpha", control.SHOW, instance=CLERK, snapshot=undo).manifest
    assert (kept["template"], kept["note"]) == (None, "the disk alone: it is damaged")


def test_a_rotten_template_keeps_its_sound_name_and_never_leaves_the_host(site, flip, tmp_path):
    remembered = site.schedulers["alpha"].host.digests
    sound = remembered.of(site.template)
    flip(site.template)
    scrub(site)
    assert remembered.of(site.template) == sound
    with pytest.raises(OperationError, match="does not match"):
        blobs.seal(site.template, sound, tmp_path / "blob")
    assert not (tmp_path / "blob").exists()
