"""One host: what is planned is applied, drift is mended, and secrets stay secret."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from fleetspec.resources import shipped
from tests.container.harness import (
    CANARY,
    CURRENT,
    ONLY_CANARY,
    SCHEDULER,
    apply,
    assert_settled,
    footprint,
    has,
    main_pid,
    notes,
    other_version,
    release,
    revise,
)
from tests.support import command
from tests.support.sessions import ssh_commands_of
from tests.support.waiting import fails

ARTIFACTS = "/var/lib/fleetspec/artifacts"
VMS = "fleetspec-vms.service"


def plan_of(lab, **options):
    return lab.json("plan", *ONLY_CANARY, **options)["hosts"][CANARY]


def test_what_is_planned_is_applied_and_a_second_apply_does_nothing(settled):
    lab = settled
    mark = revise(lab)
    scheduler = main_pid(lab, SCHEDULER)
    planned = fails(lab, "plan", "--check", *ONLY_CANARY, status=3)
    assert "restart demo/notes: env REVISION" in planned
    assert apply(lab, *ONLY_CANARY).stdout.startswith(planned)
    assert has(lab, CANARY, mark)
    assert main_pid(lab, SCHEDULER) == scheduler
    assert len(lab.ssh(CANARY, "ls -A /etc/fleetspec/releases").stdout.split()) == 2

    before = footprint(lab)
    assert_settled(lab, *ONLY_CANARY)
    assert "1 unchanged" in apply(lab, *ONLY_CANARY).stdout
    assert footprint(lab) == before


@pytest.mark.full
def test_the_host_has_what_render_writes(settled, tmp_path):
    settled.run("render", "--out", tmp_path / "out")
    tree = tmp_path / "out" / CANARY
    files = sorted(str(path.relative_to(tree)) for path in tree.rglob("[!.]*") if path.is_file())
    on_host = settled.ssh(CANARY, f"cd {CURRENT} && cat {' '.join(files)}").stdout
    assert on_host == "".join((tree / name).read_text() for name in files)


@pytest.mark.full
def test_a_no_op_takes_as_few_commands_for_many_agents_as_for_one(settled):
    lab = settled
    for_one = ssh_commands_of(lab, CANARY, lambda: apply(lab, *ONLY_CANARY))
    with lab.edit() as fleet:
        agents = fleet["tenants"]["demo"]["agents"]
        agents.update({f"extra-{n}": {"image": "notes"} for n in range(600)})
    apply(lab, *ONLY_CANARY)
    assert 0 < ssh_commands_of(lab, CANARY, lambda: apply(lab, *ONLY_CANARY)) == for_one <= 6


@pytest.mark.full
def test_edits_to_the_release_are_found_and_undone(settled):
    lab = settled
    lab.ssh(
        CANARY,
        f"""cd {CURRENT}
        sed -i 's/"disk": 2/"disk": 9/' agents/demo/notes/agent.json
        sed -i 's/"lab"/"other"/' host.json
        rm agents/demo/notes/vm.json
        touch 'agents/my
