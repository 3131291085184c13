"""Recurring work reads only the rows that are due, and still finds every one of those."""

import asyncio
import collections
import itertools
import os
import time

import msgspec
import pytest

from fleetspec.contract import control
from fleetspec.scheduler.backup import bucket, inventory
from fleetspec.scheduler.controllers import collector, expiry, scrubber, snapshot_policy
from fleetspec.scheduler.lifecycle import key_rotation, misfits
from fleetspec.scheduler.lifecycle.slots import Slots
from fleetspec.scheduler.state import agenda, database
from fleetspec.scheduler.telemetry import metering
from tests.sim import fleets
from tests.support import specs

ANN = "sales/clerk/ann"


def spec(every="1h", keep="2h", **agent):
    per_user = {"max": 10, "expire_after": "30d"}
    return specs.document(
        {"clerk": {"per_user": per_user, "snapshots": "tested", **agent}},
        snapshot_policies={"tested": {"every": every, "keep": {"within": keep}}},
    )


def add_sleepers(sim, count):
    """Put one real instance to sleep, and store copies of its row and its checkpoint's."""
    sim.write(ANN, "a fact")
    sim.call(control.SLEEP, instance=ANN)
    sim.call(control.CHECKPOINT, instance=ANN)
    sim.crash()  # The next scheduler records the digests of its secrets.
    instance_id, replace = sim.info(ANN).id, msgspec.structs.replace
    stored = sim.host.scheduler.manager.database
    row, (checkpoint,) = stored.instance(instance_id), stored.checkpoints(instance_id)
    rows = []
    for number in range(count):
        name = f"{number:016x}"
        rows.append(replace(row, id=name, key=f"user-{number}", uid=number))
        rows.append(replace(checkpoint, instance_id=name, info=replace(checkpoint.info, id=name)))
    sim.begin("add sleepers", lambda _: stored.save(*rows)).result()
    sim.crash()


@pytest.fixture
def decoded(monkeypatch):
    """Count the rows that the database decodes."""
    counts = collections.Counter()

    def counting(name, decode):
        def count(row):
            counts[name] += 1
            return decode(row)

        monkeypatch.setattr(database, name, count)

    for name in ("_instance", "_checkpoint"):
        counting(name, getattr(database, name))
    return counts


def checkpoints(sim):
    return [info for info in sim.call(control.SNAPSHOTS, instance=ANN) if info.kind == "checkpoint"]


def test_no_round_reads_a_sleeper_again(simulate, decoded, monkeypatch):
    monkeypatch.setattr(collector, "_EVERY_SECONDS", 100)
    monkeypatch.setattr(scrubber, "_ROUND_SECONDS", 100)
    sim = simulate(spec())
    add_sleepers(sim, 100)
    sim.advance(200)
    decoded.clear()
    sim.advance(610)
    assert decoded.total() == 0


def test_a_scheduled_checkpoint_is_taken_after_a_sleep_and_pruned_without_a_wake(simulate):
    sim = simulate(spec(every="10m", keep="30m"))
    sim.write(ANN, "a fact")
    sim.call(control.SLEEP, instance=ANN)
    sim.advance(700)
    (first,) = checkpoints(sim)
    sim.write(ANN, "another")
    sim.call(control.SLEEP, instance=ANN)
    sim.advance(700)
    _, second = checkpoints(sim)
    sim.call(control.PIN, instance=ANN, snapshot=first.id, pinned=True)
    sim.advance(1300)
    assert len(checkpoints(sim)) == 2
    sim.call(control.PIN, instance=ANN, snapshot=first.id, pinned=False)
    third = sim.call(control.CHECKPOINT, instance=ANN)
    sim.advance(100)
    assert [info.id for info in checkpoints(sim)] == [second.id, third.id]
    sim.advance(700)
    assert [info.id for info in checkpoints(sim)] == [third.id]


