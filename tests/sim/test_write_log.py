"""The write log on one host: what is replayed, and when."""

import pytest

from fleetspec.contract import control
from fleetspec.scheduler.controllers import collector
from fleetspec.scheduler.snapshots import log_files as stored
from tests.sim import fleets, moves, scenarios
from tests.sim.internals import Refused
from tests.sim.operation import Disconnected
from tests.sim.scenarios import CLERK
from tests.support import specs


@pytest.fixture
def sim(simulate):
    return simulate(scenarios.spec(write_log={"max": "4MiB"}))


def write(sim, facts):
    """Return the time after the last fact."""
    for fact in facts:
        sim.write(CLERK, fact)
    sim.advance(1)
    return sim.kernel.wall_time() - 0.5


def save(sim, name):
    sim.call(control.CHECKPOINT, instance=CLERK, snapshot=name)


def kill(sim, name=CLERK):
    sim.machine(name).die()
    sim.advance(1)


def log_files(sim):
    return sorted(sim.host.storage.glob("instances/*/log/*"))


def facts(sim):
    return "".join(sim.request(CLERK).disk)


def test_a_wake_replays_nothing_and_each_manifest_has_the_index(sim):
    write(sim, "ab")
    save(sim, "two")
    write(sim, "c")
    sim.call(control.SLEEP, instance=CLERK)
    shown = (
        sim.call(control.SHOW, instance=CLERK, snapshot=info.id).manifest["log"]["index"]
        for info in sim.call(control.SNAPSHOTS, instance=CLERK)
    )
    assert list(shown) == [2, 3]
    assert (facts(sim), sim.guests.replayed) == ("abc", [])


@pytest.mark.parametrize("fault", ["die", "crash_agent"])
def test_a_crash_replays_the_entries_after_the_last_snapshot_in_order(sim, fault):
    write(sim, "ab")
    save(sim, "two")
    write(sim, "cde")
    getattr(sim.machine(CLERK), fault)()
    sim.advance(2)
    assert (facts(sim), sim.guests.replayed) == ("abcde", ["c", "d", "e"])


def test_an_entry_whose_reply_a_crash_lost_is_kept_once(sim):
    write(sim, "a")
    sim.crash_at("log.written")
    with pytest.raises(Disconnected):
        sim.write(CLERK, "b")
    write(sim, "c")
    kill(sim)
    sim.request(CLERK)
    assert sim.guests.replayed == ["a", "b", "c"]


def test_a_restore_counts_what_it_leaves_out_and_its_undo_brings_that_back(sim):
    write(sim, "a")
    save(sim, "one")
    write(sim, "bc")
    restored = sim.call(control.RESTORE, instance=CLERK, snapshot="one")
    assert (restored.unreplayed, facts(sim)) == (2, "a")
    write(sim, "x")
    kill(sim)
    assert (facts(sim), sim.guests.replayed) == ("ax", ["x"])
    sim.call(control.RESTORE, instance=CLERK, snapshot=restored.undo)
    assert facts(sim) == "abc"


def test_a_restore_to_a_time_reaches_every_moment_of_every_history(sim):
    moments = {"a": write(sim, "a")}
    save(sim, "one")
    moments |= {"ab": write(sim, "b"), "abc": write(sim, "c")}
    planned = sim.call(control.PLAN_REPLAY, instance=CLERK, to=moments["abc"])
    assert planned.entries == 2
    sim.call(control.RESTORE, instance=CLERK, to=moments["ab"])
    assert facts(sim) == "ab"
    moments |= {"abx": write(sim, "x"), "abxy": write(sim, "y")}
    for expected in ("abc", "abx", "ab", "abxy"):
        sim.call(control.RESTORE, instance=CLERK, to=moments[expected])
        assert facts(sim) == expected
    with pytest.raises(Refused, match="no checkpoint of sales/clerk leads to that time"):
        sim.call(control.RESTORE, instance=CLERK, to=moments["a"] - 0.5)
    with pytest.raises(Refused, match="has not come yet"):
        sim.call(control.RESTORE, instance=CLERK, to=sim.kernel.wall_time() + 60)


def test_an_agent_without_a_log_cannot_go_to_a_time(simulate):
    sim = simulate()
    write(sim, "a")
    with pytest.raises(Refused, match="has no `write_log`"):
        sim.call(control.RESTORE, instance=CLERK, to=sim.kernel.wall_time())


def test_a_checkpoint_of_a_crashed_agent_keeps_what_was_owed_for_restores_and_forks(sim):
    write(sim, "ab")
    kill(sim)
    save(sim, "crashed")
    write(sim, "c")
    sim.guests.replayed.clear()
    sim.call(control.RESTORE, instance=CLERK, snapshot="crashed")
    assert sim.guests.replayed == ["a", "b"]
    assert sim.call(control.DRILL, instance=CLERK, snapshot="crashed").coherent
    assert sim.guests.replayed == ["a", "b"] * 2


