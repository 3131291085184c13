"""Pins, schedules and disk-only restores, on real schedulers without VMs."""

import json
import shutil
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest

from fleetspec.cli import queries
from fleetspec.contract import control
from fleetspec.placement import lockfile
from fleetspec.scheduler.controllers import default_policy, snapshot_policy
from fleetspec.scheduler.lifecycle import recovery
from fleetspec.ssh.errors import RefusedError
from tests.native.hosts import CLERK
from tests.native.sleepers import Clock, change_row, checkpoints, listen_for_alerts, put_to_sleep

HOUR, DAY = 3600, 86400
AGENT = ("sales", "clerk")
PAIR = (f"{CLERK}/1", f"{CLERK}/2")
IN_THE_VM = dict.fromkeys(("memory", "vector_index", "prompts", "tools", "models"), "vm")


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def command(site, *words, **expected):
    """`Site.command`, for commands that look up an instance's owner in the lock."""
    lock = SimpleNamespace(placement=site.placement)
    with mock.patch.object(lockfile, "read_lock", lambda _: lock):
        return site.command(*words, **expected)


def follow(site, host="alpha"):
    """One round of the agent's snapshot policy."""
    here = site.schedulers[host].host
    policy = here.release.agents[AGENT].config.snapshots
    adopted = default_policy.record_adoptions(here).get(AGENT)
    site.schedulers[host].do(snapshot_policy.Follower(here, AGENT, policy, adopted).run())


def take(site, name=None):
    return site.call("alpha", control.CHECKPOINT, instance=CLERK, snapshot=name)


def reasons(site, name=CLERK):
    return [info.reason for info in checkpoints(site, name)]


def pins(site, host="alpha"):
    return {info.name: info.pinned for info in checkpoints(site, host=host) if info.name}


def rebuild_index(site, name):
    scheduler = site.schedulers[name]
    host, instance_id = scheduler.host, site.call(name, control.INSTANCE, instance=CLERK).id
    scheduler.do(host.database.forget_instance(instance_id))
    scheduler.do(recovery._index_or_discard(host, host.storage.instances / instance_id))


def newest_only(sites):
    site = sites({"snapshots": "p"}, snapshot_policies={"p": {"keep": {"within": "1s"}}})
    site.start()
    return site


def test_two_restores_keep_both_undo_checkpoints_and_the_named_one(sites, clock):
    site = newest_only(sites)
    take(site, "before-change")
    take(site)
    change_row(site, quarantined=True)  # a restore then starts no VM
    for _ in range(2):
        site.call("alpha", control.RESTORE, instance=CLERK, snapshot="before-change")
    change_row(site, quarantined=False)
    take(site)
    clock.advance(13 * DAY)
    follow(site)
    assert reasons(site) == ["asked", "before-restore", "before-restore", "asked"]
    clock.advance(2 * DAY)
    follow(site)
    assert [info.name for info in checkpoints(site)] == ["before-change", None]


def test_a_named_cut_is_pinned_on_every_member(sites):
    site = sites({"count": 2})
    for name in PAIR:
        site.start(name)
    command(site, "snapshot", "create", *PAIR, "--name", "both")
    assert [info.pinned for name in PAIR for info in checkpoints(site, name)] == [True, True]


def test_an_old_named_checkpoint_is_pinned_until_an_unpin_which_then_lasts(sites, clock):
    site = newest_only(sites)
    for name in ("kept", "freed", None):
        take(site, name)

    async def store_as_before_names_pinned(host, instance):
        for row in host.database.checkpoints(instance.row.id):
            instance.vault().path(row.info.id, "pinned").unlink(missing_ok=True)
            msgspec.structs.force_setattr(row.info, "pinned", False)
            await host.database.save(row)

    site.schedulers["alpha"].on(CLERK, store_as_before_names_pinned)
    assert pins(site) == {"kept": True, "freed": True}

    site.call("alpha", control.PIN, instance=CLERK, snapshot="freed", pinned=False)
    rebuild_index(site, "alpha")
    assert pins(site) == {"kept": True, "freed": False}
    site.apply(alpha="draining")
    assert pins(site, "beta") == {"kept": True, "freed": False}
    rebuild_index(site, "beta")
    clock.advance(DAY)
    follow(site, "beta")
    assert pins(site, "beta") == {"kept": True}


def test_the_default_policy_prunes_its_own_checkpoints_and_leaves_earlier_ones(sites, clock):
    site = sites({"snapshots": "none"})
    site.start()
    earlier = [take(site) for _ in range(3)]
    del site.spec["tenants"]["sales"]["agents"]["clerk"]["snapshots"]
    site.apply()
    rebuild_index(site, "alpha")
    for _ in range(40):
        site.write("more")
        clock.advance(DAY + HOUR)
        follow(site)
    kept = checkpoints(site)
    assert kept[:3] == earlier and not any(info.pinned for info in kept)
    assert 7 <= len(kept[3:]) <= 11 and {info.reason for info in kept[3:]} == {"scheduled"}