def test_a_disk_that_was_left_unscrubbed_in_one_round_is_scrubbed_when_due(simulate, monkeypatch):
    monkeypatch.setattr(scrubber, "EVERY", 1000)
    monkeypatch.setattr(scrubber, "_ROUND_SECONDS", 100)
    sim = simulate(spec())
    instance_id = sim.write(ANN, "a fact").instance_id
    sim.call(control.SLEEP, instance=ANN)
    directory = sim.host.storage / "instances" / instance_id
    sim.advance(900)
    assert not any(directory.rglob("scrubbed"))
    sim.advance(300)
    assert any(directory.rglob("scrubbed"))


def test_a_sleepers_payload_is_dropped_when_it_is_old(simulate, monkeypatch):
    monkeypatch.setattr(collector, "PAYLOAD_DAYS", 1000 / 86400)
    monkeypatch.setattr(collector, "_EVERY_SECONDS", 100)
    sim = simulate(spec())
    instance_id = sim.write(ANN, "a fact").instance_id
    payload = sim.host.storage / "instances" / instance_id / "actions" / "one.intent"
    payload.parent.mkdir()
    payload.touch()
    os.utime(payload, (sim.kernel.wall_time(),) * 2)
    sim.call(control.SLEEP, instance=ANN)
    sim.advance(900)
    assert payload.exists()
    sim.advance(300)
    assert not payload.exists()


@pytest.mark.parametrize(
    ("owner", "name", "shown"),
    [(expiry, "expire", "expiry"), (snapshot_policy.Agenda, "visit_gently", "snapshot policy")],
)
def test_a_round_that_raises_shows_in_status(simulate, monkeypatch, owner, name, shown):
    async def fail(*_):
        raise OSError(5, "Input/output error")

    sim = simulate(spec())
    sim.request(ANN)
    monkeypatch.setattr(owner, name, fail)
    sim.advance(610)
    expected = f"its {shown} of sales/clerk failed"
    assert any(line.startswith(expected) for line in sim.call(control.STATUS).problems)


def test_a_long_first_pass_rests_and_delays_no_running_agents_checkpoint(simulate, monkeypatch):
    monkeypatch.setattr(agenda, "UNPACED_ROWS", 20)
    monkeypatch.setattr(time, "thread_time", itertools.count().__next__)
    monkeypatch.setattr(agenda, "_LONGEST_REST", 20)
    sim = simulate(spec(every="1m"))
    sim.write("sales/clerk/zoe", "a fact")  # The pass reaches this key last.
    sim.machine("sales/clerk/zoe").guest.holds = 1
    add_sleepers(sim, 300)
    visited, visit = set(), snapshot_policy.Follower._visit
    monkeypatch.setattr(
        snapshot_policy.Follower, "_visit", lambda self, r: visited.add(r.id) or visit(self, r)
    )
    sim.advance(120)
    assert sim.call(control.SNAPSHOTS, instance="sales/clerk/zoe") and len(visited) < 200
    sim.advance(400)
    assert len(visited) == 302


def test_a_reload_reads_only_changed_rows_unless_the_agent_is_dropped(simulate, decoded):
    sim = simulate(spec())
    add_sleepers(sim, 100)
    sim.advance(100)
    decoded.clear()
    sim.apply(spec(env={"MODE": "b"}))
    assert decoded.total() < 10
    sim.apply(specs.document({"other": {}}))
    assert "and 96 more instances" in str(sim.call(control.STATUS).problems)
    sim.apply(spec())
    assert "no longer in the spec" not in str(sim.call(control.STATUS).problems)


def test_a_reload_that_drops_many_sleepers_checks_most_of_them_later(
    simulate, decoded, monkeypatch
):
    monkeypatch.setattr(database, "_PAGE", 10)
    monkeypatch.setattr(misfits, "CHECKED_IN_RELOAD", 10)
    monkeypatch.setattr(Slots, "lull", lambda _: asyncio.sleep(1))  # as on a busy host
    sim = simulate(spec())
    add_sleepers(sim, 200)
    sim.advance(500)
    decoded.clear()
    sim.apply(specs.document({"other": {}}))
    assert decoded.total() < 40
    assert "still being compared" in str(sim.call(control.STATUS).warnings)
    sim.advance(30)
    decoded.clear()
    status = sim.call(control.STATUS)
    assert decoded.total() <= misfits.SAMPLED
    assert "still being compared" not in str(status.warnings)
    assert "and 196 more instances" in status.problems[-1]
    sim.call(control.ERASURE, instance=ANN)
    assert "and 195 more instances" in sim.call(control.STATUS).problems[-1]


