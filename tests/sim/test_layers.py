"""Memory layers, their compaction, and the ready files of recent sleepers."""

import os

import pytest
from msgspec.structs import replace

from fleetspec.contract import control
from fleetspec.policy.compaction import MOST_LAYERS
from tests.sim import internals
from tests.sim.guest import PAGE
from tests.sim.internals import Refused
from tests.sim.machine import GIB, MIB
from tests.sim.scenarios import CLERK, checkpoints, spec
from tests.support import specs

READY, SEALED = {"idle_after": "never"}, {"idle_after": "never", "ready_for": "0s"}
either_tier = pytest.mark.parametrize("suspend", [READY, SEALED], ids=["ready", "sealed"])
COMPACTION = ["compaction.merged", "compaction.placed", "compaction.signed"]


def directory(sim):
    return sim.host.storage / "instances" / sim.info(CLERK).id


def manifest(sim, snapshot=None):
    return internals.peek(directory(sim), snapshot or sim.stored_row(sim.info(CLERK).id)["sleep"])


def layer_files(sim):
    return {f"layers/{path.name}" for path in directory(sim).glob("layers/*")}


def ready_files(sim):
    return sorted(sim.host.storage.glob("scratch/ready-*"))


def cycles(sim, count, first=0):
    """Write a fact and sleep, that many times. Return the facts."""
    facts = [f"fact-{number}" for number in range(first, first + count)]
    for fact in facts:
        sim.write(CLERK, fact)
        sim.call(control.SLEEP, instance=CLERK)
    return set(facts)


def flip(path, position=-1):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def rot(sim, layer, position=-1):
    """Damage a sleeper's layer as its storage would, so that its stamp still vouches for it."""
    path = directory(sim) / layer.file
    flip(path, position)

    async def restamp(scheduler):
        vault = (await scheduler.manager.registry.find(CLERK)).vault()
        stamp = internals.files.stamp(path)
        chain = [replace(each, stamp=stamp) if each == layer else each for each in saved.memory]
        vault.write_manifest(replace(saved, memory=tuple(chain)))

    saved = manifest(sim)
    sim.begin("rot", restamp).result()


@either_tier
def test_a_sleep_seals_only_the_pages_that_changed(simulate, suspend):
    sim = simulate(spec(suspend=suspend))
    facts = cycles(sim, 5)
    chain = manifest(sim).memory
    assert [layer.holds for layer in chain] == [2 * PAGE] * 5  # the supervisor's and one fact's
    assert chain[-1].covers == 6 * PAGE
    assert layer_files(sim) == {layer.file for layer in chain}
    assert sim.info(CLERK).memory_bytes > sum(layer.size for layer in chain)
    assert len(ready_files(sim)) == (suspend is READY)
    assert sim.request(CLERK).memory == facts


def test_checkpoints_share_layers_and_a_pruned_one_leaves_those_in_use(sim):
    for name in ("one", "two"):
        sim.write(CLERK, name)
        sim.call(control.CHECKPOINT, instance=CLERK, snapshot=name)
    one, two = (manifest(sim, saved.id) for saved in checkpoints(sim))
    assert [layer.file for layer in two.memory[:-1]] == [layer.file for layer in one.memory]
    sim.write(CLERK, "three")
    sim.call(control.RESTORE, instance=CLERK, snapshot="one")

    async def prune(scheduler):
        instance = await scheduler.manager.registry.find(CLERK)
        async with scheduler.manager.lock(instance) as locked:
            await internals.prune(scheduler.manager, locked, ids)

    ids = {saved.id for saved in checkpoints(sim)}
    sim.begin("prune", prune).result()
    assert layer_files(sim) == {one.memory[0].file}  # The running VM builds on it.
    sim.call(control.SLEEP, instance=CLERK)
    sim.crash()
    assert sim.request(CLERK).memory == {"one"}


@either_tier
def test_a_long_chain_is_merged_while_it_sleeps(simulate, suspend):
    sim = simulate(spec(suspend=suspend))
    facts = cycles(sim, MOST_LAYERS + 1)
    before = sim.info(CLERK).memory_bytes
    sim.advance(3)
    (merged,) = manifest(sim).memory
    assert (merged.holds, layer_files(sim)) == (merged.covers, {merged.file})
    assert sim.info(CLERK).memory_bytes == manifest(sim).stored_bytes < before
    assert sim.request(CLERK).memory == facts


def test_the_chain_of_an_agent_that_never_sleeps_is_merged_too(sim):
    for number in range(2 * MOST_LAYERS):
        sim.write(CLERK, f"fact-{number}")
        sim.call(control.CHECKPOINT, instance=CLERK, snapshot=f"saved-{number}")
        sim.advance(1)
    assert max(len(manifest(sim, each.id).memory) for each in checkpoints(sim)) == MOST_LAYERS + 1
    for number in (2 * MOST_LAYERS - 1, MOST_LAYERS, 2):
        sim.call(control.RESTORE, instance=CLERK, snapshot=f"saved-{number}")
        assert len(sim.request(CLERK).memory) == number + 1


