"""The files in deploys/, under `apply`'s runner and under the stock `pyinfra` command."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fleetspec.engine import runner
from fleetspec.planning.hostplan import HostPlan
from fleetspec.planning.survey import Survey
from fleetspec.resources import shipped
from fleetspec.rollout import deploy_context, health_check, session
from fleetspec.rollout.target import Target
from fleetspec.ssh.connection import Result
from fleetspec.ssh.errors import HostError
from tests.support import command, fake_ssh, plans

SECRETS = {"DEMO_KEY": "9f2c4e7a1b8d3f60a5c9e2b7d4f81a36c0e5b9d27f4a8c13e6b0d5f9a2c7e481"}


@pytest.fixture
def target(connector, tmp_path, monkeypatch):
    """A bare machine, planned and ready for its first apply."""
    monkeypatch.setattr(os, "environ", {**os.environ, **SECRETS})
    intent = plans.intent_in(tmp_path)
    made = Target(intent, "one", connector)
    session.look(Survey(intent, {"one": made}, intent.secrets(required=True), to_apply=True))
    intent.save_placement()
    made.tars = dict.fromkeys(made.plan.pushes, Path(__file__))
    monkeypatch.setattr(health_check, "confirm", lambda _: connector.change(["confirm"]))
    return made


def test_a_first_apply_prepares_everything_before_it_switches(target, tmp_path):
    deploy_context.deploy(target)
    ran = target.connector.connection.commands
    steps = (
        *("apt-get", "mkdir -p /var/lib/fleetspec/", "fleetspec-storage put", "fleetspec-artifact"),
        *("ln -s /etc/fleetspec/current/", "sync -f /etc/systemd/system"),
        *("fleetspec-release stage", "fleetspec-release switch", "daemon-reload"),
        *("systemctl start fleetspec-vms", "fleetspec-release load restart", "confirm"),
    )
    order = [next(n for n, line in enumerate(ran) if step in line) for step in steps]
    assert order == sorted(order)
    assert f"storage one {target.storage_id}" in (tmp_path / "fleet.lock").read_text()
    assert SECRETS["DEMO_KEY"] not in "".join(ran)


def test_an_empty_plan_runs_no_command(target):
    target.plan, target.record_storage_id = HostPlan(host="one", group="a", state="unchanged"), None
    target.connector.connection.commands.clear()
    deploy_context.deploy(target)
    assert target.connector.connection.commands == []


def test_a_lost_lock_is_reported_as_such_when_a_fact_meets_it(target, monkeypatch):
    monkeypatch.setattr(runner, "DEPLOYS", ["release"])
    target.connector.connection.run = lambda *_, **__: Result(1, b"", b"it has lost its lock")
    with pytest.raises(HostError, match=r"^one: it has lost its lock$"):
        deploy_context.deploy(target)


def test_directories_and_links_converge_on_a_real_file_system(target, tmp_path, monkeypatch):
    def run_here(argv, stdin, timeout):
        line = f"chown() {{ :; }}; sync() {{ :; }}; {argv[-1]}"  # The test may not run as root.
        done = subprocess.run(["sh", "-c", line], capture_output=True)
        return Result(done.returncode, done.stdout, done.stderr)

    volume, linked, new = tmp_path / "volume", tmp_path / "linked", tmp_path / "a new/storage"
    volume.mkdir()
    volume.chmod(0o2755)
    linked.symlink_to(volume)
    links = [tmp_path / name for name in ("new.wants/unit", "masked", "copied")]
    links[1].symlink_to("/dev/null")
    links[2].write_text("[Unit]")
    target.plan = target.plan.amended(
        marks_storage=False,
        directories={str(linked): "700", str(new): "755"},
        links=dict.fromkeys(map(str, links), "/nowhere/yet"),
    )
    target.connector.connection = SimpleNamespace(run=run_here)
    monkeypatch.setattr(runner, "DEPLOYS", ["storage", "units"])
    deploy_context.deploy(target)
    assert linked.is_symlink()
    assert [path.stat().st_mode & 0o7777 for path in (volume, new)] == [0o700, 0o755]
    assert {os.readlink(link) for link in links} == {"/nowhere/yet"}


def stock_pyinfra(directory, deploy, option):
    (directory / "fleet.yaml").write_text(plans.FLEET)
    arguments = (fake_ssh.__file__, option, f"@fleetspec/{directory}", shipped("deploys") / deploy)
    env = {**SECRETS, "HOME": str(directory), "XDG_CACHE_HOME": str(directory / "cache")}
    done = command.fleetspec("-P", *arguments, program=sys.executable, cwd=directory, env=env)
    return done.stdout.splitlines(), done.stderr


def test_a_dry_run_writes_nothing_here_or_on_the_host(tmp_path):
    ran, said = stock_pyinfra(tmp_path, "host.py", "--dry")
    assert "switch" in said
    assert [path.name for path in tmp_path.iterdir()] == ["fleet.yaml"]
    scripts = {line.split()[0] for line in ran if line.startswith("fleetspec-")}
    assert scripts == {"fleetspec-observe", "fleetspec-intact"}
    assert not any(line.startswith(("mkdir", "ln ", "apt-get", "sync")) for line in ran)


def test_a_real_run_locks_the_host_and_saves_the_placement_first(tmp_path):
    ran, _ = stock_pyinfra(tmp_path, "storage.py", "-y")
    scripts = [line.split()[0].removeprefix("fleetspec-") for line in ran]
    assert scripts[:3] == ["observe", "lock", "observe"]
    assert scripts[-1] == "storage"
    assert "demo/notes/1" in (tmp_path / "fleet.lock").read_text()