def with_keys(*names):
    document = spec()
    document["tenants"]["sales"]["key"] = [{"env": name} for name in names]
    return document


def test_a_key_rotation_is_counted_and_ended_without_reading_rows(simulate, decoded):
    sim = simulate(spec())
    names = [f"sales/clerk/{number}" for number in range(6)]
    for name in names:
        sim.write(name, "a fact")
        sim.call(control.SLEEP, instance=name)
    sim.apply(with_keys("NEW_KEY", "SALES_KEY"))
    assert "instances are still being moved" in str(sim.call(control.STATUS).warnings)
    sim.advance(30)
    decoded.clear()
    assert "still being moved" not in str(sim.call(control.STATUS).warnings)
    assert decoded.total() == 0
    sim.apply(with_keys("NEW_KEY"))
    assert decoded["_instance"] < 2 * len(names)  # the check against the spec, and no search
    assert sim.request(names[-1]).memory == {"a fact"}


def test_a_key_that_is_dropped_during_its_rotation_strands_no_sleeper(simulate, monkeypatch):
    monkeypatch.setattr(key_rotation, "rotate", lambda _: asyncio.sleep(0))
    sim = simulate(spec())
    sim.write(ANN, "a fact")
    sim.call(control.SLEEP, instance=ANN)
    sim.apply(with_keys("NEW_KEY", "SALES_KEY"))
    sim.apply(with_keys("NEW_KEY"))
    assert sim.call(control.STATUS).problems == ()
    assert sim.request(ANN).memory == {"a fact"}


def test_status_counts_each_tenants_states_without_reading_rows(simulate, decoded):
    sim = simulate(spec())
    add_sleepers(sim, 100)
    sim.advance(200)
    sim.request(ANN)
    decoded.clear()
    (tenant,) = sim.call(control.STATUS).tenants
    assert (tenant.instances, decoded.total()) == ({"asleep": 100, "awake": 1}, 0)


def test_levels_that_the_meter_lacks_are_written_after_a_start(simulate, monkeypatch):
    monkeypatch.setattr(metering, "_LEVELS_AT_ONCE", 70)
    sim = simulate(spec())
    add_sleepers(sim, 250)
    sim.advance(100)
    manager = sim.host.scheduler.manager
    written = list(manager.metering.meter.users.levels())
    assert (len(written), written) == (251, list(manager.database.levels()))


def backed_up_sleepers(simulate, count):
    sim = simulate(fleets.spec(["alpha"], durable=None))
    for number in range(count):
        sim.write(f"sales/desk/{number}", "a fact")
        sim.call(control.SLEEP, instance=f"sales/desk/{number}")
    sim.advance(400)
    return sim


def test_a_backup_round_reads_and_requests_nothing_for_a_sleeper(simulate, decoded):
    sim = backed_up_sleepers(simulate, 30)
    decoded.clear()
    sim.store.requests.clear()
    sim.advance(60)
    assert decoded.total() == 0
    renewals = 12 * 4  # A renewal of the host lease and a look at the others take four requests.
    assert sim.store.requests.total() - renewals < 20


def test_a_record_that_leaves_the_bucket_is_noticed_a_page_at_a_time(simulate, monkeypatch):
    for module in (bucket, inventory):
        monkeypatch.setattr(module, "PAGE", 2)
    sim = backed_up_sleepers(simulate, 7)
    *_, last = sim.store.names("records/")
    sim.store.delete(last)
    sim.advance(5 * 62)
    assert last in sim.store.objects


def test_status_reads_only_the_latest_of_many_notices(simulate, decoded, monkeypatch):
    monkeypatch.setattr("fleetspec.scheduler.state.counts.MOST_EVENTFUL", 5)
    sim = simulate(spec())
    sim.request(ANN)
    sim.machine(ANN).die()
    sim.advance(1)
    add_sleepers(sim, 100)
    sim.advance(100)
    decoded.clear()
    assert "instances have a notice or a crash" in str(sim.call(control.STATUS).warnings)
    assert decoded.total() < 20