@pytest.mark.parametrize("fault", ["crash_at", "fail_at"])
@pytest.mark.parametrize("step", COMPACTION)
def test_an_interrupted_merge_loses_nothing_and_leaves_nothing(simulate, step, fault):
    sim = simulate(spec(suspend=SEALED))
    interruption = getattr(sim, fault)(step)
    facts = cycles(sim, MOST_LAYERS + 1)
    interruption.wait()
    sim.advance(3700)
    (merged,) = manifest(sim).memory
    assert layer_files(sim) == {merged.file}
    assert list(sim.host.storage.glob("scratch/*")) == []
    assert sim.request(CLERK).memory == facts


@pytest.mark.parametrize("meanwhile", ["wake", "cycle", "restore", "erase"])
def test_a_merge_fits_in_with_what_happened_meanwhile(simulate, meanwhile):
    sim = simulate(spec(suspend=SEALED))
    sim.write(CLERK, "early")
    sim.call(control.CHECKPOINT, instance=CLERK, snapshot="early")
    stall = sim.pause_at("compaction.merged")
    facts = {"early", *cycles(sim, MOST_LAYERS)}
    stall.wait()
    if meanwhile == "wake":
        sim.request(CLERK)
    elif meanwhile == "cycle":
        facts |= cycles(sim, 2, first=100)
    elif meanwhile == "restore":
        sim.call(control.RESTORE, instance=CLERK, snapshot="early")
        facts = {"early"}
    else:
        sim.call(control.ERASURE, instance=CLERK)
        facts = set()
    stall.resume()
    sim.advance(3)
    facts |= cycles(sim, 1, first=200)
    assert len(manifest(sim).memory) <= 4
    assert sim.request(CLERK).memory == facts


@either_tier
@pytest.mark.parametrize("number", [0, 1, 2])
def test_a_flipped_byte_in_any_layer_is_refused_by_name(simulate, suspend, number):
    sim = simulate(spec(suspend=suspend))
    facts = cycles(sim, 3)
    flip(path := directory(sim) / manifest(sim).memory[number].file)
    with pytest.raises(Refused, match=f"was not woken: {path} does not match"):
        sim.request(CLERK)
    flip(path)
    assert sim.request(CLERK).memory == facts


@pytest.mark.parametrize("position", [0, 10, 20, 23, 30, -1])
def test_a_layer_that_rots_is_refused_before_the_load(simulate, position):
    sim = simulate(spec(suspend=SEALED))
    cycles(sim, 3)
    rot(sim, layer := manifest(sim).memory[1], position)
    sim.reached.clear()
    with pytest.raises(Refused, match=f"was not woken: .*{layer.file} does not open"):
        sim.request(CLERK)
    assert "wake.loaded" not in sim.reached
    assert sim.info(CLERK).state == "asleep"


def test_no_layer_opens_in_the_place_of_another(simulate):
    sim = simulate(spec(suspend=SEALED))
    cycles(sim, 2)
    first, second = manifest(sim).memory
    (directory(sim) / second.file).write_bytes((directory(sim) / first.file).read_bytes())
    flip(directory(sim) / second.file)  # `rot` flips it back.
    rot(sim, second)
    with pytest.raises(Refused, match=f"{second.file} does not open"):
        sim.request(CLERK)


@pytest.mark.parametrize("damage", [flip, os.unlink])
@pytest.mark.parametrize("save", [control.SLEEP, control.CHECKPOINT])
def test_a_running_vm_replaces_a_damaged_layer(simulate, damage, save):
    sim = simulate(spec(suspend=SEALED))
    facts = cycles(sim, 3)
    path = directory(sim) / manifest(sim).memory[0].file
    sim.request(CLERK)
    damage(path)
    sim.call(save, instance=CLERK)
    sim.call(control.SLEEP, instance=CLERK)
    assert sim.request(CLERK).memory == facts
    assert not path.exists()


def test_a_sleep_finds_rot_that_ready_files_have_hidden(simulate):
    sim = simulate(spec(suspend=READY))
    facts = cycles(sim, 3)
    rot(sim, manifest(sim).memory[0])
    sim.request(CLERK)
    sim.advance(20)
    with internals.trusting_layers_for(10):
        sim.call(control.SLEEP, instance=CLERK)
    sim.crash()
    assert sim.request(CLERK).memory == facts


def test_a_sleeper_with_a_damaged_manifest_keeps_its_layers(sim):
    facts = cycles(sim, 2)
    flip(path := directory(sim) / f"snapshots/{manifest(sim).id}/manifest.json", 400)
    sim.crash()
    sim.advance(60)
    flip(path, 400)
    assert sim.request(CLERK).memory == facts


def test_a_wake_from_a_ready_file_unseals_nothing(sim):
    facts = cycles(sim, 2)
    rot(sim, manifest(sim).memory[0])
    assert sim.request(CLERK).memory == facts
    assert ready_files(sim) == []


