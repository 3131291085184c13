"""What an apply does to agents that have state. One apply carries a change for each test."""

import gzip
import hashlib
import os
from types import SimpleNamespace

import pytest

from fleetspec.contract import control
from tests.support.lab_host import STORAGE, TOKEN
from tests.support.waiting import eventually, fails

pytestmark = [pytest.mark.full, pytest.mark.needs("notes", "oci", "restarts", "subject")]


NEW_TOKEN = "rotated-token-81bd4e"


@pytest.fixture(scope="module")
def changed(site, lab, host):
    site.discard()
    names = (
        "demo/subject",
        "demo/sleeper",
        "demo/crowd/1",
        "other/keeper",
        "other/doomed",
        "other/before/ann",
    )
    subject, sleeper, awake, *others = map(host.agent, names)
    for agent in others:
        agent.ask("/", agent.name)
    others[0].checkpoint("under-the-old-key")
    others[0].sleep()
    sleeper.ask()
    sleeper.sleep()
    awake.ask()
    boxed = host.agent("demo/boxed")
    boxed.sh("echo disk > /data/file; echo outside > /tmp/file; echo memory > /run/file")
    boxed.sleep()
    subject.write("kept")
    subject.sh(
        "echo kept | tee /root/file /app/chat.db /opt/file; "
        "echo stale | tee /app/agent.py /usr/bin/installed"
    )
    plain, plain_sleeper = host.agent("demo/plain/1"), host.agent("demo/plain/2")
    for agent in (plain, plain_sleeper):
        agent.ask("/", "kept")
    plain_sleeper.sleep()

    (lab.directory / "secrets/token").write_text(NEW_TOKEN)
    (lab.directory / "secrets/other-new").write_text(os.urandom(32).hex())
    with lab.edit() as fleet:
        fleet["images"]["second"] = {
            "debian": {"packages": ["python3"], "copy": {"./subject": "/app", "./notes": "/extra"}},
            "command": ["python3", "/app/agent.py"],
        }
        bigger = {"image": "second", "memory": "320MiB", "disk": "3GiB", "env": {"MODE": "b"}}
        fleet["tenants"]["demo"]["agents"]["subject"].update(bigger)
        agents = fleet["tenants"]["demo"]["agents"]
        # Only the second image has that directory. The two agents share its template.
        # A blank instance passes, as the health gate requires, and one that has the file fails.
        verify = ["sh", "-c", "test ! -e /extra || test ! -e /data/file"]
        # Without `after_restore`, the rotated token would restart it once it has gone back.
        hooks = {"verify": verify, "after_restore": ["sh", "-c", ":"]}
        agents["boxed"].update(bigger, hooks=hooks)
        agents["riser"] = {**agents["sleeper"], "wake": ["* * * * *", "0 0 31 2 *"]}
        other = fleet["tenants"]["other"]
        other["key"] = [{"file": "secrets/other-new"}, {"file": "secrets/other"}]
        del other["agents"]["doomed"]
        other["agents"]["after"] = {**other["agents"].pop("before"), "renamed_from": ["before"]}
    awake_before = awake.info
    refusal = lab.run("apply", "--yes", check=False)
    survived = others[1].info.state
    output = lab.run("apply", "--yes", "--allow-destroy", "other/doomed").stdout
    return SimpleNamespace(**locals())


def test_state_is_destroyed_only_when_it_is_named(host, changed):
    assert changed.refusal.returncode != 0
    assert "--allow-destroy other/doomed" in changed.refusal.stdout + changed.refusal.stderr
    assert changed.survived == "awake"
    assert "other/doomed" not in [instance.name for instance in host.call(control.INSTANCES)]


def test_a_new_image_size_and_env_restart_the_agent_after_a_checkpoint(changed):
    assert any("restart" in line and "demo/subject" in line for line in changed.output.splitlines())
    state = changed.subject.ask()
    assert (state["memory"], state["disk"], state["env"]["MODE"]) == ([], ["kept"], "b")
    files = "cat /root/file /app/chat.db /opt/file /data/terminated"
    assert changed.subject.sh(files).split() == ["kept"] * 4
    assert changed.subject.sh("test ! -e /usr/bin/installed && ls /extra") == "agent.py"
    assert "ended on its stop signal" in changed.subject.events("restart")[-1].detail
    assert int(changed.subject.sh("df --output=size -BM / | tail -1 | tr -d M")) > 2800
    assert int(changed.subject.sh("grep MemTotal /proc/meminfo").split()[1]) > 256 * 1024
    (before,) = changed.subject.checkpoints()
    changed.subject.call(control.RESTORE, snapshot=before.id)
    assert changed.subject.facts() == ["kept"]
    assert changed.subject.info.restart_pending
    changed.subject.erase()


