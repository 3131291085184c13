"""One story on two vm hosts, in order. tests/native has the faults at each step."""

import os
import signal

import pytest

from fleetspec.client import RefusedError
from fleetspec.contract import control
from tests.support import lab_fleet, lab_services
from tests.support.lab import Lab
from tests.support.lab_fleet import Load, facts, set_state
from tests.support.lab_services import actions, awaiting, decide, tell
from tests.support.services import Service
from tests.support.waiting import eventually, fails

# With these keys, the users' shards are on different hosts.
NAMES = ["demo/one", "demo/users/ann", "demo/users/fay"]
ACTOR = "demo/actor"


@pytest.fixture(scope="module")
def service():
    with Service() as running:
        yield running


@pytest.fixture(scope="module")
def members(service, tmp_path_factory):
    with Lab.running(tmp_path_factory.mktemp("fleet") / "lab", hosts=2) as lab:
        with lab.edit() as fleet:
            subject = lab_fleet.declare(lab, fleet)
            fleet["tenants"]["demo"]["agents"] = {
                "one": subject,
                "users": {**subject, "per_user": {"max": 8}},
                "actor": lab_services.declare(lab, fleet),
            }
        with lab_fleet.applied(lab, {lab_services.PORT: service.url}) as both:
            both.sort(key=lambda member: ACTOR not in repr(member.call(control.INSTANCES)))
            yield both


def refund(agent, name):
    tell(agent, "/begin", name=name, method="POST", path="/refunds", body={"for": name})
    return awaiting(agent)


def answer(agent, name):
    eventually(lambda: tell(agent, "/").get(name), 120)
    return tell(agent, "/")[name]


def test_any_door_reaches_the_one_instance(members):
    for name in NAMES:
        for door in members:
            door.app.ask(name, "/write", door.name)
        assert facts(members[0], name) == [door.name for door in members]
    first, second = (member.names() for member in members)
    assert first.isdisjoint(second)
    assert all(any("users" in name for name in own) for own in (first, second))


def test_a_drain_under_load_loses_nothing_and_a_pending_approval_goes_along(members, service):
    leaving, staying = members
    lab, actor = leaving.lab, leaving.agent(ACTOR)
    actor.call(control.WAKE)
    actor.checkpoint("early")
    pending = refund(actor, "moved")
    set_state(leaving, "draining")
    assert f"move {ACTOR} to {staying.name}" in fails(lab, "plan", "--check", status=3)
    with Load(members, NAMES) as load:
        lab.run("apply", "--yes")
    assert (load.refused, load.missing(leaving)) == ([], [])
    assert (leaving.names(), leaving.leftovers()) == (set(), set())
    assert "No changes" in lab.run("plan", "--check").stdout

    actor = staying.agent(ACTOR)
    decide(staying, pending)
    assert answer(actor, "moved")["status"] == 200  # its memory had the call
    assert [action.state for action in actions(actor)] == ["done"]
    assert len(service.effects()) == 1
    assert not any(each.problem for each in actor.call(control.VERIFY, snapshot="early"))


def test_an_apply_that_is_killed_in_a_rebalance_leaves_one_owner(members):
    emptied, full = members
    lab = emptied.lab
    set_state(emptied, "active")
    assert f"from {full.name} to {emptied.name}" in lab.run("lock", "--rebalance").stdout
    lock = lab.directory / "fleet.lock"
    was = f"place {ACTOR} {full.name}"
    lock.write_text(lock.read_text().replace(was, f"place {ACTOR} {emptied.name}"))
    with Load(members, NAMES) as load:
        with lab.start("apply", "--yes") as applying:
            assert any("is now on" in line for line in applying.stdout)
            os.killpg(applying.pid, signal.SIGKILL)
        assert emptied.names().isdisjoint(full.names())
        lab.run("apply", "--yes")
    assert load.missing(full) == []
    assert ACTOR in emptied.names()
    assert emptied.names().isdisjoint(full.names())


def test_a_lost_host_is_recovered_elsewhere_and_stays_out_when_it_returns(members, service):
    lost, survivor = members
    lab, actor = lost.lab, lost.agent(ACTOR)
    theirs = sorted(lost.names() - {ACTOR})
    saved = {name: facts(survivor, name) for name in theirs}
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
    assert survivor.app.ask(theirs[0], status=503)["error"] == "unavailable"

    assert "set its `state: lost`" in fails(lab, "host", "recover", lost.name, status=2)
    set_state(lost, "lost")
    assert f"is down until `fleetspec host recover {lost.name}`" in lab.run("plan").stdout
    report = lab.run("host", "recover", lost.name, "--yes").stdout.partition("INSTANCE")[2]
    assert all(name in report for name in (*theirs, ACTOR, "approvals voided: 1"))
    assert {name: facts(survivor, name) for name in theirs} == saved
    actor = survivor.agent(ACTOR)
    # Its memory is from before the approval, so it asks for both again.
    assert answer(actor, "sent")["status"] in (200, 424)
    assert "its host was lost" in answer(actor, "voided")["body"]["error"]["message"]
    assert {a.id: a.state for a in actions(actor)}[voided.id] == "withdrawn"
    assert len(service.effects()) == 2
    assert actor.info.generation > generation
    assert "BACKUP BEHIND" in lab.run("status").stdout

    lab.power_on(lost.name)
    assert lost.call(control.HEALTH).standing == "unsure"  # the bucket is not in its reach yet
    with pytest.raises(RefusedError, match="not reached the bucket"):
        lost.agent(ACTOR).call(control.WAKE)
    lost.plug_in()
    eventually(lambda: lost.call(control.HEALTH).standing == "lost", 60)
    assert lost.app.ask(theirs[0], status=503)["error"] == "unavailable"
    set_state(lost, "active")
    assert "set aside its old copies" in lab.run("apply", "--yes").stdout
    assert (lost.names(), facts(lost, theirs[0])) == (set(), saved[theirs[0]])
