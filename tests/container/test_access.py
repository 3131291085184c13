"""Reaching hosts: host keys, logins, sudo and jump hosts."""

import os
import socket
import subprocess

import pytest

from fleetspec import spec
from fleetspec.client import HostClient, RefusedError, UnreachableError, ask_hosts
from fleetspec.contract import control
from fleetspec.ssh import errors
from fleetspec.ssh.connection import Connection
from tests.container.harness import (
    CANARY,
    apply,
    assert_settled,
    footprint,
    has,
    on_host,
    revise,
)
from tests.support.waiting import eventually, fails


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty ~/.ssh, and no agent."""
    monkeypatch.setenv(
        "XDG_CACHE_HOME", os.getenv("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (tmp_path / ".ssh").mkdir()
    return tmp_path / ".ssh"


def whoami(lab, host=CANARY):
    with Connection(spec.load(lab.directory).hosts[host]) as connection:
        return connection.run(["sh", "-c", "id -un; uname -n"]).stdout.decode().split()


def entry(lab, host):
    return f"{lab.record.host(host).address} {lab.record.host(host).host_key}\n"


def test_an_unknown_host_key_is_refused_and_not_remembered(lab, home):
    before = footprint(lab)
    revise(lab)
    with lab.edit() as fleet:
        del fleet["hosts"][CANARY]["host_key"]
    (home / "config").write_text("StrictHostKeyChecking no\n")
    assert "unknown host key" in fails(lab, "apply", "--yes", "--group", "canary", input="yes\n")
    assert footprint(lab) == before
    assert not (home / "known_hosts").exists()

    (home / "known_hosts").write_text(entry(lab, CANARY))
    subprocess.run(["ssh-keygen", "-H", "-f", home / "known_hosts"], check=True)
    assert whoami(lab) == ["root", CANARY]


def test_a_changed_host_key_is_refused(lab, home):
    (home / "known_hosts").write_text(entry(lab, CANARY))
    with lab.edit() as fleet:
        fleet["hosts"][CANARY]["host_key"] = fleet["hosts"]["lab-2"]["host_key"]
    with pytest.raises(errors.ChangedHostKeyError, match=r"hosts\.lab-1\.host_key"):
        whoami(lab)


def test_a_key_that_is_not_authorised_is_reported(lab, home):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / "new"], check=True)
    with lab.edit() as fleet:
        fleet["ssh"]["key"] = str(home / "new")
    with pytest.raises(errors.AuthenticationError, match="authentication as ops failed"):
        whoami(lab)


def test_a_key_with_a_passphrase_works_through_the_agent(lab, home, monkeypatch):
    plain = lab.record.home / "id_ed25519"
    locked = home / "locked"
    locked.write_bytes(plain.read_bytes())
    locked.chmod(0o600)
    subprocess.run(["ssh-keygen", "-q", "-p", "-N", "a passphrase", "-f", locked], check=True)
    with lab.edit() as fleet:
        fleet["ssh"]["key"] = str(locked)
    with pytest.raises(errors.AuthenticationError, match="needs a passphrase"):
        whoami(lab)

    monkeypatch.setenv("SSH_AUTH_SOCK", str(home / "agent"))
    with subprocess.Popen(["ssh-agent", "-D", "-a", home / "agent"]) as agent:
        try:
            eventually((home / "agent").exists)
            subprocess.run(["ssh-add", plain], check=True)
            assert whoami(lab) == ["root", CANARY]
        finally:
            agent.terminate()


def test_sudo_that_wants_a_password_is_reported(lab):
    rule = "/etc/sudoers.d/zz-password"
    with (
        on_host(lab, CANARY, f"echo 'ops ALL=(ALL) PASSWD: ALL' > {rule}", f"rm {rule}"),
        pytest.raises(errors.SudoError, match="sudo needs a password for ops"),
    ):
        whoami(lab)


def test_ssh_config_fills_in_what_the_spec_leaves_out(lab, home):
    (home / "config").write_text(f"Include {lab.ssh_config}\n")
    with lab.edit() as fleet:
        del fleet["ssh"], fleet["hosts"][CANARY]["ssh"], fleet["hosts"][CANARY]["host_key"]
        fleet["hosts"][CANARY]["address"] = CANARY
    assert whoami(lab) == ["root", CANARY]


def test_a_proxy_command_is_used(lab, home):
    (home / "config").write_text(f"ProxyCommand ssh -F {lab.ssh_config} -W %h:%p lab-2\n")
    jump = lab.record.host("lab-2").address
    with Connection(spec.load(lab.directory).hosts[CANARY]) as connection:
        seen = connection.run(["sh", "-c", "journalctl --sync; journalctl -u ssh -o cat"]).stdout
    assert f"for ops from {jump} " in seen.decode()


@pytest.mark.full
def test_a_jump_host_is_checked_as_strictly(lab, home):
    jump = lab.record.host(CANARY).address
    mark = revise(lab)
    with lab.edit() as fleet:
        fleet["groups"]["eu"] = {"ssh": {"jump": jump}}
    said = fails(lab, "apply", "--yes", "--group", "eu", input="yes\n")
    assert f"unknown host key: the jump host {jump}" in said

    (home / "known_hosts").write_text(entry(lab, CANARY))
    apply(lab, "--group", "eu")
    assert_settled(lab, "--group", "eu")
    assert has(lab, "lab-3", mark)
    assert f"for ops from {jump} " in lab.ssh("lab-3", "journalctl -u ssh").stdout


def test_a_command_gets_its_bytes_and_its_deadline(lab):
    data = os.urandom(300_000)
    with Connection(spec.load(lab.directory).hosts[CANARY]) as connection:
        assert connection.run(["cat"], stdin=data).stdout == data
        assert connection.run(["echo", "$(id); 'x'"]).stdout == b"$(id); 'x'\n"
        with pytest.raises(errors.DeadlineError):
            connection.run(["sleep", "5"], timeout=0.2)


def test_the_client_makes_typed_calls_and_raises_refusals(lab):
    rc = "/home/ops/.bashrc"
    chatty = on_host(lab, CANARY, f"touch {rc}; sed -i '1i echo hi' {rc}", f"sed -i 1d {rc}")
    with chatty, HostClient(spec.load(lab.directory).hosts[CANARY]) as client:
        assert client.call(control.STATUS).host == CANARY
        with pytest.raises(RefusedError) as refused:
            client.call(control.INSTANCE, control.Target(instance="demo/nobody"))
        assert refused.value.code == "unknown"
        with pytest.raises(RefusedError, match="demo/nobody"):
            client.request("demo/nobody", "POST", "/", body=b"text")
        assert client.call(control.HEALTH).digest


def test_asking_many_hosts_keeps_answers_and_failures_apart(lab):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with lab.edit() as fleet:
            fleet["hosts"]["lab-2"].update(
                address="127.0.0.1", ssh={"port": closed.getsockname()[1]}
            )
        hosts = spec.load(lab.directory).hosts.values()
        answers = ask_hosts(hosts, lambda client: client.call(control.STATUS).host)
    assert answers.results == {name: name for name in lab.hosts if name != "lab-2"}
    assert isinstance(answers.failures["lab-2"], UnreachableError)
