"""Derives an instance's machine id and SSH host key from its key, so that neither is stored."""

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fleetspec.contract.guest import Identity
from fleetspec.scheduler.snapshots.keys import derive


def of(instance_key: bytes, hostname: str) -> Identity:
    ssh_key = Ed25519PrivateKey.from_private_bytes(derive(instance_key, "ssh"))
    private = ssh_key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.OpenSSH,
        serialization.NoEncryption(),
    )
    public = ssh_key.public_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    return Identity(
        hostname=hostname,
        machine_id=derive(instance_key, "machine-id").hex()[:32],
        ssh_private=private.decode(),
        ssh_public=public.decode(),
    )
