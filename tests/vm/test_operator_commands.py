"""`doctor`, `host bench`, `status --bundle` and `agent wake --cold --stranded`, on a real host."""

import json
import tarfile

import pytest

from fleetspec.contract import control, layout
from tests.support.command import CHECKOUT
from tests.support.lab_host import STORAGE, TOKEN
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.needs("subject")]


def test_doctor_passes_the_machine_that_applied_the_fleet(lab):
    findings = lab.json("doctor", "--connect")["findings"]
    passed = {each["check"] for each in findings if each["level"] == "ok"}
    assert passed >= {"build tools", "namespaces", "secrets", "ssh keys", "hosts", "mirror"}


@pytest.mark.needs("chat")
def test_a_benchmark_leaves_the_host_as_it_was_and_simulate_takes_it(lab, host, agents, tmp_path):
    def state():
        return host.call(control.INSTANCES), host.sh(f"ls {STORAGE}/templates")

    awake, asleep = agents("demo/crowd/1"), agents("demo/crowd/2")
    for agent in (awake, asleep):
        agent.write(agent.name)
    asleep.sleep()
    before, out = state(), tmp_path / "bench.json"
    options = ("--instances", 2, "--cycles", 3, "--out", out)
    print(lab.run("host", "bench", host.name, *options).stdout)
    measured = {each["agent"]: each for each in json.loads(out.read_text())["agents"]}
    assert measured.keys() >= {"demo/chat", "demo/crowd"}  # Other tests may have added agents.
    for figures in measured.values():
        assert 2**20 < figures["density"]["awake_bytes"] < figures["memory"]
        assert 0 < figures["snapshot_bytes"] < figures["density"]["asleep_bytes"]
    assert (state(), host.leftovers()) == (before, set())
    assert (awake.facts(), asleep.facts()) == ([awake.name], [asleep.name])

    trace, chat = CHECKOUT / "examples/activity.csv", measured["demo/chat"]
    simulated = lab.json("simulate", trace, "--bench", out, "--agent", "demo/chat")
    assert simulated["wake_delay"] == pytest.approx(chat["wake"]["mean"])


def test_a_bundle_has_no_secret_that_only_the_host_knows(lab, host, agents, tmp_path):
    user = agents("demo/visited/planted user@example.org")
    user.write("planted words")
    crashed = user.info
    host.sh(f"kill -9 {crashed.pid}")
    eventually(lambda: user.info.state == "stopped")
    stored = f"{layout.CURRENT}/{layout.agent_secrets_dir('demo', 'subject')}/API_TOKEN"
    with host.scheduler_with(f"ExecStartPre=/usr/bin/grep -H . {stored}"):
        eventually(lambda: TOKEN in host.sh(f"journalctl -u {layout.SCHEDULER_UNIT} -n 50"))
    token = lab.directory / "secrets/token"
    token.unlink()
    try:
        lab.run("status", "--bundle", tmp_path / "report.tgz")
    finally:
        token.write_text(TOKEN)

    with tarfile.open(tmp_path / "report.tgz") as tar:
        files = {e.name.rpartition("/")[2]: tar.extractfile(e).read().decode() for e in tar}
    key = (lab.directory / "secrets/other").read_text()
    assert [name for name, text in files.items() if "planted" in text or key in text] == []
    assert "API_TOKEN:[secret]" in files["journal.txt"]
    assert f"## demo/visited/{crashed.id}\nconsole: " in files["guests.txt"]
    assert f"demo/visited/{crashed.id}" in files["status.json"]
    assert host.sh("uname -r") in files["facts.txt"]
    assert f"Id={layout.SCHEDULER_UNIT}" in files["units.txt"]


def test_one_command_cold_starts_the_stranded_and_no_others(lab, host, agents):
    idle, busy, sound = crowd = [agents(f"demo/crowd/{number}") for number in (1, 2, 3)]
    for agent in crowd:
        agent.write(agent.name)
    idle.sleep()
    sound.sleep()
    assert host.call(control.CLOSE) == {}
    host.sh("sed 's/^model name.*/model name : Another CPU/' /proc/cpuinfo > /run/cpuinfo")
    with host.scheduler_with("BindReadOnlyPaths=/run/cpuinfo:/proc/cpuinfo"):
        sound.call(control.WAKE, cold=True)
        generation = sound.sleep().generation
        asked = lab.run("agent", "wake", "--cold", "--stranded", check=False)
        listed = [agent.name in asked.stdout for agent in crowd]
        assert (asked.returncode, listed) == (2, [True, True, False])

        done = lab.json("agent", "wake", "--cold", "--stranded", "--yes")
        assert done == {"started": [idle.name, busy.name], "skipped": {}, "failed": {}}
        assert [agent.info.state for agent in crowd] == ["asleep", "awake", "asleep"]
        assert (host.call(control.STRANDED), sound.info.generation) == ({}, generation)
        state = idle.ask()
        assert (state["memory"], state["disk"]) == ([], [idle.name])