def test_an_instance_that_fails_on_a_new_image_goes_back_with_its_memory(host, changed):
    boxed = changed.boxed
    assert (boxed.info.state, boxed.info.restart_pending) == ("asleep", True)
    assert boxed.ask("/cgi-bin/self")["uid"] == 1234
    assert boxed.sh("cat /data/file /tmp/file /run/file").split() == ["disk", "outside", "memory"]
    assert "failed on its new image" in boxed.info.problem
    # Without its memory too, it stays on the image that works, and does not try the other again.
    boxed.sh("sync")
    host.sh(f"kill -9 {boxed.info.pid}")
    eventually(lambda: boxed.info.state == "stopped")
    assert boxed.sh("cat /data/file /tmp/file").split() == ["disk", "outside"]
    assert (len(boxed.events("go-back")), boxed.info.coherent) == (1, True)
    boxed.erase()


def test_a_schedule_wakes_an_agent_that_nobody_called(host, changed):
    riser = host.agent("demo/riser")
    eventually(lambda: riser.events("scheduled-wake"), 150)
    assert "after_restore:schedule" in riser.ask()["hooks"]
    assert (riser.events("start")[0].actor, riser.info.state) == ("schedule", "awake")


def test_todays_secrets_apply_awake_or_at_wake_and_show_nowhere(host, changed):
    assert changed.sleeper.ask()["secret"] == changed.awake.ask()["secret"] == NEW_TOKEN
    assert changed.awake.info.pid == changed.awake_before.pid
    said = (
        changed.output
        + host.sh("journalctl -u fleetspec-scheduler -o cat")
        + str(host.call(control.AUDIT))
    )
    assert TOKEN not in said and NEW_TOKEN not in said


def test_a_rotated_secret_restarts_an_agent_without_after_restore(changed):
    eventually(lambda: changed.plain.events("restart"), 120)
    assert changed.plain_sleeper.info.state == "asleep"
    for agent in (changed.plain, changed.plain_sleeper):
        state = agent.ask()
        assert (state["served"], state["notes"]) == (1, ["kept"])
        assert NEW_TOKEN in agent.sh(f"cat /proc/{state['pid']}/environ")
        assert [checkpoint.reason for checkpoint in agent.checkpoints()] == ["restart"]
        assert "API_TOKEN changed" in agent.events("restart")[-1].detail
        agent.erase()


def test_a_renamed_agent_keeps_its_memory(host, changed):
    state = host.agent("other/after/ann").ask()
    assert (state["served"], state["notes"]) == (2, ["other/before/ann"])


def test_an_unrelated_key_is_refused_before_the_host_changes(lab, host, changed):
    (lab.directory / "secrets/unrelated").write_text(os.urandom(32).hex())
    with lab.restoring_fleet():
        with lab.edit() as fleet:
            fleet["tenants"]["other"]["key"] = {"file": "secrets/unrelated"}
        said = fails(lab, "apply", "--yes")
    assert "Put the old key back" in said and "Nothing was changed" in said
    assert lab.run("plan", "--check").returncode == 0


def test_sleepers_outlive_their_tenants_old_key_and_their_firecracker_release(lab, host, changed):
    keeper = host.agent("other/keeper")
    eventually(lambda: keeper.events("rotate-key"))
    release = keeper.info.firecracker
    # Only one real release is at hand, so the second is the same in another archive.
    with lab.edit() as fleet:
        packed = (lab.directory / fleet["firecracker"]["archive"]).read_bytes()
        repacked = gzip.compress(gzip.decompress(packed), 1)
        (lab.directory / "second.tgz").write_bytes(repacked)
        fleet["firecracker"].update(
            archive="second.tgz", sha256=hashlib.sha256(repacked).hexdigest()
        )
        fleet["tenants"]["other"]["key"] = {"file": "secrets/other-new"}
    sleepers = sum(instance.state == "asleep" for instance in host.call(control.INSTANCES))
    listing = f"cd {STORAGE}/artifacts; ls -d firecracker-*"
    before = set(host.sh(listing).split())  # Earlier tests may have left other releases.
    output = lab.run("apply", "--yes").stdout
    assert f"stay on an older Firecracker release: {sleepers}\n" in output
    second = host.firecracker()
    assert second != release
    assert {release, second} <= set(host.sh(listing).split()) <= {*before, second}

    assert (keeper.ask()["served"], keeper.info.firecracker) == (2, release)
    keeper.call(control.RESTORE, snapshot="under-the-old-key")
    assert keeper.ask()["notes"] == ["other/keeper"]
