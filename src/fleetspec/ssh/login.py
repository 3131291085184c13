"""One hop's handshake: check the host's key, then prove ours."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from paramiko.agent import AgentSSH

from fleetspec.ssh import errors
from fleetspec.ssh.known_hosts import fingerprint
from fleetspec.ssh.route import Hop

HANDSHAKE_SECONDS = 30
KEEPALIVE_SECONDS = 15
# The default ciphers come later. Paramiko's own order costs a separate pass for the MAC.
FAST_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com")


def log_in(host: str, hop: Hop, link: Any) -> paramiko.Transport:
    """`link` is a socket, or a channel through the hop before."""
    transport = paramiko.Transport(link)
    transport.banner_timeout = transport.handshake_timeout = HANDSHAKE_SECONDS
    transport.auth_timeout = HANDSHAKE_SECONDS
    offer = transport.get_security_options()
    known = {key.kind for key in hop.host_keys if not key.revoked}
    if "ssh-rsa" in known:
        known |= {"rsa-sha2-512", "rsa-sha2-256"}
    offer.key_types = sorted(offer.key_types, key=lambda kind: kind not in known)
    offer.ciphers = sorted(offer.ciphers, key=lambda cipher: cipher not in FAST_CIPHERS)
    try:
        try:
            transport.start_client(timeout=HANDSHAKE_SECONDS)
            _check_host_key(host, hop, transport.get_remote_server_key())
            _authenticate(host, hop, transport)
        except (paramiko.SSHException, EOFError, OSError) as error:
            raise errors.UnreachableError(
                host,
                f"{hop} did not finish an SSH handshake ({str(error) or 'it hung up'}); "
                "check that sshd listens there",
            ) from None
    except BaseException:
        transport.close()
        raise
    transport.set_keepalive(KEEPALIVE_SECONDS)
    return transport


def _check_host_key(host: str, hop: Hop, key: paramiko.PKey) -> None:
    same = [known for known in hop.host_keys if known.blob == key.asbytes()]
    shown = f"{key.get_name()} {fingerprint(key.asbytes())}"
    if revoked := [known for known in same if known.revoked]:
        raise errors.ChangedHostKeyError(
            host,
            f"the host key of {hop} ({shown}) is revoked at {revoked[0].source}; "
            "give the server a new key",
        )
    if same:
        return
    if expected := [known for known in hop.host_keys if not known.revoked]:
        raise errors.ChangedHostKeyError(
            host,
            f"the host key of {hop} has changed: it shows {shown}, but {expected[0].source} has "
            f"{fingerprint(expected[0].blob)}; someone may be in between, so check the key on "
            "the server's console before you replace it",
        )
    line = f"{key.get_name()} {key.get_base64()}"
    remedy = f"add `{hop.entry} {line}` to {hop.known_hosts_file}"
    if not hop.is_jump:
        remedy = f"set `host_key: {line}` on the host, or add it to {hop.known_hosts_file}"
    raise errors.UnknownHostKeyError(
        host,
        f"unknown host key: {hop} shows {shown}; compare that with the server's console "
        f"(`ssh-keygen -lf /etc/ssh/ssh_host_*_key.pub`), then {remedy}",
    )


def _authenticate(host: str, hop: Hop, transport: paramiko.Transport) -> None:
    notes: list[str] = []
    with _agent_keys(hop.agent_socket) as held:
        keys = _candidates(hop, held, notes)
        for key in keys:
            try:
                transport.auth_publickey(hop.user, key)
            except paramiko.SSHException:
                if not transport.is_active():
                    notes.append("the server hung up")
                    break
            if transport.is_authenticated():
                return
    problem = f"{hop} accepted none of {len(keys)} keys" if keys else f"there is no key for {hop}"
    raise errors.AuthenticationError(
        host,
        "; ".join([f"authentication as {hop.user} failed: {problem}", *notes])
        + "; check `ssh.user` and `ssh.key`, or load the key with ssh-add",
    )


def _candidates(hop: Hop, held: list[paramiko.PKey], notes: list[str]) -> list[paramiko.PKey]:
    keys = []
    for path in hop.key_files:
        try:
            keys.append(paramiko.PKey.from_path(path))
        except OSError as error:
            notes.append(f"{path}: {error.strerror}")
        except (
            TypeError,
            ValueError,
            UnsupportedAlgorithm,
            paramiko.SSHException,
            paramiko.pkey.UnknownKeyType,
        ):
            twins = _held_by_agent(path, held)
            keys += twins
            if not twins:
                notes.append(f"{path} needs a passphrase or is no private key")
    if hop.any_agent_key:
        named = {key.asbytes() for key in keys}
        keys += [key for key in held if key.asbytes() not in named]
    return keys


def _held_by_agent(path: Path, held: list[paramiko.PKey]) -> list[paramiko.PKey]:
    """With no public half on disk to go by, any of the agent's keys may be the one."""
    public = path if path.suffix == ".pub" else Path(f"{path}.pub")
    try:
        words = public.read_text(errors="replace").split()
    except OSError:
        return held
    return [key for key in held if key.get_base64() in words]


@contextlib.contextmanager
def _agent_keys(address: str | None) -> Iterator[list[paramiko.PKey]]:
    # paramiko.Agent knows only $SSH_AUTH_SOCK, and would wait for ever on a stuck agent.
    agent: Any = AgentSSH()
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(HANDSHAKE_SECONDS)
        if address:
            with contextlib.suppress(OSError, paramiko.SSHException):
                link.connect(address)
                agent._connect(link)
        yield list(agent.get_keys())
