"""Long sleepers leave the host once their backup is verified, and come back when needed."""

import pytest

from fleetspec.contract import control
from tests.sim import fleets
from tests.sim.internals import Refused

NAME = "sales/crowd/1"


def spec(cold_after="10m", **sections):
    suspend = {"cold_after": cold_after} if cold_after else {}
    return fleets.spec(["alpha"], durable="host", suspend=suspend, failover=None, **sections)


@pytest.fixture
def sim(simulate):
    sim = simulate(spec())
    sim.write(NAME, "early")
    sim.call(control.CHECKPOINT, instance=NAME, snapshot="early")
    sim.write(NAME, "late")
    sim.call(control.SLEEP, instance=NAME)
    return sim


def local_files(sim):
    found = (path for path in sim.host.storage.glob("instances/**/*") if path.is_file())
    return {"log" if path.parent.name == "log" else path.name for path in found}


def require_whole(sim):
    reply = sim.request(NAME)
    assert (reply.memory, reply.disk, reply.notice) == ({"early", "late"}, ["early", "late"], None)


def test_a_long_sleeper_lives_in_the_bucket_and_a_request_brings_it_back(sim):
    sim.advance(540)
    assert not sim.info(NAME).cold
    sim.advance(200)
    assert (sim.info(NAME).state, sim.call(control.STATUS).cold_instances) == ("asleep", 1)
    small = {"key", "instance.json", "backup.json", "manifest.json", "pinned", "log", "agent.log"}
    assert local_files(sim) <= small
    sim.crash()
    sim.advance(7200)
    assert sim.info(NAME).cold and sim.call(control.STATUS).problems == ()
    require_whole(sim)
    assert (len(sim.events("fetch")), sim.guests.replayed) == (1, [])
    sim.advance(900)
    sim.call(control.RESTORE, instance=NAME, snapshot="early")
    assert (sim.request(NAME).memory, len(sim.events("fetch"))) == ({"early"}, 2)


@pytest.mark.parametrize("part", ["layers/", "packs/", "vmstate"])
def test_files_stay_until_a_damaged_copy_has_been_replaced_and_verified(sim, part):
    sim.advance(300)
    name = next(each for each in sim.store.names("instances/") if part in each)
    sound = sim.store.objects[name][0]
    sim.store.objects[name] = (sound[:-1] + bytes([sound[-1] ^ 1]), 0)
    assert sim.kernel.run(600, lambda: sim.store.objects[name][0] == sound)
    sim.advance(1)
    assert not sim.info(NAME).cold
    assert "was damaged in the bucket" in str(sim.call(control.STATUS).warnings)
    sim.advance(120)
    assert sim.info(NAME).cold
    require_whole(sim)


@pytest.mark.parametrize("step", ["cold.verified", "cold.committed", "cold.downloaded"])
def test_a_crash_at_any_step_loses_nothing(sim, step):
    crash = sim.crash_at(step)
    sim.advance(800)
    sim.begin_request(NAME).wait()
    assert crash.reached
    require_whole(sim)


def test_a_wake_during_the_verification_keeps_it_on_the_host(sim):
    stalled = sim.pause_at("cold.verified")
    sim.at("cold.verified", lambda host: host.begin_request(NAME, "meanwhile"))
    stalled.wait(900)
    stalled.resume()
    sim.advance(5)
    assert sim.request(NAME).disk == ["early", "late", "meanwhile"]


def test_an_outage_refuses_a_request_and_starts_nothing_blank(sim):
    sim.advance(800)
    sim.host.bucket_fault = "refusing"
    with pytest.raises(Refused) as refused:
        sim.request(NAME)
    assert refused.value.code == "unavailable"
    sim.host.bucket_fault = None
    require_whole(sim)


def test_keys_rotate_and_checkpoints_expire_without_a_fetch(simulate):
    policies = {"snapshot_policies": {"brief": {"keep": {"within": "30m"}}}}
    document = spec(**policies)
    document["tenants"]["sales"]["agents"]["crowd"]["snapshots"] = "brief"
    sim = simulate(document)
    sim.write(NAME, "early")
    old = sim.call(control.CHECKPOINT, instance=NAME).id
    sim.write(NAME, "late")
    sim.call(control.CHECKPOINT, instance=NAME)
    sim.advance(900)
    assert sim.info(NAME).cold and any(old in name for name in sim.store.names())
    tenant = document["tenants"]["sales"]
    for keys in ([{"env": "NEW"}, tenant["key"]], {"env": "NEW"}):
        tenant["key"] = keys
        sim.apply(document)
        sim.advance(1000)
    assert not any(f"snapshots/{old}" in name for name in sim.store.names())
    assert (sim.events("fetch"), sim.call(control.STATUS).problems) == ([], ())
    require_whole(sim)


def test_an_erasure_fetches_nothing_and_leaves_nothing(sim):
    sim.advance(800)
    assert sim.call(control.ERASURE, instance=NAME).unreached == ()
    assert (sim.events("fetch"), sim.store.names("instances/"), local_files(sim)) == ([], [], set())


def test_the_bucket_cannot_be_left_while_it_has_the_only_copy(sim):
    sim.advance(800)
    with pytest.raises(Refused, match="only copy is in the earlier bucket: 1"):
        sim.apply(spec(None, backup=None))
    sim.apply(spec(None))
    sim.advance(120)
    sim.apply(spec(None, backup=None))
    require_whole(sim)


def test_a_backup_that_has_vanished_is_reported_and_not_replaced_by_an_empty_one(sim):
    sim.advance(800)
    saved, sim.store.objects = sim.store.objects, {}
    sim.advance(120)
    assert "it is cold, and this bucket lacks its files" in str(sim.call(control.STATUS).problems)
    with pytest.raises(Refused, match="lacks its files"):
        sim.request(NAME)
    sim.store.objects |= saved
    require_whole(sim)