notes'
        chmod 644 secrets/tenants/demo/keys/0
        chown ops probe/vm.json
        printf 'x\\377' >> probe/network.nft""",
    )
    plan = plan_of(lab)
    assert set(plan["drift"]) == {
        "agents/demo/notes/agent.json edited by hand",
        "agents/demo/notes/vm.json removed by hand",
        "agents/my\nnotes added by hand",
        "host.json edited by hand",
        "probe/network.nft edited by hand",
        "probe/vm.json mode or owner changed by hand",
        "secrets/tenants/demo/keys/0 mode or owner changed by hand",
    }
    assert plan["restarts"] == {}
    assert "host.json edited by hand" in fails(lab, "verify", *ONLY_CANARY)
    apply(lab, *ONLY_CANARY)
    assert_settled(lab, *ONLY_CANARY)


@pytest.mark.full
def test_units_packages_and_artifacts_are_mended(settled):
    lab = settled
    vms = main_pid(lab, VMS)
    lab.ssh(
        CANARY,
        f"""set -e
        systemctl stop fleetspec-scheduler.socket
        systemctl disable {SCHEDULER}
        rm /etc/systemd/system/sockets.target.wants/fleetspec-scheduler.socket
        dpkg --remove nftables
        chmod 755 /var/lib/fleetspec
        cd {ARTIFACTS}
        printf x | dd of=$(echo guest-*/initrd) conv=notrunc
        touch image-*/image.squashfs
        rm -r firecracker-*""",
    )
    plan = plan_of(lab)
    drift = "\n".join(plan["drift"])
    for found in (f"{SCHEDULER} is stopped", "socket is disabled", "nftables", "another mode"):
        assert found in drift
    assert [name.split("-")[0] for name in plan["pushes"]] == ["firecracker", "guest"]
    assert main_pid(lab, SCHEDULER) == 0
    apply(lab, *ONLY_CANARY)
    lab.run("verify", *ONLY_CANARY)
    assert main_pid(lab, VMS) == vms


@pytest.mark.full
def test_verify_finds_damage_that_plan_does_not_look_for(settled):
    lab = settled
    flip = "cp -p initrd /root/was; printf x | dd of=initrd conv=notrunc; touch -r /root/was initrd"
    lab.ssh(CANARY, f"cd {ARTIFACTS}/guest-* && {flip}")
    results = json.loads(lab.run("verify", "--json", *ONLY_CANARY, check=False).stdout)
    lab.ssh(CANARY, f"cp -p /root/was {ARTIFACTS}/guest-*/initrd")
    (failure,) = (result for result in results if result["status"] == "failed")
    assert failure["check"] == "artifacts_match_their_checksums"
    assert "delete it and run `fleetspec apply`" in failure["details"][0]


@pytest.mark.full
def test_a_reload_follows_from_what_the_scheduler_loaded_not_from_the_files(settled):
    lab = settled
    revise(lab)
    apply(lab, *ONLY_CANARY)
    new = release(lab)
    lab.ssh(
        CANARY,
        f"""set -e; cd /etc/fleetspec
        cp -P current/secrets previous/
        ln -sfn $(readlink previous) current; systemctl restart {SCHEDULER}
        ln -sfn {new} current""",
    )
    plan = plan_of(lab)
    assert (plan["switch"], plan["scheduler"]) == (False, "reload")
    apply(lab, *ONLY_CANARY)
    assert_settled(lab, *ONLY_CANARY)


@pytest.mark.full
def test_an_upgrade_restarts_the_scheduler_but_not_the_unit_that_holds_vms(settled, tmp_path):
    lab = settled
    scheduler, vms = main_pid(lab, SCHEDULER), main_pid(lab, VMS)
    upgraded = other_version(tmp_path, "# A later version.")
    assert "restart the scheduler" in apply(lab, *ONLY_CANARY, env=upgraded).stdout
    assert main_pid(lab, SCHEDULER) not in (0, scheduler)
    assert main_pid(lab, VMS) == vms


def test_a_planted_secret_appears_nowhere_but_in_its_file(lab, tmp_path):
    with lab.edit() as fleet:
        notes(fleet)["secrets"] = {"TOKEN": {"env": "PLANTED"}}
    path = "secrets/tenants/demo/agents/notes/TOKEN"
    seen = ""
    for value, how in (("planted-old-$(id)", "added"), ("planted-new-'x'", "changed")):
        for args in (("plan", "--json", "--out", tmp_path / "plan"), ("apply", "--yes")):
            result = lab.run(*args, *ONLY_CANARY, env={"PLANTED": value})
            seen += result.stdout + result.stderr + (tmp_path / "plan").read_text()
        assert f"secret {path}: {how}" in result.stdout
        assert lab.ssh(CANARY, f"cat {CURRENT}/{path}").stdout == value
    # The journal has every command line, from sudo.
    seen += lab.ssh(CANARY, "journalctl --sync; journalctl -a").stdout
    assert "fleetspec-release" in seen
    assert "planted-" not in seen
    listed = json.loads(lab.ssh(CANARY, f"cat {CURRENT}/files.json").stdout)["files"]
    assert listed[path].split()[-1] not in seen
    assert lab.ssh(CANARY, f"cat {CURRENT}/secrets/digest.key").stdout not in seen
    assert lab.ssh(CANARY, f"stat -c %a {CURRENT}/{path}").stdout == "600\n"
    copies = lab.ssh(CANARY, "grep -rl planted- /etc/fleetspec /var/lib/fleetspec/release-secrets")
    assert copies.stdout == lab.ssh(CANARY, f"realpath {CURRENT}/{path}").stdout
    assert copies.stdout.startswith("/var/lib/fleetspec/")

    without = lab.run("plan", "--check", *ONLY_CANARY).stdout
    assert "not compared" in without
    assert "PLANTED is not set" in without


@pytest.mark.full
def test_a_machine_of_another_fleet_or_name_is_refused(lab):
    before = footprint(lab, "lab-2")
    with lab.edit() as fleet:
        for key in ("address", "host_key"):
            fleet["hosts"][CANARY][key], fleet["hosts"]["lab-2"][key] = (
                fleet["hosts"]["lab-2"][key],
                fleet["hosts"][CANARY][key],
            )
    assert "is the host 'lab-2' of the fleet 'lab'" in fails(lab, "apply", "--yes", *ONLY_CANARY)
    assert footprint(lab, "lab-2") == before


@pytest.mark.full
def test_on_a_terminal_it_asks(lab):
    mark = revise(lab)
    for answer, status in ((b"no\n", 1), (b"yes\n", 0)):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        line = [command.PROGRAM, "apply", "-f", lab.directory, *ONLY_CANARY]
        result = subprocess.run(line, stdin=terminal, capture_output=True, text=True, timeout=120)
        os.close(keyboard)
        os.close(terminal)
        assert "Apply this plan?" in result.stderr
        assert (result.returncode, has(lab, CANARY, mark)) == (status, status == 0)


@pytest.mark.full
def test_the_deploys_run_under_the_stock_pyinfra_command(lab):
    mark = revise(lab)
    lab.ssh("lab-2", f"dpkg --remove nftables; rm -r {ARTIFACTS}/firecracker-*")

    def pyinfra(*args):
        program = Path(sys.executable).with_name("pyinfra")
        options = ("--limit", "eu", "-y", f"@fleetspec/{lab.directory}")
        return command.fleetspec(*options, *args, program=program)

    assert "uid=0(root)" in pyinfra("exec", "--", "id").stderr
    pyinfra(shipped("deploys") / "packages.py")
    lab.ssh("lab-2", "command -v nft")
    assert not has(lab, "lab-2", mark)
    pyinfra(shipped("deploys") / "host.py")
    assert_settled(lab, "--group", "eu")
    assert not has(lab, "lab-4", mark)
