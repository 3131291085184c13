"""Consistency groups against real stores, as far as no VM is needed. tests/vm has the rest."""

# ruff: noqa: F811 (imported fixtures)

from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from fleetspec.contract import control
from fleetspec.contract.groups import PROMPTS_ARCHIVE
from fleetspec.policy import lifetimes
from fleetspec.scheduler.actions import tier_checkpoints
from fleetspec.scheduler.groups import copies
from tests.native.bare_scheduler import AtStep
from tests.native.grouped import NEW, OLD, Clerk
from tests.support.group_fixtures import (  # noqa: F401
    ONE,
    TWO,
    clerk,
    postgres,
    redis,
    refused,
    site,
    sites,
)
from tests.support.stores import OPERATOR_PASSWORD


def test_every_layer_goes_back_and_forward_and_old_credentials_stop_working(site, clerk):
    neighbour = Clerk(site, TWO).with_a_past()
    assert OPERATOR_PASSWORD not in str(clerk.given)
    versions = clerk.call(control.SHOW).manifest["group"]["stores"]
    assert [*versions] == ["memory", "memory_2", "memory_3", "vector_index", "prompts", "tools"]
    assert versions["prompts"]["version"] == f"commit {OLD}"

    undo = clerk.call(control.RESTORE, snapshot="then").undo
    with pytest.raises(AssertionError, match="password authentication failed"):
        clerk.sql("MEMORY", "SELECT 1")
    with pytest.raises(Exception, match="invalid username-password"), clerk.keys() as keys:
        keys.ping()
    assert (clerk.facts(), neighbour.facts()) == (["a"], ["a", "b"])
    clerk.call(control.RESTORE, snapshot=undo)
    assert clerk.facts() == ["a", "b"]


def test_a_scheduler_killed_at_each_step_leaves_all_or_nothing(clerk):
    clerk.killed("stores.fixed", control.CHECKPOINT, snapshot="lost")
    assert [info.name for info in clerk.call(control.SNAPSHOTS)] == ["then"]
    for step in ("stores.staged", "restore.unpacked"):
        clerk.killed(step, control.RESTORE, snapshot="then")
        assert clerk.facts() == ["a", "b"], step
    for step in ("restore.committed", "stores.switched"):
        clerk.killed(step, control.RESTORE, snapshot="then")
        assert "is not finished" in clerk.call(control.INSTANCE).problem
        assert clerk.facts() == ["a"], step
        clerk.write("b")


def test_a_fork_that_stops_while_it_revokes_the_password_leaves_its_parent_working(clerk):
    saved, before = clerk.call(control.CHECKPOINT), clerk.given

    def revoke(host, parent):
        return copies.revoke_credentials(host, parent, parent.vault().read_manifest(saved.id))

    def stop():
        raise InterruptedError

    with AtStep("stores.revoking", stop), pytest.raises(InterruptedError):
        clerk.scheduler.on(ONE, revoke)
    assert clerk.facts() == ["a", "b"]
    assert clerk.given["MEMORY_URL"] != before["MEMORY_URL"]


@pytest.mark.parametrize("kind", ["postgres", "redis"])
def test_a_store_that_dies_during_a_restore_leaves_all_or_nothing(site, clerk, kind):
    server = getattr(site, kind)
    with AtStep("stores.staged", server.kill), refused("nothing was restored"):
        clerk.call(control.RESTORE, snapshot="then")
    server.start()
    assert clerk.facts() == ["a", "b"]

    with AtStep("restore.committed", server.kill), refused("not yet back"):
        clerk.call(control.RESTORE, snapshot="then")
    for attempt in (clerk.wake, lambda: clerk.call(control.CHECKPOINT)):
        with refused("not yet back"):
            attempt()
    server.start()
    assert clerk.facts() == ["a"]


def test_contents_that_differ_after_a_restore_hold_the_agent(site, clerk):
    def meddle():
        site.postgres.sql(f"DELETE FROM {clerk.given['VECTOR_INDEX_SCHEMA']}.vectors")

    with AtStep("stores.switched", meddle), refused("vector_index: its contents are not"):
        clerk.call(control.RESTORE, snapshot="then")
    with refused("vector_index: its contents are not"):
        clerk.wake()
    clerk.call(control.RESTORE, snapshot="then")
    assert clerk.facts() == ["a"]


