"""What a dead `apply`, a lost host or a given-up instance leaves behind is finished or removed."""

import os

import pytest

from fleetspec.contract import control
from fleetspec.scheduler.backup import inventory, service
from fleetspec.scheduler.migration import completion
from tests.sim import fleets, moves
from tests.sim.scenarios import CLERK
from tests.support import specs


def spec(draining):
    hosts = {name: specs.host(name) for name in ("alpha", "beta")}
    hosts[draining]["state"] = "draining"
    clients = {"clients": {"web": {"tokens": {"env": "WEB"}}}}
    return specs.document({"clerk": {}}, hosts, tenant=clients, ingress={})


@pytest.fixture
def moving(simulate):
    sim = simulate(spec("beta"))
    sim.write(CLERK, "a fact")
    moves.prepare(sim, spec("alpha"))
    return sim


def leftovers(sim):
    kinds = ("arriving", "departed")
    return [path for h in sim.hosts.values() for k in kinds for path in h.storage.glob(f"{k}/*")]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_move_ends_by_itself_if_its_apply_dies_after_the_transfer(moving, restarts):
    sim, (source, target) = moving, moving.hosts.values()
    with sim.operator():
        moves.copy(source, target, CLERK, final=True)
        source.call(control.CEDE, unit=CLERK, to="beta")
        sim.advance(30)
        assert fleets.owners(sim, CLERK) == []
    sim.partitions.add(frozenset(sim.hosts))
    for host in sim.hosts.values() if restarts else ():
        host.crash()
    sim.advance(60)
    assert len(leftovers(sim)) == 2
    fleets.heal(sim)
    sim.advance(60)
    assert fleets.through(sim, source, CLERK).memory == {"a fact"}
    assert (fleets.owners(sim, CLERK), leftovers(sim)) == ([target], [])


def test_a_move_is_dropped_if_its_apply_dies_before_the_transfer(moving):
    sim, (source, target) = moving, moving.hosts.values()
    with sim.operator():
        moves.copy(source, target, CLERK, final=True)
    (staged,) = leftovers(sim)
    os.utime(staged, (sim.kernel.wall_time() - completion.KEPT_SECONDS + 100,) * 2)
    sim.advance(60)
    source.write(CLERK, "another")
    assert (fleets.owners(sim, CLERK), leftovers(sim)) == ([source], [staged])
    sim.advance(60)
    assert (fleets.owners(sim, CLERK), leftovers(sim)) == ([source], [])


def test_a_backup_that_nothing_owns_is_reported_and_later_erased(simulate, monkeypatch):
    monkeypatch.setattr(inventory, "SEARCH_SECONDS", 100)
    monkeypatch.setattr(service, "GIVEN_UP_DAYS", 600 / 86400)
    sim = simulate(fleets.spec(("alpha", "beta"), failover=None))
    sim.advance(1)
    host = fleets.owner(sim, "sales/crowd/1")
    given_up = host.write("sales/crowd/1", "given up").instance_id
    host.call(control.FORK, instance="sales/crowd/1")
    others = ("sales/crowd/2", "sales/crowd/3")
    kept = {fleets.owner(sim, name).write(name, "kept").instance_id for name in others}
    fleets.back_up(*sim.hosts.values())
    backed_up = dict(sim.store.objects)
    host.call(control.ERASURE, instance="sales/crowd/1")
    sim.advance(120)
    sim.store.objects = backed_up | sim.store.objects
    sim.advance(300)
    assert "the bucket has 1 backup that no instance owns" in str(
        host.call(control.STATUS).warnings
    )
    assert f"records/{given_up}" in sim.store.objects
    sim.advance(600)
    assert {name.split("/")[1] for name in sim.store.names("instances/")} == kept
    assert "no instance owns" not in str(host.call(control.STATUS).warnings)


def test_the_templates_of_a_removed_host_go_when_its_claims_expire(simulate):
    sim = simulate(fleets.spec(["alpha"], failover=None))
    sim.write("sales/crowd/1", "a fact")
    sim.store.put("blobs/theirs", b"")
    sim.store.put("uses/removed", b"theirs")
    sim.advance(200)
    needed = set(sim.store.names("blobs/")) - {"blobs/theirs"}
    assert needed and "blobs/theirs" in sim.store.objects
    sim.store.objects["uses/removed"] = (b"theirs", sim.kernel.wall_time() - 8 * 86400)
    sim.advance(200)
    assert (set(sim.store.names("blobs/")), len(sim.store.names("uses/"))) == (needed, 1)
