"""Logging in wherever `ssh` does: ssh-agent, certificates, ssh_config and sshd_config."""

import base64
import contextlib
import itertools
import os
import shutil
import socket
import subprocess

import paramiko
import pytest

from fleetspec import spec
from fleetspec.ssh import errors
from fleetspec.ssh.connection import Connection
from tests.container.harness import on_host
from tests.support.lab import Lab
from tests.support.waiting import eventually, fails

pytestmark = pytest.mark.full

HOST = "lab-1"
_ports = itertools.count(2200)


@pytest.fixture(scope="module")
def bare_host(tmp_path_factory):
    with Lab.running(tmp_path_factory.mktemp("openssh") / "lab", kind="container") as lab:
        yield lab


@pytest.fixture
def lab(bare_host):
    with bare_host.restoring_fleet():
        yield bare_host


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty ~/.ssh, and no agent."""
    cache = os.getenv("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", cache)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (tmp_path / ".ssh").mkdir()
    return tmp_path / ".ssh"


@pytest.fixture
def agent(home, monkeypatch):
    """Start ssh-agent, and return a function that runs ssh-add."""
    monkeypatch.setenv("SSH_AUTH_SOCK", str(home / "agent"))
    with subprocess.Popen(["ssh-agent", "-D", "-a", home / "agent"]) as process:
        try:
            eventually((home / "agent").exists)
            yield lambda *args: subprocess.run(["ssh-add", *args], check=True)
        finally:
            process.terminate()


@pytest.fixture
def good_key(lab, home):
    """Take the authorised key out of the spec, and return a copy of it."""
    with lab.edit() as fleet:
        del fleet["ssh"]["key"]
    return shutil.copy(lab.record.home / "id_ed25519", home / "good")


@contextlib.contextmanager
def sshd(lab, setting):
    """Point the fleet at a second sshd on the host, which has this setting."""
    port = next(_ports)
    start = f"/usr/sbin/sshd -p {port} -o PidFile=/run/sshd-{port}.pid -o '{setting}'"

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex((lab.record.host(HOST).address, port)) == 0

    with on_host(lab, HOST, start, f"kill $(cat /run/sshd-{port}.pid)"):
        eventually(listens)
        with lab.edit() as fleet:
            fleet["hosts"][HOST]["ssh"] = {"port": port}
        yield


def connect(lab):
    return Connection(spec.load(lab.directory).hosts[HOST])


def assert_logs_in(lab):
    with connect(lab) as connection:
        assert connection.run(["id", "-un"]).stdout == b"root\n"


def keygen(*args):
    subprocess.run(["ssh-keygen", "-q", *args], check=True)


def certified_key(home, kind="ed25519"):
    """Write `user`, `user-cert.pub` and their authority, `ca`."""
    keygen("-t", "ed25519", "-N", "", "-f", home / "ca")
    keygen("-t", kind, *(["-b", "2048"] if kind == "rsa" else []), "-N", "", "-f", home / "user")
    keygen("-s", home / "ca", "-I", "test", "-n", "ops", home / "user.pub")
    return home / "user"


def trusting_the_authority(lab, home):
    lab.ssh(HOST, "cat > /run/ca.pub", input=(home / "ca.pub").read_text())
    return sshd(lab, "TrustedUserCAKeys /run/ca.pub")


def unplugged_security_key(path):
    """Write the file of a FIDO key, which ssh-keygen makes only with the hardware present."""

    def strings(*values):
        message = paramiko.Message()
        for value in values:
            message.add_string(value)
        return message.asbytes()

    public = strings("sk-ssh-ed25519@openssh.com", bytes(range(32)), "ssh:")
    private = bytes(8) + public + b"\x01" + strings("handle", "", "unplugged")
    private += bytes(range(1, 1 + -len(private) % 8))
    body = b"openssh-key-v1\0" + strings("none", "none", "") + b"\0\0\0\1"
    text = base64.encodebytes(body + strings(public, private)).decode()
    label = "OPENSSH PRIVATE KEY"
    path.write_text(f"-----BEGIN {label}-----\n{text}-----END {label}-----\n")
    path.chmod(0o600)
    return path


def test_a_security_key_and_a_certificate_do_not_hide_a_good_key(lab, home, agent, good_key):
    agent(unplugged_security_key(home / "sk"), certified_key(home))
    with pytest.raises(errors.AuthenticationError, match=r"none of 3 keys.*not sign with sk-ssh"):
        connect(lab)
    agent(good_key)
    assert "not provisioned" in fails(lab, "status")


def test_a_key_that_the_agent_will_not_sign_with_is_skipped(lab, home, agent, good_key):
    keygen("-t", "ed25519", "-N", "", "-f", home / "elsewhere")
    (home / "hosts").write_text(f"other.invalid {(home / 'elsewhere.pub').read_text()}")
    agent("-H", home / "hosts", "-h", "other.invalid", home / "elsewhere")
    agent(good_key)
    assert_logs_in(lab)


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa", "rsa"])
def test_a_certificate_that_only_the_agent_holds_logs_in(lab, home, agent, good_key, kind):
    key = certified_key(home, kind)
    agent(key)
    agent("-k", "-d", key)
    with trusting_the_authority(lab, home):
        assert_logs_in(lab)


@pytest.mark.parametrize(("kind", "in_agent"), [("rsa", False), ("ed25519", True)])
def test_a_certificate_file_is_offered(lab, home, agent, good_key, kind, in_agent):
    key = certified_key(home, kind)
    (home / "user-cert.pub").rename(home / "ops.cert")
    if in_agent:
        agent(key)
        key.unlink()
    (home / "config").write_text(f"IdentityFile {key}\nCertificateFile ~/.ssh/%r.cert\n")
    with trusting_the_authority(lab, home):
        assert_logs_in(lab)
        (home / "ops.cert").write_text("damaged")
        with pytest.raises(errors.AuthenticationError, match=r"ops\.cert is not a"):
            connect(lab)


def test_a_refused_certificate_does_not_hide_its_key(lab, home, good_key):
    certified_key(home)
    shutil.copy(lab.record.home / "id_ed25519.pub", home / "good.pub")
    keygen("-s", home / "ca", "-I", "test", "-n", "ops", home / "good.pub")
    (home / "config").write_text(f"IdentityFile {good_key}\n")
    assert_logs_in(lab)


@pytest.mark.parametrize("setting", ["UserKnownHostsFile", "GlobalKnownHostsFile"])
def test_paths_in_ssh_config_may_have_spaces_and_variables(lab, home, good_key, setting):
    with lab.edit() as fleet:
        del fleet["hosts"][HOST]["host_key"]
        fleet["ssh"].pop("known_hosts", None)
    known = home / "my hosts"
    (home / "config").write_text(f'{setting} /absent "{known}"\nIdentityFile ${{HOME}}/.ssh/good\n')
    with pytest.raises(errors.UnknownHostKeyError):
        connect(lab)
    record = lab.record.host(HOST)
    known.write_text(f"{record.address} {record.host_key}\n")
    assert "first apply" in lab.run("plan").stdout
    known.write_text(f"{record.address} {record.host_key}\n@revoked * {record.host_key}\n")
    with pytest.raises(errors.ChangedHostKeyError, match=r"revoked at .*my hosts:2"):
        connect(lab)


def test_a_connection_survives_new_key_exchanges(lab):
    data = os.urandom(200_000)
    with sshd(lab, "RekeyLimit 32K"), connect(lab) as connection:
        assert connection.run(["cat"], stdin=data).stdout == data


def test_a_jump_host_carries_every_connection(lab, home):
    record = lab.record.host(HOST)
    (home / "known_hosts").write_text(f"{record.address} {record.host_key}\n")
    with sshd(lab, "MaxSessions 1"):
        with lab.edit() as fleet:
            fleet["ssh"]["jump"] = record.address
        with connect(lab) as connection:
            connection.start(["cat"], 60)
            assert connection.run(["echo", "beside"]).stdout == b"beside\n"
    with lab.edit() as fleet:
        fleet["hosts"][HOST]["ssh"] = {"port": next(_ports)}
    with pytest.raises(errors.UnreachableError, match="from the jump host: Connect failed"):
        connect(lab)


def test_curve25519_is_offered_under_its_standard_name(lab):
    with sshd(lab, "KexAlgorithms curve25519-sha256"):
        assert_logs_in(lab)


@pytest.mark.parametrize(
    ("setting", "theirs", "ours"),
    [
        ("KexAlgorithms", "sntrup761x25519-sha512@openssh.com", "curve25519-sha256"),
        ("Ciphers", "chacha20-poly1305@openssh.com", "aes256-ctr"),
        ("MACs", "umac-128-etm@openssh.com", "hmac-sha2-256"),
    ],
)
def test_with_no_shared_algorithm_the_error_lists_both_sides(lab, setting, theirs, ours):
    both = f"offers {theirs}, and fleetspec .*{ours}.*`{setting}`"
    with sshd(lab, f"{setting} {theirs}"), pytest.raises(errors.HostError, match=both):
        connect(lab)


def test_commands_overlap_on_a_host_that_allows_one_session(lab):
    with sshd(lab, "MaxSessions 1"):
        with connect(lab) as connection:
            held = connection.start(["cat"], 60)
            for _ in range(3):
                assert connection.run(["echo", "beside"]).stdout == b"beside\n"
            held.write(b"still open")
            assert held.finish().stdout == b"still open"
        assert "first apply" in lab.run("plan").stdout


def test_a_host_that_allows_no_session_is_reported(lab):
    with sshd(lab, "MaxSessions 0"), pytest.raises(errors.HostError, match="`MaxSessions`"):
        assert_logs_in(lab)


@pytest.mark.parametrize(
    ("do", "undo", "advice"),
    [
        (
            "echo 'Defaults requiretty' > /etc/sudoers.d/tty",
            "rm /etc/sudoers.d/tty",
            "`Defaults:ops !requiretty`",
        ),
        ("mv /usr/bin/sudo /usr/bin/away", "mv /usr/bin/away /usr/bin/sudo", "install sudo"),
    ],
    ids=["requiretty", "missing"],
)
def test_a_failure_of_sudo_is_reported_by_its_cause(lab, do, undo, advice):
    with on_host(lab, HOST, do, undo), pytest.raises(errors.SudoError, match=advice) as raised:
        assert_logs_in(lab)
    assert "NOPASSWD" not in str(raised.value)