@pytest.mark.parametrize(
    "change", [{"name": "embed-2"}, {"dimensions": 3}, {"metric": "inner_product"}]
)
def test_another_embedding_holds_the_agent_until_it_is_undone_or_accepted(site, clerk, change):
    """crewAIInc/crewAI 2464"""
    first = dict(site.group["models"]["embedding"])
    site.group["models"]["embedding"] = first | change
    site.apply()
    assert "models: embedding embed-1" in " ".join(clerk.scheduler.call(control.STATUS).warnings)
    with refused(f"models: embedding embed-1 .* restore a checkpoint .* agent accept {ONE}"):
        clerk.wake()
    site.group["models"]["embedding"] = first
    site.apply()
    assert clerk.facts() == ["a", "b"]

    site.group["models"]["embedding"] = first | change
    site.apply()
    assert "embedding" in clerk.call(control.ACCEPT).changes[0]
    assert str(*change.values()) in clerk.wake().values()
    clerk.call(control.RESTORE, snapshot="then")
    with refused("models: embedding"):
        clerk.wake()


def test_vectors_that_contradict_the_pin_hold_the_agent(clerk):
    clerk.sql("VECTOR_INDEX", "ALTER TABLE vectors ALTER v TYPE vector(3) USING '[1,2,3]'")
    with refused("vector_index: vectors.v has 3 dimensions, not 2"):
        clerk.wake()
    clerk.call(control.RESTORE, snapshot="then")
    assert clerk.facts() == ["a"]


def test_a_moved_schema_holds_the_agent_and_a_restore_fills_it(site, clerk):
    site.group["memory"][0]["schema"] = "moved_{instance}"
    site.apply()
    with refused(f"memory: the schema memory_{clerk.id} .* -> the schema moved_"):
        clerk.wake()
    undo = clerk.call(control.RESTORE, snapshot="then").undo
    assert (clerk.facts(), clerk.given["MEMORY_SCHEMA"]) == (["a"], f"moved_{clerk.id}")
    clerk.call(control.RESTORE, snapshot=undo)
    with refused("-> the schema moved_"):
        clerk.wake()
    clerk.scheduler.on(ONE, lambda host, it: it.commit(quarantined=False))
    assert clerk.call(control.ERASURE).unreached == ()
    assert clerk.id not in site.postgres.sql(r"\dn")


def test_diff_shows_each_layer_and_a_restore_brings_back_prompts_and_pins(site, clerk):
    site.crm.change_schema()
    with refused("tools: changed 'search'"):
        clerk.wake()
    site.commit, site.group["models"]["chat"] = NEW, "big-2"
    site.apply()
    assert len(clerk.call(control.ACCEPT).changes) == 3
    clerk.call(control.CHECKPOINT, snapshot="now")
    layers = ("memory", "memory_2", "memory_3", "vector_index", "prompts", "tools", "models")
    diff = clerk.call(control.DIFF, old="then", new="now", layers=layers)
    said = {layer.name: " ".join([layer.summary, *layer.changes]) for layer in diff.layers}
    for layer, words in {
        "memory": "1 added",
        "memory_2": "facts",
        "memory_3": "contents",
        "vector_index": "1 added",
        "prompts": f"commit {OLD[:12]} -> {NEW[:12]}; files: 0 added, 0 removed, 1 changed",
        "tools": "search",
        "models": "~ chat: big-1 -> big-2",
    }.items():
        assert words in said[layer], said
    with refused("no layer 'rows'; these have vm, files, memory"):
        clerk.call(control.DIFF, old="then", new="now", layers=("rows",))

    site.commit, site.group["models"]["chat"] = "c" * 40, "big-3"
    site.apply()
    assert clerk.wake()["CHAT_MODEL"] == "big-3"
    clerk.call(control.RESTORE, snapshot="now")
    for _ in range(2):
        assert (clerk.wake()["PROMPTS_COMMIT"], clerk.given["CHAT_MODEL"]) == (NEW, "big-2")
    warnings = " ".join(clerk.scheduler.call(control.STATUS).warnings)
    assert "chat big-2 -> big-3; prompts: commit bbbbbbbbbbbb -> cccccccccccc" in warnings
    site.commit = "d" * 40
    site.apply()
    assert (clerk.wake()["PROMPTS_COMMIT"], clerk.given["CHAT_MODEL"]) == ("d" * 40, "big-3")
    assert clerk.call(control.INSTANCE).pins_differ == ()


def test_prompts_reach_a_guest_that_started_before_its_agent_had_them(clerk):
    pieces = []

    async def call(_, piece, seconds):
        pieces.append((piece.name, piece.commit, piece.last))
        return SimpleNamespace(has=False)

    async def thaw(host, instance):
        await instance.commit(boot=msgspec.structs.replace(instance.row.boot, env={}))
        vm = SimpleNamespace(link=SimpleNamespace(call=call))
        await host.hooks.groups.before_thaw(instance, vm)

    clerk.scheduler.on(ONE, thaw)
    assert pieces[-1:] == [("prompts", OLD, True)]


