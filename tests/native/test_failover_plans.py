"""What `plan`, `lock` and an operator's commands make of a failover, and of an apply that died."""

from dataclasses import replace
from unittest import mock

import pytest

from fleetspec import spec
from fleetspec.contract import control
from fleetspec.contract.transit import Unit
from fleetspec.images import pins
from fleetspec.placement import lockfile
from fleetspec.rollout import transfer
from tests.native import planning
from tests.native.hosts import CLERK
from tests.support.buckets import minio, section, server  # noqa: F401 (fixtures)


@pytest.fixture
def site(sites, minio):  # noqa: F811
    site = sites(backup=section(minio), failover={}, ingress={})
    site.start()
    site.write("a fact")
    site.apply()
    site.back_up()
    return planning.with_lock(site)


def fail_over(site):
    """The loops do not run here, so this takes their steps, as if alpha were silent meanwhile."""

    def step(name, work):
        scheduler = site.schedulers[name]
        return scheduler.do(work(scheduler.wired.calls.failover, scheduler.host.release.host))

    async def watch(failover, config):
        await failover._watch_once(await failover._backup.bucket(), config.failover)
        for seen in failover._watch._seen.values() if config.host == "beta" else ():
            seen.since -= 200

    for name in ("alpha", "beta", "alpha"):
        assert step(name, lambda failover, _: failover.renew())
    step("alpha", watch)
    step("alpha", lambda failover, _: failover.renew())
    for _ in range(3):
        step("beta", watch)
    step("beta", lambda failover, _: failover.arrivals._list_all())
    step("alpha", lambda failover, _: failover.renew())
    step("alpha", lambda failover, _: _awaited(failover._giving_up))
    assert step("alpha", lambda failover, _: failover.renew())


async def _awaited(task):
    assert await task


def test_plan_shows_a_failover_and_lock_adopts_it(site):
    fleet = spec.load(site.root / "fleet.yaml")
    fail_over(site)
    assert (site.owners(), site.facts()) == (["beta"], ["a", "fact"])
    assert site.command("agent", "show", CLERK).stdout.count("beta")
    shown = planning.text_of(planning.look(site))
    assert f"{CLERK} failed over to this host; run `fleetspec lock`" in shown
    assert f"move {CLERK} to alpha" in shown

    storage = dict.fromkeys(site.schedulers, "0" * 16)
    lockfile.write_lock(fleet, replace(lockfile.read_lock(fleet), storage=storage))
    with mock.patch.object(pins, "resolve", lambda fleet, known, _: pins.held(fleet, known)):
        assert "failed over from alpha to beta: 1" in site.command("lock").stdout
    assert lockfile.read_lock(fleet).placement.instances == {CLERK: "beta"}
    lockfile.write_lock(fleet, replace(lockfile.read_lock(fleet), storage={}))
    shown = planning.text_of(planning.look(site))
    assert "failed over" not in shown and "move sales" not in shown


def test_the_bucket_cannot_change_under_failover(site):
    site.spec["backup"]["url"] = "s3://vault/elsewhere"
    assert "first apply without `failover`" in planning.text_of(planning.look(site))


def test_without_an_ingress_the_next_command_ends_the_move_of_a_dead_apply(sites):
    site = sites()
    site.start()
    site.write("a fact")
    (move,) = site.prepare(alpha="draining").moves
    with site.connect("alpha") as sender, site.connect("beta") as receiver:
        transfer._transfer_ownership(move, sender, receiver)
        sender.call(control.LET_GO, Unit(unit=CLERK))
    assert planning.with_lock(site).owners() == []
    site.command("agent", "show", CLERK)
    assert (site.owners(), site.facts()) == (["beta"], ["a", "fact"])
