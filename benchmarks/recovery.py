"""Drain a host and refill it under load; cut its power and recover; then bring it back.

Run it with `make bench NAME=recovery`. Its last line is JSON; docs/performance.md has the method.

`double_owners` counts the instances that both hosts would wake, after the refill and at three
stages of the return. `lost_instances` counts those that lack a write from before their backup.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from fleetspec.client import RefusedError
from fleetspec.contract import control
from tests.support import lab_fleet
from tests.support.lab import Lab
from tests.support.lab_fleet import Load, facts, set_state, write
from tests.support.waiting import eventually


def timed(lab, *command):
    began = time.monotonic()
    print(lab.run(*command, timeout=3600).stdout, flush=True)
    return round(time.monotonic() - began, 1)


def double_owners(members, names):
    """Those that more than one host would run, when asked itself and not through a door."""

    def runs(member, name):
        try:
            return member.agent(name).call(control.WAKE).state == "awake"
        except RefusedError:
            return False

    return sum(sum(runs(member, name) for member in members) > 1 for name in names)


def uploaded(member):
    before = member.call(control.STATUS).backup.uploaded_bytes
    status = member.call(control.BACK_UP)
    assert status.failure is None, status
    return status.uploaded_bytes - before


def drain_and_refill(members, names):
    host, result = members[0], {}
    with Load(members, names) as load:
        set_state(host, "draining")
        result["moved"] = len(host.names())
        result["drain_seconds"] = timed(host.lab, "apply", "--yes")
        assert host.names() == set()
        set_state(host, "active")
        host.lab.run("lock", "--rebalance")
        result["refill_seconds"] = timed(host.lab, "apply", "--yes")
    print(*load.refused, sep="\n", flush=True)
    return result | {
        "acknowledged_writes": sum(map(len, load.acknowledged.values())),
        "refused_on_drain": len(load.refused),
        "lost_on_drain": len(load.missing(host)),
        "double_owners": double_owners(members, names),
    }


def increments(host):
    """With its instances asleep: the bytes for none that changed, and for one with one write."""
    agents = [host.agent(name) for name in sorted(host.names())]
    for agent in agents:
        agent.sleep()
    uploaded(host)
    unchanged = uploaded(host)
    write(host, agents[0].name, "another")
    agents[0].sleep()
    return {"uploaded_bytes_unchanged": unchanged, "uploaded_bytes_changed": uploaded(host)}


def lose_and_recover(members, names):
    (lost, survivor), result = members, {}
    lab, theirs = lost.lab, sorted(lost.names())
    with Load([survivor], names):
        saved = {name: facts(survivor, name) for name in theirs}
        uploaded(lost)
        lab.cut_power(lost.name)
        lost.unplug()
        set_state(lost, "lost")
        began = time.monotonic()
        timed(lab, "host", "recover", lost.name, "--yes")
        found = {name: facts(survivor, name) for name in theirs}
        result["recover_seconds"] = round(time.monotonic() - began, 1)
    result["recovered"] = len(theirs)
    result["lost_instances"] = sum(found[n][: len(saved[n])] != saved[n] for n in theirs)
    lab.power_on(lost.name)
    doubles = double_owners(members, names)
    lost.plug_in()
    eventually(lambda: lost.call(control.HEALTH).standing == "lost", 120)
    doubles += double_owners(members, names)
    set_state(lost, "active")
    timed(lab, "apply", "--yes")
    return result | {"double_owners": doubles + double_owners(members, names)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instances", type=int, default=10)
    count = parser.parse_args().instances
    names = [f"demo/crowd/{number}" for number in range(1, count + 1)]
    with tempfile.TemporaryDirectory() as work, Lab.running(Path(work, "lab"), hosts=2) as lab:
        with lab.edit() as fleet:
            crowd = {**lab_fleet.declare(lab, fleet), "count": count}
            fleet["tenants"]["demo"]["agents"] = {"crowd": crowd}
        with lab_fleet.applied(lab) as members:
            for name in names:
                write(members[0], name, "first")
            moves = drain_and_refill(members, names) | increments(members[0])
            print(moves, flush=True)
            loss = lose_and_recover(members, names)
    doubles = moves["double_owners"] + loss["double_owners"]
    print(json.dumps(moves | loss | {"instances": count, "double_owners": doubles}))


if __name__ == "__main__":
    main()
