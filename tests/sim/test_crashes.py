"""The scheduler is killed at every step of every operation. No acknowledged write is lost."""

import contextlib
import re
from pathlib import Path

import pytest

import fleetspec
from fleetspec.contract import control, layout
from tests.sim import failovers, internals
from tests.sim.operation import Disconnected
from tests.sim.scenarios import CLERK, HOOKS, checkpoints, spec


def named(prefix, *names):
    return [f"{prefix}.{name}" for name in names]


CAPTURE = named("capture", "frozen", "paused", "taken")
UNTIL_ASLEEP = [*CAPTURE, "capture.layered", *named("sleep", "sealed", "signed")]
SLEEP = [*UNTIL_ASLEEP, *named("sleep", "committed", "patched", "ended")]
UNTIL_SPENT = named("wake", "verified", "jailed", "unsealed", "loaded")
GREETING = [*UNTIL_SPENT, *named("wake", "spent", "resumed", "greeted")]
WAKE = [*GREETING, "wake.released"]
SEALING = named("checkpoint", "sealed", "signed", "committed")
CHECKPOINT = [*CAPTURE, "checkpoint.cloned", "wake.greeted", "wake.released", "capture.layered"]
CHECKPOINT += SEALING
LAST_SLEEP = [step for step in SLEEP if step != "sleep.patched"]  # It keeps no ready file.
UNTIL_RESTORED = [*LAST_SLEEP, *SEALING, *named("restore", "saved", "unpacked")]
RESTORE = [*UNTIL_RESTORED, "restore.committed", *WAKE]
FORK = [*CHECKPOINT, *WAKE, "fork.started"]
UPGRADE = [*SEALING, *GREETING, "restart.signalled", *WAKE]
FAILED_UPGRADE = [*UPGRADE, "restore.unpacked", *WAKE]
ERASE = named("erase", "keyless", "forgotten")


def at_each(steps):
    """Run the test once for each position in the list, in which a name may occur twice."""
    numbers = range(len(steps))
    return pytest.mark.parametrize("number", numbers, ids=[f"{n}-{steps[n]}" for n in numbers])


@pytest.fixture
def sim(simulate):
    """The agent is awake and knows one fact. Afterwards, nothing may be left over."""
    sim = simulate(spec(hooks=HOOKS))
    sim.write(CLERK, "first")
    yield sim
    instances = [info for info in sim.call(control.INSTANCES) if info.id]
    sim.advance(3)
    awake, storage = {info.id for info in instances if info.state == "awake"}, sim.host.storage
    assert {machine.id for machine in sim.host.hardware.machines} == awake
    assert {path.name for path in storage.glob("jails/*/*")} == awake
    assert {path.name for path in storage.glob("instances/*")} == {info.id for info in instances}
    ready = {f"ready-{info.id}" for info in instances if info.state == "asleep"}
    assert {path.name for path in storage.glob("scratch/*")} <= ready
    for info in instances:
        assert len(list(storage.glob(f"instances/{info.id}/disk-*"))) == 1
        saved = sim.call(control.VERIFY, instance=info.name)
        assert [result.problem for result in saved if result.problem] == []
        assert len(list(storage.glob(f"instances/{info.id}/snapshots/*"))) == len(saved)


def kill(sim, steps, number, call, **fields):
    """Make a call, and kill the scheduler at that step. The steps before it must be as listed."""
    sim.reached.clear()
    sim.crash_at(steps[number], skip=steps[:number].count(steps[number]))
    with pytest.raises(Disconnected):
        sim.call(call, instance=CLERK, **fields)
    assert sim.reached == steps[: number + 1]


def facts(sim):
    reply = sim.request(CLERK)
    assert (reply.memory, reply.notice) == (set(reply.disk), None)
    return reply.disk


def test_no_failpoint_is_left_out():
    """The tests of actions, layers, moves and stores kill the scheduler at the other failpoints."""
    sources = Path(fleetspec.__file__).parent.glob("scheduler/**/*.py")
    names = {name for path in sources for name in re.findall(r'reach\("(.+?)"', path.read_text())}
    assert names == {
        *(*SLEEP, *RESTORE, *FORK, *FAILED_UPGRADE, *ERASE),
        *failovers.FAILPOINTS,
        *named("compaction", "merged", "placed", "signed"),
        *named("action", "saved", "approved", "witnessed", "recorded", "sent", "finished"),
        *named("move", "held", "ceded", "taken", "placed"),
        *named("stores", "fixed", "staged", "switched", "revoking"),
    }


@at_each(WAKE)
def test_a_first_start(simulate, number):
    sim = simulate(spec(hooks=HOOKS))
    kill(sim, WAKE, number, control.WAKE)
    sim.write(CLERK, "first")
    assert facts(sim) == ["first"]