def test_after_an_upgrade_only_an_instance_that_runs_gets_a_default_checkpoint(sites, clock):
    site = sites({"count": 2})
    for name in PAIR:
        site.start(name)
    clock.advance(30 * DAY)
    follow(site)
    site.write("a fact", PAIR[0])
    follow(site)
    assert [reasons(site, name) for name in PAIR] == [[], []]
    clock.advance(DAY + HOUR)
    site.restart("alpha")
    follow(site)
    assert [reasons(site, name) for name in PAIR] == [["scheduled"], []]


@pytest.mark.parametrize("short_of", ["budget.storage", "storage.reserve"])
def test_default_checkpoints_pause_before_they_use_up_the_room(sites, clock, short_of):
    site = sites()
    site.spec["tenants"]["sales"]["budget"] = {"storage": "100GiB"}
    site.apply()
    host = site.schedulers["alpha"].host
    follow(site)
    site.start()
    clock.advance(2 * DAY)
    if short_of == "budget.storage":
        change_row(site, stored_bytes=int(host.registry.tenant("sales").budget.storage * 0.85))
    else:
        host.reserve = lambda: int(shutil.disk_usage(host.storage.root).free * 0.75)
    follow(site)
    assert reasons(site) == []
    warnings = site.call("alpha", control.STATUS).warnings
    assert any("no default daily checkpoints" in line and short_of in line for line in warnings)
    take(site)  # an operator still has room


@pytest.mark.parametrize("note", [None, "the hook failed", "1 requests were still open"])
def test_a_scheduled_checkpoint_that_cannot_quiesce_is_taken_and_reported(sites, clock, note):
    site = sites(
        {"consistency_group": "g", "snapshots": "p"},
        consistency_groups={"g": IN_THE_VM},
        snapshot_policies={"p": {"every": "1h", "keep": {"within": "1s"}}},
    )
    site.start()
    alerts = listen_for_alerts(site)

    def an_hour_later(consistency, note=None):
        put_to_sleep(site, consistency=consistency, note=note)
        clock.advance(HOUR)
        follow(site)
        return [info.consistency for info in checkpoints(site)]

    assert an_hour_later("application") == ["application"]
    for _ in range(3):
        assert an_hour_later("crash", note) == ["application", "crash"]
    problem = site.call("alpha", control.INSTANCE, instance=CLERK).problem
    assert "only crash-consistent" in problem and (note or "no `quiesce` hook") in problem
    assert alerts() == ["checkpoint not quiesced"]
    with pytest.raises(RefusedError, match="was not quiesced"):
        take(site)
    assert an_hour_later("application") == ["application"]
    assert site.call("alpha", control.INSTANCE, instance=CLERK).problem is None


def from_another_kernel(site, names):
    for name in names:
        site.start(name)
        site.write("then", name)
        put_to_sleep(site, name, kernel="4.19")
    command(site, "snapshot", "create", *names, "--name", "old")
    for name in names:
        change_row(site, name, sleep=None, quarantined=True)  # a restore then starts no VM
        site.write("now", name)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (PAIR[:1], (PAIR[0], "old")),
        (PAIR, (PAIR[0], "old")),
        (PAIR, (CLERK, "--before", "2100-01-01")),
    ],
    ids=["one", "cut", "before"],
)
def test_a_restore_from_another_kernel_offers_the_disk_alone(sites, names, words):
    site = sites({"count": 2})
    from_another_kernel(site, names)
    restore = ("snapshot", "restore", *words)
    if "--before" in words:
        restore += ("--alone",)

    assert "with its disk alone" in command(site, *restore, "--dry-run").stdout
    refusal = str(command(site, *restore, fails=True).exception)
    assert "host kernel 4.19" in refusal and "add --yes" in refusal
    with pytest.raises(RefusedError, match="To restore its disk alone"):
        site.call("alpha", control.RESTORE, instance=names[0], snapshot="old", alone=True)
    assert all(site.facts(name, "alpha") == ["then", "now"] for name in names)

    outcomes = json.loads(command(site, *restore, "--yes", "--json").stdout)
    assert [bool(o["undo"] and o["memory_refused"]) for o in outcomes] == [True] * len(names)
    for name in names:
        info = site.call("alpha", control.INSTANCE, instance=name)
        assert (site.facts(name, "alpha"), info.state) == (["then"], "stopped")
        assert "only the disk was restored" in info.notice


@pytest.mark.parametrize(("setting", "questions"), [("refuse", 1), ("cold_boot", 0)])
def test_the_operator_is_asked_unless_the_spec_has_answered(sites, setting, questions):
    site = sites({"on_incompatible": setting})
    from_another_kernel(site, [CLERK])
    with mock.patch.object(queries, "confirm") as confirm:
        command(site, "snapshot", "restore", CLERK, "old")
    assert (confirm.call_count, site.facts(host="alpha")) == (questions, ["then"])
