"""A client's commands and writes pass the agent's risk policy, through the real gateway."""

import os

import pytest

from fleetspec.contract import control
from fleetspec_client import ApiError, Client
from tests.support import e2b
from tests.support.live_fleet import token
from tests.support.shop import document
from tests.support.waiting import eventually, in_background


@pytest.fixture
def fleet(start):
    spec = document(
        ("alpha",), approvers={"leads": {"members": {"ann": {"token": {"env": "ANN"}}}}}
    )
    tiers = {"low": {}, "medium": {"checkpoint": "vm"}, "critical": {"approval": {"by": "leads"}}}
    rules = [
        {"command": "touch *", "tier": "critical"},
        {"writes": "/**/keys/**", "tier": "critical"},
        {"command": "rm *", "tier": "medium"},
        {"kind": "workspace", "tier": "low"},
    ]
    spec["risk_policies"] = {"coding": {"tiers": tiers, "rules": rules}}
    spec["tenants"]["sales"]["agents"]["box"]["risk"] = "coding"
    return start(spec)


@pytest.fixture
def client(fleet):
    with Client(fleet.host.url, "sales", token("CODER")) as client:
        yield client


@pytest.fixture
def box(client, guest):
    guest.guard((box := client.create("box")).id)
    return box


def decide(fleet, decision):
    eventually(lambda: fleet.ok("POST", "/v1/approvals", {}, by="ANN"))
    (waiting,) = fleet.ok("POST", "/v1/approvals", {}, by="ANN")
    (shown,) = fleet.ok("POST", "/v1/approvals", {"id": waiting["action"]["id"]}, by="ANN")
    statement = {"id": shown["action"]["id"], "decision": decision, "seen": shown["seen"]}
    (intent,) = (each.intent for each in fleet.host.call(control.ACTIONS, id=statement["id"]))
    fleet.ok("POST", "/v1/approvals", statement, by="ANN")
    return intent.body


def states(client, box):
    return [each.state for each in client.actions(box)]


def test_a_risky_command_is_preceded_by_a_checkpoint(client, box):
    assert client.workspace(box).run("echo plain").stdout == b"plain\n"
    assert (client.checkpoints(box), client.actions(box)) == ([], [])
    assert client.workspace(box).run("cd . && /bin/rm -f old").exit.status == 0
    (action,) = client.actions(box)
    assert (action.what, action.tier, action.state) == ("workspace run", "medium", "done")
    assert [each.reason for each in client.checkpoints(box)] == ["action"]


def test_reading_a_commands_output_is_no_work_that_a_review_must_spare(fleet, client, box):
    place, instance = client.workspace(box), fleet.host.manager.registry.loaded[box.id]
    process = place.start("echo plain")
    used = instance.used
    assert list(place.output(process))[-1].exit and place.processes() and place.stat(".")
    assert instance.used == used


def test_a_command_waits_for_its_approval_or_is_rejected_or_withdrawn(fleet, client, box, guest):
    place = client.workspace(box)
    approved = place.start("touch approved")
    assert (approved.state, approved.pid, guest.holds) == ("waiting", None, 0)
    assert b"touch approved" in decide(fleet, "approve")
    assert list(place.output(approved))[-1].exit.status == 0
    rejected = place.start("touch rejected")
    decide(fleet, "reject")
    assert "rejected" in list(place.output(rejected))[-1].exit.error
    place.signal(withdrawn := place.start("touch withdrawn"))
    assert "cancelled" in list(place.output(withdrawn))[-1].exit.error
    eventually(lambda: states(client, box) == ["withdrawn", "rejected", "done"])
    assert os.listdir(guest.home) == ["approved"]


def test_a_write_is_judged_by_where_its_links_lead(fleet, client, box, guest):
    (guest.home / "home/keys").mkdir(parents=True)
    (guest.home / "innocent").symlink_to("home/keys")
    place = client.workspace(box)
    writing = in_background(place.write, "innocent/key", "x" * 2**22)
    assert f"{guest.home}/home/keys/key".encode() in decide(fleet, "approve")
    assert writing.result(30).size == 2**22
    for change in (lambda: place.remove("home"), lambda: place.move("home", "away")):
        changing = in_background(change)
        decide(fleet, "reject")
        with pytest.raises(ApiError, match=r"403 denied.*rejected"):
            changing.result(30)
    assert (guest.home / "home/keys/key").exists()


def test_an_admin_needs_no_approval(fleet, client, box):
    with Client(fleet.host.url, "sales", token("ADMIN")) as admin:
        assert admin.workspace(box).run("touch mine").exit.status == 0
    assert client.actions(box) == []


def test_a_command_that_e2bs_sdk_gave_up_on_never_runs(fleet, client, guest):
    env = e2b.environment(fleet.host.url, token("CODER"))
    own = e2b.run_python("import e2b; print(e2b.Sandbox.create('box').sandbox_id)", env).strip()
    guest.guard(own)
    code = """
import sys, e2b
try:
    e2b.Sandbox.connect(sys.argv[1]).commands.run("touch late", timeout=3)
except e2b.TimeoutException:
    print("gave up")
"""
    assert e2b.run_python(code, env, own) == "gave up\n"
    eventually(lambda: states(client, own) == ["withdrawn"])
