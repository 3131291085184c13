"""Moves and recovery between two vm hosts. tests/native has the faults at each step."""

import json
import os
import re
import signal

import pytest

from fleetspec.client import RefusedError
from fleetspec.contract import control
from fleetspec.contract.users import shard_key
from tests.support import lab_fleet, lab_services
from tests.support.lab_fleet import Load, facts, set_state, write
from tests.support.lab_host import STORAGE
from tests.support.lab_services import actions, answer, awaiting, decide, tell
from tests.support.services import Service
from tests.support.waiting import eventually, fails

pytestmark = pytest.mark.full

ACTOR, USER = "demo/actor", "demo/users/ann"
NAMES = [ACTOR, USER]


@pytest.fixture
def service():
    with Service() as running:
        yield running


@pytest.fixture
def members(lab, service):
    """Both instances begin on lab-1, and lab-2 has the other shards."""
    with lab.edit() as fleet:
        actor = lab_fleet.declare(lab, fleet)
        users = {**actor, "per_user": {"max": 64}}
        fleet["tenants"]["demo"]["agents"] = {"actor": actor, "users": users}
    lab.run("lock")
    lock = lab.directory / "fleet.lock"
    ours = rf"(?m)^(place {ACTOR}|shard demo/users/{shard_key('ann')}) .*"
    lock.write_text(re.sub(ours, r"\1 lab-1", lock.read_text().replace("lab-1", "lab-2")))
    with lab_fleet.applied(lab, {lab_services.PORT: service.url}) as both:
        yield both


def refund(agent, name):
    tell(agent, "/begin", name=name, method="POST", path="/refunds", body={"for": name})
    return awaiting(agent)


def test_an_instance_moves_with_its_memory_and_either_ingress_reaches_it(lab):
    with lab.edit() as fleet:
        # Each host gets an instance, so that both try the agent out in the same apply.
        fleet["tenants"]["demo"]["agents"] = {"actor": lab_fleet.declare(lab, fleet) | {"count": 2}}
        del fleet["backup"]
    with lab_fleet.applied(lab) as (leaving, staying):
        (name,) = [each.name for each in leaving.call(control.INSTANCES)]
        write(staying, name, "before")
        assert (leaving.names(), staying.names()) == ({name}, set())
        set_state(leaving, "draining")
        assert f"{name} is now on {staying.name}" in lab.run("apply", "--yes").stdout
        write(leaving, name, "after")
        assert facts(staying, name) == ["before", "after"]
        assert (leaving.names(), leaving.leftovers(), staying.names()) == (set(), set(), {name})


def write_through_each_ingress(members):
    for name in NAMES:
        for member in reversed(members):
            write(member, name, member.name)
        assert facts(members[0], name) == ["lab-2", "lab-1"]
    assert [member.names() for member in members] == [set(NAMES), set()]


def test_a_drain_under_load_loses_nothing_even_if_its_apply_is_killed(members, service):
    leaving, staying = members
    write_through_each_ingress(members)
    lab, actor = leaving.lab, leaving.agent(ACTOR)
    actor.checkpoint("early")
    pending = refund(actor, "moved")
    set_state(leaving, "draining")
    with Load(members, NAMES, pause=2) as load:
        with lab.start("apply", "--yes") as applying:
            assert any(f"move {ACTOR} to {staying.name}" in line for line in applying.stdout)
            assert any("is now on" in line for line in applying.stdout)
            os.killpg(applying.pid, signal.SIGKILL)
        assert leaving.names().isdisjoint(staying.names())
        lab.run("apply", "--yes")
    assert load.missing(leaving) == []
    assert sorted(load.acknowledged) == NAMES
    assert (leaving.names(), leaving.leftovers()) == (set(), set())
    assert "No changes" in lab.run("plan", "--check").stdout

    actor = staying.agent(ACTOR)
    decide(staying, pending)
    assert answer(actor, "moved")["status"] == 200  # its memory had the call
    assert [action.state for action in actions(actor)] == ["done"]
    assert len(service.effects()) == 1
    assert not any(each.problem for each in actor.call(control.VERIFY, snapshot="early"))


def test_a_lost_host_is_recovered_elsewhere_and_stays_out_when_it_returns(members, service):
    lost, survivor = members
    write_through_each_ingress(members)
    lab, actor = lost.lab, lost.agent(ACTOR)
    # The survivor must take the template from the bucket, even if an earlier move left it a copy.
    template = actor.manifest(actor.checkpoint().id)["template"]["id"]
    survivor.sh(f"rm -rf {STORAGE}/templates/{template}")
    saved = {name: facts(survivor, name) for name in NAMES}
    sent = refund(actor, "sent")
    tell(actor, "/begin", name="voided", method="POST", path="/refunds", body={})
    eventually(lambda: len(actions(actor, "pending")) == 2, 120)
    voided = actions(actor)[-1]
    lab.run("host", "backup")
    decide(lost, sent)
    assert answer(actor, "sent")["status"] == 200
    generation = actor.info.generation
    lab.cut_power(lost.name)
    lost.unplug()
    assert survivor.app.ask(USER, status=503)["error"] == "unavailable"

    assert "set its `state: lost`" in fails(lab, "host", "recover", lost.name, status=2)
    set_state(lost, "lost")
    assert f"is down until `fleetspec host recover {lost.name}`" in lab.run("plan").stdout
    report = lab.run("host", "recover", lost.name, "--yes").stdout.partition("INSTANCE")[2]
    assert all(name in report for name in (*NAMES, "approvals voided: 1"))
    assert {name: facts(survivor, name) for name in NAMES} == saved
    actor = survivor.agent(ACTOR)
    # Its memory is from before the approval, so it asks for both again.
    assert answer(actor, "sent")["status"] in (200, 424)
    assert "its host was lost" in answer(actor, "voided")["body"]["error"]["message"]
    assert {a.id: a.state for a in actions(actor)}[voided.id] == "withdrawn"
    assert len(service.effects()) == 1
    assert actor.info.generation > generation
    assert "BACKUP BEHIND" in lab.run("status").stdout
    assert survivor.call(control.BACK_UP).failure is None
    cost = json.loads(lab.run("cost", "--by", "user", "--json").stdout)
    assert cost["retired"] == [lost.name]
    assert f"the records of the lost {lost.name} end at the last backup" in cost["gaps"]

    lab.power_on(lost.name)
    assert lost.call(control.HEALTH).standing == "unsure"  # the bucket is not in its reach yet
    with pytest.raises(RefusedError, match="not reached the bucket"):
        lost.agent(ACTOR).call(control.WAKE)
    lost.plug_in()
    eventually(lambda: lost.call(control.HEALTH).standing == "lost", 60)
    assert lost.app.ask(USER, status=503)["error"] == "unavailable"
    set_state(lost, "active")
    assert "set aside its old copies" in lab.run("apply", "--yes").stdout
    assert (lost.names(), facts(lost, USER)) == (set(), saved[USER])

    key = f"{STORAGE}/superseded/*/{survivor.agent(USER).info.id}/key"
    assert lost.sh(f"ls {key}").strip()
    assert lab.run("agent", "erase", USER, "--yes").stdout == f"erased {USER}\n"
    lost.sh(f"test ! -e {key}")
    assert "no backup is of" in lab.run("host", "prune-backups", "--yes").stdout
