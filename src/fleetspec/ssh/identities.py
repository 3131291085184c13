"""Collects the keys and certificates to offer a server, from files and from ssh-agent."""

import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from paramiko.agent import AgentSSH
from paramiko.pkey import PublicBlob, UnknownKeyType

from fleetspec.ssh.route import Hop

AGENT_SECONDS = 30
UNUSABLE = (TypeError, ValueError, UnsupportedAlgorithm, UnknownKeyType, paramiko.SSHException)


@dataclass
class Identity:
    """A public key or certificate of any type, with the key that signs for it."""

    public_blob: PublicBlob
    signer: paramiko.PKey
    notes: list[str]

    def sign_ssh_data(self, data: bytes, algorithm: str) -> paramiko.Message | bytes:
        try:
            return self.signer.sign_ssh_data(data, algorithm)
        except (paramiko.SSHException, OSError):
            # An exception would end the connection. An empty signature only fails this attempt.
            self.notes.append(f"ssh-agent did not sign with {self.public_blob.key_type}")
            return b""


def identities(hop: Hop, held: list[paramiko.PKey], notes: list[str]) -> list[Identity]:
    """List what to offer, in order. `held` is the agent's keys, and `notes` collects problems."""
    keys = [key for path in hop.key_files for key in _load_key(path, held, notes)]
    keys += [] if hop.identities_only else held
    # Paramiko signs before it asks, so a security key would want a touch even if it is not needed.
    keys.sort(key=lambda key: key.get_name().startswith("sk-"))
    certificates = [key.public_blob for key in keys if key.public_blob]
    beside = filter(os.path.exists, (Path(f"{path}-cert.pub") for path in hop.key_files))
    for path in [*hop.certificate_files, *beside]:
        try:
            certificates.append(PublicBlob.from_file(str(path)))
        except (OSError, ValueError):
            notes.append(f"{path} is not a readable certificate")
    certificates += [_public(key) for key in held if "-cert-" in key.get_name()]
    offers: dict[bytes, Identity] = {}
    for key in keys:
        # A certificate contains the fields of its key, which follow the key's type.
        fields = key.asbytes()[4 + len(key.get_name()) :]
        for public in [*(each for each in certificates if fields in each.key_blob), _public(key)]:
            offers.setdefault(public.key_blob, Identity(public, key, notes))
    return list(offers.values())


def _public(key: paramiko.PKey) -> PublicBlob:
    return PublicBlob(key.get_name(), key.asbytes())


def _load_key(path: Path, held: list[paramiko.PKey], notes: list[str]) -> list[paramiko.PKey]:
    """Load a private key, or else find it in the agent. Without a .pub file, any key may be it."""
    try:
        return [paramiko.PKey.from_path(path)]
    except OSError as error:
        notes.append(f"{path}: {error.strerror}")
        return []
    except UNUSABLE:
        with contextlib.suppress(OSError):
            public = Path(f"{str(path).removesuffix('.pub')}.pub").read_text(errors="replace")
            held = [key for key in held if key.get_base64() in public.split()]
        if not held:
            notes.append(f"{path} needs a passphrase or is not a private key")
        return held


@contextlib.contextmanager
def agent_keys(address: str) -> Iterator[list[paramiko.PKey]]:
    # paramiko.Agent knows only $SSH_AUTH_SOCK, and would wait for ever on a stuck agent.
    agent: Any = AgentSSH()
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(AGENT_SECONDS)
        if address:
            with contextlib.suppress(OSError, paramiko.SSHException):
                link.connect(address)
                agent._connect(link)
        for key in agent.get_keys():
            # Paramiko parses only some types of key, so leave every key as the agent sent it.
            key.inner_key = key.public_blob = None
        yield list(agent.get_keys())