def test_a_shared_store_is_never_rolled_back_or_erased(site):
    site.postgres.sql("CREATE SCHEMA common", site.postgres.url)
    common = {"type": "postgres", "url": {"env": "PG"}, "schema": "common", "shared": True}
    site.group["memory"].append(common)
    site.apply()
    clerk = Clerk(site, ONE).with_a_past()
    clerk.sql("MEMORY_4", "CREATE TABLE board AS SELECT 'kept'")
    clerk.call(control.RESTORE, snapshot="then")
    assert (clerk.facts(), clerk.sql("MEMORY_4", "TABLE board")) == (["a"], "kept")
    clerk.scheduler.on(ONE, lambda host, it: it.commit(quarantined=False))
    [left] = clerk.call(control.ERASURE).unreached
    assert "memory_4: the schema common" in left
    assert site.postgres.sql("TABLE common.board") == "kept"


def test_a_restore_of_only_some_layers_must_be_asked_for(site, clerk):
    site.group["memory"].append({"type": "postgres", "url": {"env": "PG"}, "schema": "{instance}"})
    site.apply()
    clerk.wake()
    with refused("only part of .* memory_4 is not in it; .* --partial"):
        clerk.call(control.RESTORE, snapshot="then")
    clerk.call(control.CHECKPOINT, snapshot="whole")
    clerk.sql("MEMORY", "CREATE POLICY hidden ON facts USING (true)")
    with refused("nothing was restored, as the present could not be saved"):
        clerk.call(control.RESTORE, snapshot="whole")
    assert clerk.facts() == ["a", "b"]
    undo = clerk.call(control.RESTORE, snapshot="then", partial=True).undo
    assert clerk.facts() == ["a"]
    assert "without its stores" in clerk.call(control.SHOW, snapshot=undo).manifest["note"]


def test_a_tier_checkpoints_the_vm_alone_or_the_whole_group(clerk, monkeypatch):
    monkeypatch.setattr(lifetimes, "ACTION_CHECKPOINTS_KEPT", 2)
    host = clerk.scheduler.host
    instance = clerk.scheduler.do(host.registry.find(ONE))
    clerk.scheduler.on(ONE, lambda _, i: i.commit(quarantined=False))  # or nothing is pruned
    _, alone, whole = (
        clerk.scheduler.do(tier_checkpoints.checkpoint(host, instance, depth))
        for depth in ("vm", "vm", "group")
    )
    clerk.scheduler.on(ONE, lambda _, i: i.commit(quarantined=True))
    then, *kept = clerk.call(control.SNAPSHOTS)
    assert (then.name, [saved.id for saved in kept]) == ("then", [alone, whole])
    clerk.write("c")
    with refused("only part of"):
        clerk.call(control.RESTORE, snapshot=alone)
    clerk.call(control.RESTORE, snapshot=whole)
    assert clerk.facts() == ["a", "b"]


def test_an_application_checkpoint_of_what_was_not_quiesced_fails(site, clerk):
    site.group["consistency"] = "application"
    site.apply()
    with refused("was not quiesced, so no checkpoint was taken: the disk alone"):
        clerk.call(control.CHECKPOINT)
    clerk.call(control.RESTORE, snapshot="then")
    assert [info.consistency for info in clerk.call(control.SNAPSHOTS)] == ["crash", "crash"]


def test_captures_are_sealed_verified_and_survive_a_new_key(site, clerk):
    clerk.write("c-planted-fact")
    saved = clerk.call(control.CHECKPOINT).id
    directory = clerk.scheduler.disk(ONE).parent / "snapshots" / saved
    assert not any(b"planted" in path.read_bytes() for path in directory.iterdir())
    site.secrets["NEXT"] = "n" * 32
    for keys in (["NEXT", "SALES_KEY"], ["NEXT"]):
        site.spec["tenants"]["sales"]["key"] = [{"env": name} for name in keys]
        site.apply()
    clerk.call(control.RESTORE, snapshot="then")

    with (directory / "store-memory").open("ab") as file:
        file.write(b"x")
    assert "store-memory does not match" in clerk.call(control.VERIFY, snapshot=saved)[0].problem
    with refused("store-memory does not match"):
        clerk.call(control.RESTORE, snapshot=saved)
    assert clerk.facts() == ["a"]
    Path(clerk.scheduler.host.storage.artifacts, f"prompts-{OLD}", PROMPTS_ARCHIVE).unlink()
    assert "the prompts in" in clerk.call(control.VERIFY, snapshot="then")[0].problem