def test_a_ready_file_that_was_written_to_is_not_used(sim):
    facts = cycles(sim, 2)
    (path,) = ready_files(sim)
    path.write_bytes(bytes(path.stat().st_size))
    assert sim.request(CLERK).memory == facts


def test_a_ready_file_is_not_used_for_a_restored_checkpoint(sim):
    facts = cycles(sim, 1)
    sim.call(control.CHECKPOINT, instance=CLERK, snapshot="saved")
    cycles(sim, 1, first=1)
    sim.call(control.RESTORE, instance=CLERK, snapshot="saved")
    assert (sim.request(CLERK).memory, ready_files(sim)) == (facts, [])


def test_ready_files_expire(simulate):
    sim = simulate(spec(suspend=READY | {"ready_for": "1m"}))
    facts = cycles(sim, 1)
    sim.advance(55)
    assert len(ready_files(sim)) == 1
    sim.advance(10)
    assert (ready_files(sim), sim.request(CLERK).memory) == ([], facts)


def test_the_oldest_ready_files_go_when_space_is_short(simulate):
    sim = simulate(spec(suspend=READY, count=3))
    for number in (1, 2, 3):
        sim.request(f"{CLERK}/{number}")
        sim.call(control.SLEEP, instance=f"{CLERK}/{number}")
    reserve = sim.begin("reserve", internals.reserve).result()
    sim.host.hardware.free_storage = 2 * reserve - 1
    sim.advance(2)
    kept = {path.name.removeprefix("ready-") for path in ready_files(sim)}
    assert kept == {sim.info(f"{CLERK}/{number}").id for number in (2, 3)}
    sim.host.hardware.free_storage = reserve
    sim.request(f"{CLERK}/1")
    sim.call(control.SLEEP, instance=f"{CLERK}/1")
    sim.advance(2)
    assert ready_files(sim) == []


def test_an_erasure_deletes_the_ready_file_at_once(sim):
    cycles(sim, 1)
    sim.advance(3)
    sim.call(control.ERASURE, instance=CLERK)
    assert [*sim.host.storage.glob("scratch/*"), *sim.host.storage.glob("trash/*")] == []


def test_verify_disk_always_keeps_no_ready_file(simulate):
    sim = simulate(spec(suspend=READY | {"verify_disk": "always"}))
    cycles(sim, 1)
    assert ready_files(sim) == []


@either_tier
def test_memory_that_a_guest_gave_back_leaves_its_snapshot(simulate, suspend):
    sim = simulate(spec(suspend=suspend))
    sim.guests.reports_free_pages = True
    cycles(sim, 3)
    sim.request(CLERK)
    sim.machine(CLERK).crash_agent()
    sim.advance(10)
    sim.call(control.SLEEP, instance=CLERK)
    assert sim.request(CLERK).memory == set()


def test_a_diff_that_overflows_the_tmpfs_goes_to_the_disk(sim):
    facts = cycles(sim, 2)
    sim.write(CLERK, "last")
    sim.machine(CLERK).private_bytes, sim.machine(CLERK).overflows_ram = MIB, True
    sim.call(control.SLEEP, instance=CLERK)
    assert manifest(sim).memory[-1].holds == 2 * PAGE
    assert sim.request(CLERK).memory == {*facts, "last"}


@pytest.mark.parametrize("seed", range(4))
def test_a_herd_that_outlasts_the_wake_timeout_is_answered_and_lets_others_in(simulate, seed):
    document = specs.document({"clerk": {"per_user": {"max": 200}, "memory": "256MiB"}})
    document["tenants"]["other"] = {"key": {"env": "OTHER"}, "agents": {"one": {"image": "web"}}}
    sim = simulate(document, seed=seed, secrets={"OTHER": "k" * 64})
    sim.host.hardware.total_memory = GIB
    herd = [sim.begin_request(f"{CLERK}/user-{number}", seconds=1) for number in range(60)]
    sim.advance(5)
    began = sim.kernel.now
    sim.request("other/one")
    assert sim.kernel.now - began < 10
    for request in herd:
        request.result()
    assert sim.kernel.now - began + 5 > 30
    assert sim.violations() == []


def test_queued_wakes_wait_a_bounded_time_for_woken_vms_that_are_busy(simulate):
    """Otherwise a herd fills the host with guests that are all half awake."""
    sim = simulate(specs.document({"clerk": {"per_user": {"max": 200}, "memory": "128MiB"}}))
    users = [f"{CLERK}/user-{number}" for number in range(24)]

    def herd(used_share):
        for user in users:
            sim.request(user)
            sim.call(control.SLEEP, instance=user)
        sim.host.hardware.used_share, began = used_share, sim.kernel.now
        for request in [sim.begin_request(user) for user in users]:
            request.result()
        return sim.kernel.now - began

    # One herd's time depends too much on its random delays.
    busy, idle = (sum(herd(share) for _ in range(5)) for share in (1, 0.1))
    assert 2 < busy / idle < 4
