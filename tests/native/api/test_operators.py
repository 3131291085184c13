"""The day-to-day commands, with a URL and a token and neither SSH nor the spec."""

import json

import pytest

from fleetspec.contract import control
from tests.support import specs
from tests.support.live_fleet import token
from tests.support.shop import keys_on
from tests.support.waiting import eventually


@pytest.fixture
def run(fleet, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLEETSPEC_URL", fleet.host.url)

    def run(who, *words, status=0):
        monkeypatch.setenv("FLEETSPEC_TOKEN", token(who))
        done = specs.run(*words)
        assert done.returncode == status, done
        return done.stdout + done.stderr

    return run


@pytest.fixture
def user(fleet):
    return f"sales/notes/{keys_on(fleet, 'beta')[0]}"


def test_an_operator_works_on_any_host_and_the_audit_names_the_person(fleet, run, user):
    assert json.loads(run("OPERATOR", "agent", "call", user, "--data", "one"))["notes"] == ["one"]
    run("OPERATOR", "agent", "wake", "sales/clerk/1")
    run("OPERATOR", "snapshot", "create", user, "sales/clerk/1", "--name", "both")
    run("OPERATOR", "agent", "call", user, "--data", "two")
    assert run("OPERATOR", "snapshot", "restore", user, "both").count("went back") == 2
    fork = run("OPERATOR", "agent", "fork", user).strip()
    assert json.loads(run("OPERATOR", "agent", "call", fork))["notes"] == ["one"]
    assert "is asleep" in run("OPERATOR", "agent", "sleep", user)
    assert "role `admin`" in run("OPERATOR", "agent", "erase", user, "--yes", status=1)
    assert run("ADMIN", "agent", "erase", user, "--yes").count("erased") == 2
    events = json.loads(run("VIEWER", "audit", "--json", "--tenant", "sales"))
    actors = {event["action"]: event["actor"] for event in events}
    assert (actors["fork"], actors["erase"]) == ("operator:operator", "operator:admin")


def test_a_fork_is_called_whichever_host_has_the_shard_of_its_name(fleet, run, user):
    run("OPERATOR", "agent", "call", user, "--data", "one")
    config, owners = fleet.host.manager.release.agents["sales", "notes"].config, set()
    while owners != set(fleet.hosts):
        fork = run("OPERATOR", "agent", "fork", user).strip()
        assert json.loads(run("OPERATOR", "agent", "call", fork))["notes"] == ["one"]
        owners.add(config.owner(fork.rpartition("/")[2]))
        run("ADMIN", "agent", "erase", fork, "--yes")


def test_a_viewer_finds_why_an_agent_crashed_and_can_change_nothing(fleet, run, user):
    beta = fleet.hosts["beta"]
    machine = beta.machine(beta.call(control.WAKE, instance=user).id)
    machine.guest.log(f"KeyError: {token('AGENTS')}")
    beta.loop.call_soon_threadsafe(machine.crash_agent, 3)
    eventually(lambda: beta.call(control.INSTANCE, instance=user).crashes.restarts)
    shown = run("VIEWER", "agent", "show", user)
    assert "Exit status:         3" in shown and "KeyError: [secret]" in shown
    assert user in run("VIEWER", "status") and "KeyError" in run("VIEWER", "agent", "logs", user)
    assert "ACTION" in run("VIEWER", "action", "list")
    before = beta.call(control.INSTANCE, instance=user)
    for words in ("call", "sleep", "wake", "fork", "quarantine"):
        assert "role" in run("VIEWER", "agent", words, user, status=1)
    for words in (("agent", "exec", user, "--", "true"), ("snapshot", "create", user)):
        assert "role" in run("VIEWER", *words, status=1)
    assert beta.call(control.INSTANCE, instance=user) == before


def test_an_operator_of_some_tenants_sees_nothing_of_the_others(fleet, run, user):
    run("ADMIN", "agent", "wake", user)
    run("ADMIN", "agent", "quarantine", user)
    run("OUTSIDER", "agent", "wake", "other/notes/ann")
    for words in (("status",), ("status", "--json"), ("agent", "list"), ("audit",)):
        output = run("OUTSIDER", *words)
        assert "other" in output and "sales" not in output
    hosts = json.loads(run("OUTSIDER", "status", "--json"))["hosts"]
    assert sum(host["instances"].get("awake", 0) for host in hosts) == 1
    assert "limited to other" in run("OUTSIDER", "agent", "logs", user, status=1)


def test_mistakes_get_a_clear_message(run, monkeypatch):
    assert "not the token of one of its `operators`" in run("WRONG", "status", status=1)
    assert "`operators`" in run("WEB", "status", status=1)
    assert "both FLEETSPEC_URL and" in run("ADMIN", "agent", "list", "-f", ".", status=2)
    assert "needs the spec" in run("ADMIN", "cost", status=2)
    assert "no instance" in run("ADMIN", "agent", "show", "sales/clerk/9", status=1)
    for url, words in (("http://host.example", "unencrypted"), ("host:8443", "write https://")):
        monkeypatch.setenv("FLEETSPEC_URL", url)
        assert words in run("ADMIN", "status", status=2)
