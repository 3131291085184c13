"""Performs the SSH handshake with one hop: checks its host key, then authenticates."""

from typing import Any

import paramiko
from paramiko.kex_curve25519 import KexCurve25519

from fleetspec.ssh import errors
from fleetspec.ssh.identities import agent_keys, identities
from fleetspec.ssh.route import Hop

HANDSHAKE_SECONDS = 30
KEEPALIVE_SECONDS = 15
# These are preferred because paramiko's default ciphers need a separate pass for the MAC.
FAST_CIPHERS = ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com")
BROKEN = (paramiko.SSHException, EOFError, OSError)


class _Transport(paramiko.Transport):
    """Adds the standard name of curve25519, and explains a failure to agree on algorithms."""

    _kex_info = vars(paramiko.Transport)["_kex_info"] | {"curve25519-sha256": KexCurve25519}
    _preferred_kex = ("curve25519-sha256", *vars(paramiko.Transport)["_preferred_kex"])

    def _really_parse_kex_init(self: Any, *args: Any, **kwargs: Any) -> Any:
        offer = super()._really_parse_kex_init(*args, **kwargs)  # type: ignore[misc]
        for setting, theirs, ours in (
            ("KexAlgorithms", offer["kex_algo_list"], self.preferred_kex),
            ("HostKeyAlgorithms", offer["server_key_algo_list"], self.preferred_keys),
            ("Ciphers", offer["client_encrypt_algo_list"], self.preferred_ciphers),
            ("MACs", offer["client_mac_algo_list"], self.preferred_macs),
        ):
            if not set(theirs) & set(ours):
                names = ",".join(n for n in theirs if not n.startswith(("kex-strict", "ext-info")))
                raise paramiko.ssh_exception.IncompatiblePeer(
                    f"it offers {errors.printable(names)}, and fleetspec offers {','.join(ours)}; "
                    f"add one of fleetspec's to `{setting}` in its sshd_config"
                )
        return offer


def log_in(host: str, hop: Hop, link: Any) -> paramiko.Transport:
    """Log in over `link`, which is a socket or a channel through the previous hop."""
    transport = _Transport(link)
    transport.banner_timeout = transport.handshake_timeout = HANDSHAKE_SECONDS
    transport.auth_timeout = HANDSHAKE_SECONDS
    offer = transport.get_security_options()
    known = {key.kind for key in hop.host_keys if not key.revoked}
    if "ssh-rsa" in known:
        known |= {"rsa-sha2-512", "rsa-sha2-256"}
    offer.key_types = sorted(offer.key_types, key=lambda kind: kind not in known)
    offer.ciphers = sorted(offer.ciphers, key=lambda cipher: cipher not in FAST_CIPHERS)
    try:
        transport.start_client(timeout=HANDSHAKE_SECONDS)
        _check_host_key(host, hop, transport.get_remote_server_key())
        _authenticate(host, hop, transport)
    except BaseException as error:
        transport.close()
        if isinstance(error, paramiko.ssh_exception.IncompatiblePeer):
            raise errors.HostError(host, f"no algorithm is shared with {hop}: {error}") from None
        if isinstance(error, BROKEN):
            cause = f"{hop} did not finish an SSH handshake ({str(error) or 'it hung up'})"
            raise errors.UnreachableError(host, f"{cause}; check that sshd listens there") from None
        raise
    transport.set_keepalive(KEEPALIVE_SECONDS)
    return transport


def _check_host_key(host: str, hop: Hop, key: paramiko.PKey) -> None:
    same = [known for known in hop.host_keys if known.base64 == key.get_base64()]
    shown = f"{key.get_name()} {key.fingerprint}"
    if revoked := [known for known in same if known.revoked]:
        problem = f"the host key of {hop} ({shown}) is revoked at {revoked[0].source}"
        raise errors.ChangedHostKeyError(host, f"{problem}; give the server a new key")
    if same:
        return
    if expected := [known for known in hop.host_keys if not known.revoked]:
        raise errors.ChangedHostKeyError(
            host,
            f"the host key of {hop} has changed: it shows {shown}, but {expected[0].source} has "
            "another key; the connection may be intercepted, so check the key on the server's "
            "console before you replace it",
        )
    line = f"{key.get_name()} {key.get_base64()}"
    remedy = f"add `{hop.known_hosts_name} {line}` to {hop.known_hosts_file}"
    if not hop.is_jump:
        remedy = f"set `host_key: {line}` on the host, or add it to {hop.known_hosts_file}"
    raise errors.UnknownHostKeyError(
        host,
        f"unknown host key: {hop} shows {shown}; compare that with the server's console "
        f"(`ssh-keygen -lf /etc/ssh/ssh_host_*_key.pub`), then {remedy}",
        None if hop.is_jump else line,
    )


def _authenticate(host: str, hop: Hop, transport: paramiko.Transport) -> None:
    notes: list[str] = []
    # Paramiko takes OpenSSH 10 for version 1, and would sign for RSA certificates with SHA-1.
    version, transport.remote_version = transport.remote_version, ""
    with agent_keys(hop.agent_socket) as held:
        keys = identities(hop, held, notes)
        for key in keys:
            try:
                transport.auth_publickey(hop.user, key)  # type: ignore[arg-type]
            except paramiko.SSHException:
                if not transport.is_active():
                    notes.append("the server hung up")
                    break
            if transport.is_authenticated():
                transport.remote_version = version  # Later key exchanges include it in their hash.
                return
    problem = f"{hop} accepted none of {len(keys)} keys" if keys else f"there is no key for {hop}"
    raise errors.AuthenticationError(
        host,
        "; ".join([f"authentication as {hop.user} failed: {problem}", *notes])
        + "; check `ssh.user` and `ssh.key`, or load the key with ssh-add",
    )
