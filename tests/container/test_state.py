"""No apply destroys state unasked.

Container hosts boot no guests, so these tests write instances into the scheduler's database.
"""

import secrets

import pytest

from tests.container.harness import (
    CANARY,
    CURRENT,
    ONLY_CANARY,
    SCHEDULER,
    apply,
    assert_settled,
    footprint,
    kill_at,
    relay_to_canary,
)
from tests.support.waiting import fails

INSTANCES = "/var/lib/fleetspec/instances"
PLANT = """
import asyncio, msgspec, os, pathlib
from fleetspec.scheduler.snapshots.keys import Keyring
from fleetspec.scheduler.state.database import Database
from fleetspec.scheduler.state.rows import InstanceRow

database = Database(pathlib.Path("/var/lib/fleetspec/state.db"))
keys = Keyring([open("/etc/fleetspec/current/secrets/tenants/kept/keys/0", "rb").read()])
for id, name, parent in ("1" * 16, "1", None), ("2" * 16, "2", None), ("f" * 16, "twin", "2" * 16):
    (directory := pathlib.Path("/var/lib/fleetspec/instances", id)).mkdir()
    keys.write_instance_key(directory / "key", id, os.urandom(32))
    row = InstanceRow(id=id, tenant="kept", agent="diary", key=name, uid=database.new_uid(),
                      tenant_key=keys.newest.id, created=1, since=1, state="stopped",
                      forked_from=parent)
    (directory / "instance.json").write_bytes(msgspec.json.encode(row))
    asyncio.run(database.save(row))
"""
EVERYTHING = {"kept/diary/1", "kept/diary/2", "kept/diary/twin"}


@pytest.fixture
def stateful(lab):
    """kept/diary/1 and /2 have state on the canary, and /2 has a fork. /3 has never started."""
    if not (key := lab.directory / "secrets/kept").exists():
        key.write_text(secrets.token_hex(32))
    with lab.edit() as fleet:
        fleet["tenants"]["kept"] = {
            "key": {"file": "secrets/kept"},
            "hosts": {"group": "canary"},
            "agents": {"diary": {"image": "notes", "count": 3}},
        }
    apply(lab, *ONLY_CANARY)
    launcher = lab.ssh(CANARY, f"cat {CURRENT}/bin/fleetspec-host").stdout
    planting = launcher.partition("if sys.argv")[0] + PLANT
    lab.ssh(CANARY, f"systemctl stop {SCHEDULER} && python3 -IS -", input=planting)
    lab.ssh(CANARY, f"systemctl start {SCHEDULER}")
    yield lab
    wipe = f"rm -rf /var/lib/fleetspec/state.db* {INSTANCES}/*"
    lab.ssh(CANARY, f"systemctl stop {SCHEDULER}; {wipe}; systemctl start {SCHEDULER}")


def agents(fleet):
    return fleet["tenants"]["kept"]["agents"]


def with_state(lab):
    listed = lab.json("agent", "list")
    return {each["name"] for each in listed if each["state"] != "new"}


def test_destroying_must_be_named_and_allowed_and_comes_after_the_gate(stateful):
    lab = stateful
    before = footprint(lab)
    with lab.edit() as fleet:
        agents(fleet)["diary"]["count"] = 1
    said = fails(lab, "apply", "--yes", *ONLY_CANARY)
    assert "removed kept/diary/3: never started" in said
    assert "--allow-destroy kept/diary/2" in said
    only_the_parent = ("--allow-destroy", "kept/diary/2")
    assert "destroy kept/diary/twin and" in fails(lab, "apply", "-y", *only_the_parent)
    assert "`kept/diary`?" in fails(lab, "apply", "-y", "--allow-destroy", "kept/dairy", status=2)
    assert footprint(lab) == before

    with lab.restoring_fleet(), relay_to_canary(lab):
        fails(lab, "apply", "--yes", *ONLY_CANARY, "--allow-destroy", "kept/diary")
    assert with_state(lab) == EVERYTHING

    apply(lab, *ONLY_CANARY, "--allow-destroy", "kept/diary")
    assert with_state(lab) == {"kept/diary/1"}
    assert_settled(lab, *ONLY_CANARY)


@pytest.mark.full
def test_what_a_killed_apply_did_not_erase_is_named_again(stateful):
    lab = stateful
    with lab.edit() as fleet:
        del fleet["tenants"]["kept"]
        fleet["rollout"][0]["soak"] = "1h"
    kill_at(lab, "done", *ONLY_CANARY, "--allow-destroy", "kept/diary")
    with lab.edit() as fleet:
        del fleet["rollout"][0]["soak"]
    plan = lab.json("plan", *ONLY_CANARY)["hosts"][CANARY]
    assert (plan["switch"], set(plan["destroys"])) == (False, EVERYTHING)
    apply(lab, *ONLY_CANARY, "--allow-destroy", "kept/diary")
    assert lab.ssh(CANARY, f"ls {INSTANCES}").stdout == ""


@pytest.mark.full
def test_a_rename_keeps_state_and_so_does_its_revert(stateful):
    lab = stateful

    def rename(count):
        with lab.edit() as fleet:
            earlier = agents(fleet).pop("diary")
            agents(fleet)["journal"] = {**earlier, "count": count, "renamed_from": "diary"}

    with lab.restoring_fleet(), relay_to_canary(lab):
        rename(count=3)
        assert "renamed kept/journal" in fails(lab, "apply", "--yes", *ONLY_CANARY)
    assert with_state(lab) == EVERYTHING

    rename(count=1)
    apply(lab, *ONLY_CANARY, "--allow-destroy", "kept/diary")
    assert with_state(lab) == {"kept/journal/1"}
    assert lab.ssh(CANARY, f"ls {INSTANCES}").stdout.split() == ["1" * 16]


@pytest.mark.full
def test_protect_holds_against_allow_destroy_even_with_the_scheduler_down(stateful):
    lab = stateful
    with lab.edit() as fleet:
        agents(fleet)["diary"]["protect"] = True
    apply(lab, *ONLY_CANARY)
    with lab.edit() as fleet:
        del fleet["tenants"]["kept"]
    for action in ("start", "stop"):
        lab.ssh(CANARY, f"systemctl {action} {SCHEDULER}")
        said = fails(lab, "apply", "--yes", *ONLY_CANARY, "--allow-destroy", "kept/diary")
        assert "it is protected" in said
    assert len(lab.ssh(CANARY, f"ls {INSTANCES}").stdout.split()) == 3


@pytest.mark.full
def test_storage_and_keys_that_state_depends_on_cannot_be_changed(stateful):
    lab = stateful
    with lab.restoring_fleet():
        with lab.edit() as fleet:
            fleet["hosts"][CANARY]["storage"] = {"path": "/srv/fleet"}
        assert "state is in /var/lib/fleetspec" in fails(lab, "apply", "--yes", *ONLY_CANARY)
    with lab.restoring_fleet():
        with lab.edit() as fleet:
            fleet["tenants"]["kept"]["key"] = {"env": "NEW_KEY"}
        before = footprint(lab)
        said = fails(lab, "apply", "--yes", *ONLY_CANARY, env={"NEW_KEY": secrets.token_hex(32)})
    assert "lacks the key of 3 instances" in said
    assert footprint(lab) == before
    assert_settled(lab, *ONLY_CANARY)