def test_a_fork_has_a_log_of_its_own(sim):
    write(sim, "a")
    (fork,) = sim.call(control.FORK, instance=CLERK)
    write(sim, "b")
    sim.write(fork.name, "x")
    kill(sim, fork.name)
    assert (sim.request(fork.name).disk, sim.guests.replayed) == (["a", "x"], ["x"])


@pytest.mark.parametrize("damage", ["flip", "delete"])
def test_a_damaged_entry_is_never_skipped(sim, damage):
    write(sim, "a")
    save(sim, "one")
    write(sim, "bc")
    path = log_files(sim)[1]
    if damage == "flip":
        path.write_bytes(path.read_bytes()[:-1] + b"\0")
    else:
        path.unlink()
    sim.reboot()
    with pytest.raises(Refused, match="not coherent"):
        sim.request(CLERK)
    assert "the write log is damaged; restore" in sim.call(control.LOGS, instance=CLERK).text
    sim.call(control.RESTORE, instance=CLERK, snapshot="one")
    assert facts(sim) == "a"


def test_entries_are_sealed_merged_trimmed_and_erased(simulate, monkeypatch):
    monkeypatch.setattr(collector, "_EVERY_SECONDS", 100)
    sim = simulate(scenarios.spec(write_log={}, snapshots={"keep": {"within": "10m"}}))
    write(sim, ["planted", *(f"{number}" for number in range(69))])
    assert len(log_files(sim)) == 1 + 70 - 64
    assert not any(b"planted" in path.read_bytes() for path in log_files(sim))
    sim.call(control.CHECKPOINT, instance=CLERK)
    write(sim, "z")
    sim.advance(150)
    assert [path.name for path in log_files(sim)] == ["71-71.loose"]
    sim.call(control.ERASURE, instance=CLERK)
    assert log_files(sim) == []


def test_a_full_log_drops_only_what_a_snapshot_has(simulate, monkeypatch):
    described = stored._described
    monkeypatch.setattr(stored, "_described", lambda *file: described(*file)._replace(size=2**20))
    monkeypatch.setattr(stored, "_MOST_LOOSE_BYTES", 2**30)
    sim = simulate(scenarios.spec(write_log={"max": "4MiB"}))
    write(sim, "a")
    save(sim, "one")
    early = write(sim, "bcde")
    with pytest.raises(Disconnected, match="the write log is full"):
        sim.write(CLERK, "f")
    save(sim, "five")
    write(sim, "f")
    with pytest.raises(Refused, match="no longer reaches back"):
        sim.call(control.RESTORE, instance=CLERK, to=early)
    kill(sim)
    assert (facts(sim), sim.guests.replayed) == ("abcdef", ["f"])


def test_a_log_moves_with_its_instance(simulate):
    def spec(draining):
        hosts = {name: specs.host(name) for name in ("alpha", "beta")}
        hosts[draining]["state"] = "draining"
        return specs.document({"clerk": {"write_log": {}}}, hosts)

    sim = simulate(spec("beta"))
    write(sim, "a")
    save(sim, "one")
    moment = write(sim, "b")
    write(sim, "c")
    moves.move(sim, spec("alpha"), CLERK, "alpha", "beta")
    target = sim.hosts["beta"]
    target.call(control.RESTORE, instance=CLERK, to=moment)
    assert target.request(CLERK).disk == ["a", "b"]


def test_an_entry_for_the_bucket_is_not_acknowledged_while_that_is_down(simulate):
    sim = simulate(fleets.spec(["alpha"], failover=None))
    name = "sales/crowd/1"
    sim.write(name, "a")
    sim.host.bucket_fault = "refusing"
    with pytest.raises(Disconnected, match="cannot be reached now"):
        sim.write(name, "b")
    assert sim.request(name).disk == ["a"]
    sim.host.bucket_fault = None
    sim.write(name, "c")
    assert len([each for each in sim.store.names("instances/") if "/tail/" in each]) == 2
    fleets.back_up(sim.host)
    assert [each for each in sim.store.names("instances/") if "/tail/" in each] == []


def test_an_operators_recovery_replays_the_log_across_a_restore_that_no_backup_saw(simulate):
    spec = fleets.spec(("alpha", "beta"), failover=None, backup=fleets.BACKUP | {"every": "1d"})
    sim, name = simulate(spec), "sales/desk/ann"
    sim.advance(5)
    lost = fleets.owner(sim, name)
    (survivor,) = (host for host in sim.hosts.values() if host is not lost)
    lost.write(name, "a")
    fleets.back_up(lost)
    lost.call(control.CHECKPOINT, instance=name, snapshot="one")
    lost.write(name, "b")
    lost.call(control.RESTORE, instance=name, snapshot="one")
    lost.write(name, "c")
    survivor.call(control.FENCE, host=lost.name)
    survivor.call(control.RECOVER, host=lost.name, units=(fleets.unit_of(name),))
    with pytest.raises((Disconnected, Refused)):
        lost.write(name, "too late")
    lost.reboot(600)
    assert survivor.request(name).disk == ["a", "b", "c"]
