"""Moves a unit between simulated hosts, with the calls that `fleetspec apply` makes."""

from fleetspec.contract import control
from fleetspec.placement.placer import place
from tests.sim import internals, releases
from tests.support import specs


def move(sim, spec, unit, source, target):
    """Apply a spec that places the unit on `target`, and carry its instances there."""
    prepare(sim, spec)
    giver, taker = sim.hosts[source], sim.hosts[target]
    with sim.operator():
        copy(giver, taker, unit, final=False)
        copy(giver, taker, unit, final=True)
        giver.call(control.CEDE, unit=unit, to=target)
        taker.call(control.TAKE, unit=unit)
        giver.call(control.LET_GO, unit=unit)
    sim.apply(spec)
    for host in sim.hosts.values():
        host.call(control.SETTLE)


def prepare(sim, spec):
    """Give each host the agents that it will take, while every unit keeps its owner."""
    fleet = specs.load(spec)
    rendered = releases.write(fleet, sim.secrets, place(specs.load(sim.spec)), place(fleet))
    for reload in sim.begin_reloads(*rendered):
        reload.result()


def copy(giver, taker, unit, *, final):
    ids = tuple(giver.call(control.DEPART, unit=unit, final=final))
    for shipment in giver.call(control.PACK, unit=unit, instances=ids, final=final):
        for item in taker.begin_call(control.EXPECT, shipment).result():
            _carry(giver, taker, unit, shipment.instance, item)
    taker.call(control.LAND, unit=unit, instances=ids, final=final)


def _carry(giver, taker, unit, instance_id, item):
    content = giver.begin("read cargo", lambda s: internals.read_cargo(s, instance_id, item))
    cargo = (unit, instance_id, item, content.result())
    taker.begin("write cargo", lambda s: internals.write_cargo(s, *cargo)).result()
