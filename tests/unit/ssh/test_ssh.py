import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetspec.spec.fleet import Ssh
from fleetspec.ssh import errors, openssh
from fleetspec.ssh.connection import Connection
from fleetspec.ssh.route import route_to

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIHWkiV2d8z3tJGqExGgc1Uz+kww1IuyOcq4EMmWW6jSh"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    return tmp_path / ".ssh"


def host(address="kvm.invalid", host_key=None, **ssh):
    return SimpleNamespace(name="kvm-1", address=address, host_key=host_key, ssh=Ssh(**ssh))


def look_up(name, *files):
    return list(openssh.known_keys("kvm-1", name, files))


@pytest.mark.parametrize(
    ("line", "name", "found"),
    [
        (f"kvm {KEY}", "kvm", True),
        (f"\ufeffother,KVM\t{KEY} a comment\r", "kvm", True),
        (f"kvm {KEY}", "[kvm]:2222", False),
        (f"[kvm]:2222 {KEY}", "[kvm]:2222", True),
        (f"[kv?]:* {KEY}", "[kvm]:2222", True),
        (f"*,!kvm {KEY}", "kvm", False),
        (f"kvm.one {KEY}", "kvm-one", False),
        (f"#kvm,kvm {KEY}", "kvm", False),
        (f"@cert-authority * {KEY}", "kvm", False),
        ("kvm ssh-ed25519", "kvm", False),
        (f"|1|broken {KEY}", "kvm", False),
    ],
)
def test_known_hosts_lines_match_as_in_openssh(home, line, name, found):
    (home / "known").write_text(f"{line}\n")
    assert bool(look_up(name, home / "known", home / "absent")) == found


def test_a_revoked_key_is_marked(home):
    (home / "known").write_text(f"kvm {KEY}\n@revoked * {KEY}\n")
    assert [key.revoked for key in look_up("kvm", home / "known")] == [False, True]


@settings(deadline=None, max_examples=30)
@given(st.binary(max_size=200))
def test_no_known_hosts_file_is_too_odd_to_read(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "odd"
    path.write_bytes(data + f"\nkvm {KEY}\n".encode())
    assert look_up("kvm", path)[-1].base64 == KEY.split()[1]


def test_the_spec_outranks_ssh_config(home):
    (home / "config").write_text("Host kvm.invalid\n HostName real.invalid\n User a\n Port 2200\n")
    (silent,) = route_to(host())
    assert (silent.address, silent.user, silent.port) == ("real.invalid", "a", 2200)
    assert silent.known_hosts_name == "[real.invalid]:2200"
    (told,) = route_to(host(user="b", port=22, key=Path("/key")))
    assert (told.user, told.port, told.key_files) == ("b", 22, [Path("/key")])
    assert told.identities_only


def test_ssh_expands_the_tokens_in_a_key_path(home):
    key = home / f'my "key" {os.getuid()} 100% kvm.invalid'
    key.touch()
    (home / "config").write_text("IdentityFile '${HOME}/.ssh/my \"key\" %i 100%% %h'\n")
    assert route_to(host())[0].key_files == [key]


def test_a_list_of_known_hosts_files_is_split_between_paths(home, monkeypatch):
    monkeypatch.chdir(home)
    for name in ("a", "b", "c d"):
        (home / name).write_text(f"kvm.invalid {KEY}\n")
    (home / "config").write_text(f'UserKnownHostsFile "{home}/a absent" "{home}/c d"\n')
    assert [key.source for key in route_to(host())[0].host_keys] == [f"{home}/c d:1"]
    (home / "config").write_text("UserKnownHostsFile a b\nGlobalKnownHostsFile none\n")
    assert [key.source for key in route_to(host())[0].host_keys] == ["a:1", "b:1"]


def test_a_pinned_host_needs_no_openssh(home, monkeypatch):
    monkeypatch.setenv("PATH", str(home))
    (hop,) = route_to(host(host_key=KEY, user="ops"))
    assert (hop.user, hop.address, hop.port, len(hop.host_keys)) == ("ops", "kvm.invalid", 22, 1)
    (home / "known_hosts").touch()
    with pytest.raises(errors.HostError, match="install openssh-client"):
        route_to(host())


def test_a_pinned_key_is_for_the_host_and_not_for_its_jump_hosts(home):
    hops = route_to(host(host_key=KEY, user="ops", jump="one.invalid, me@[::1]:2222"))
    assert [(hop.user, hop.address, hop.port, len(hop.host_keys)) for hop in hops] == [
        ("ops", "one.invalid", 22, 0),
        ("me", "::1", 2222, 0),
        ("ops", "kvm.invalid", 22, 1),
    ]


def test_the_specs_known_hosts_replaces_the_users(home):
    (home / "known_hosts").write_text(f"kvm.invalid {KEY}\n")
    assert route_to(host())[0].host_keys
    assert not route_to(host(known_hosts=home / "fleet"))[0].host_keys


@pytest.mark.parametrize(
    ("config", "complaint"),
    [("Nonsense yes", "Bad configuration option"), ("ProxyJump loop.invalid", "loop")],
)
def test_a_bad_ssh_config_is_named(home, config, complaint):
    (home / "config").write_text(f"{config}\n")
    with pytest.raises(errors.HostError, match=complaint):
        route_to(host())


def test_a_closed_port_and_a_server_that_is_not_sshd_are_unreachable(capfd):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        there = host("127.0.0.1", port=server.getsockname()[1])
        with pytest.raises(errors.UnreachableError, match=r"kvm-1: cannot reach .*refused"):
            Connection(there)
        server.listen()
        threading.Thread(target=lambda: server.accept()[0].close()).start()
        with pytest.raises(errors.UnreachableError, match="did not finish an SSH handshake"):
            Connection(there)
    assert capfd.readouterr().err == ""


def test_what_a_host_says_cannot_drive_the_terminal():
    assert errors.printable(b"\x1b[2Jone\x07\ntwo\xff\n") == " [2Jone \ntwo\ufffd"


def test_the_client_loads_neither_pyinfra_nor_gevent():
    check = "import sys, fleetspec.client; assert not {'pyinfra', 'gevent'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_command_line_loads_nothing_that_gevent_must_patch_first():
    check = "import sys, fleetspec.cli.main; assert not {'ssl', 'paramiko'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