@at_each(SLEEP)
def test_a_sleep(sim, number):
    kill(sim, SLEEP, number, control.SLEEP)
    assert (sim.info(CLERK).state == "asleep") == (number >= len(UNTIL_ASLEEP))
    sim.write(CLERK, "second")
    sim.call(control.SLEEP, instance=CLERK)
    assert facts(sim) == ["first", "second"]


@at_each(WAKE)
def test_a_wake(sim, number):
    asleep = sim.call(control.SLEEP, instance=CLERK)
    kill(sim, WAKE, number, control.WAKE)
    assert (sim.info(CLERK) == asleep) == (number < len(UNTIL_SPENT))
    assert facts(sim) == ["first"]
    assert sim.info(CLERK).generation == asleep.generation + 1
    hooks = sim.machine(CLERK).guest.state["hooks"]
    assert hooks == ["verify start", "quiesce start", "after_restore wake", "verify wake"]


@at_each(CHECKPOINT)
def test_a_checkpoint(sim, number):
    machine = sim.machine(CLERK)
    kill(sim, CHECKPOINT, number, control.CHECKPOINT, snapshot="saved")
    sim.write(CLERK, "second")
    assert sim.machine(CLERK) is machine
    if CHECKPOINT[number] == "checkpoint.committed":
        sim.call(control.RESTORE, instance=CLERK, snapshot="saved")
        assert facts(sim) == ["first"]
    else:
        assert (checkpoints(sim), facts(sim)) == ([], ["first", "second"])


@at_each(RESTORE)
def test_a_restore(sim, number):
    sim.call(control.CHECKPOINT, instance=CLERK, snapshot="saved")
    sim.write(CLERK, "second")
    kill(sim, RESTORE, number, control.RESTORE, snapshot="saved")
    if number >= len(UNTIL_RESTORED):
        assert facts(sim) == ["first"]
        sim.call(control.RESTORE, instance=CLERK, snapshot=checkpoints(sim)[-1].id)
    assert facts(sim) == ["first", "second"]


@at_each(FORK)
def test_a_fork(sim, number):
    kill(sim, FORK, number, control.FORK)
    assert [info.name for info in sim.call(control.INSTANCES)] == [CLERK]
    assert facts(sim) == ["first"]


@at_each(UPGRADE)
def test_an_upgrade(sim, number):
    sim.call(control.SLEEP, instance=CLERK)
    sim.apply(spec(hooks=HOOKS, image="next"))
    kill(sim, UPGRADE, number, control.WAKE)
    reply = sim.request(CLERK)
    assert (reply.image, reply.memory, reply.disk) == ("next", set(), ["first"])
    assert "restarted from its disk" in reply.notice
    sim.call(control.RESTORE, instance=CLERK, snapshot=checkpoints(sim)[0].id)
    assert sim.request(CLERK).memory == {"first"}


@at_each(FAILED_UPGRADE)
def test_an_upgrade_that_rolls_back(sim, number):
    sim.guests.failing_images.add("next")
    sim.call(control.SLEEP, instance=CLERK)
    sim.apply(spec(hooks=HOOKS, image="next"))
    kill(sim, FAILED_UPGRADE, number, control.WAKE)
    reply = sim.request(CLERK)
    assert (reply.image, reply.disk, sim.info(CLERK).fell_back) == ("web", ["first"], True)
    if FAILED_UPGRADE[number] == "restart.signalled":  # Its process ended before the crash.
        assert reply.memory == set()
        assert "memory was lost" in reply.notice and checkpoints(sim)[0].id in reply.notice
        sim.call(control.RESTORE, instance=CLERK, snapshot=checkpoints(sim)[0].id)
    else:
        assert reply.notice is None
    assert sim.request(CLERK).memory == {"first"}


@at_each(ERASE)
def test_an_erasure(sim, number):
    erased = sim.info(CLERK).id
    kill(sim, ERASE, number, control.ERASURE)
    assert not (sim.host.storage / "instances" / erased / "key").exists()
    if ERASE[number] == "erase.keyless":  # The caller got no answer, and asks again.
        sim.call(control.ERASURE, instance=CLERK)
    reply = sim.request(CLERK)
    assert (reply.instance_id != erased, reply.disk) == (True, [])


@pytest.mark.parametrize("is_hashed", [False, True])
def test_a_load_that_is_cut_short_beside_a_spare_jail(sim, is_hashed):
    """A load in the spare changes the disk's stamp, so it waits until the disk has a digest."""

    def sleep():
        with contextlib.nullcontext() if is_hashed else internals.without_disk_digests():
            sim.call(control.SLEEP, instance=CLERK)
            sim.advance(1)

    sleep()
    sim.write(CLERK, "second")
    assert (sim.machine(CLERK).uid in layout.SPARE_UIDS) == is_hashed
    sleep()
    kill(sim, WAKE, WAKE.index("wake.loaded"), control.WAKE)
    assert facts(sim) == ["first", "second"]
