"""A tenant's key wraps each instance's key and signs its manifests."""

import hashlib
import hmac
import os
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError

_MAGIC = b"FSK1"
_ID_LENGTH = 16
_NONCE_LENGTH = 12


def derive(key: bytes, purpose: str, salt: bytes | None = None) -> bytes:
    return HKDF(SHA256(), 32, salt, f"fleetspec/1/{purpose}".encode()).derive(key)


class TenantKey:
    def __init__(self, secret: bytes) -> None:
        # An editor's final newline must not make it another key.
        secret = secret.strip()
        self.id = derive(secret, "id").hex()[:_ID_LENGTH]
        self._signing = derive(secret, "sign")
        self._wrapping = AESGCM(derive(secret, "wrap"))

    def sign(self, content: bytes) -> str:
        return hmac.new(self._signing, content, hashlib.sha256).hexdigest()

    def wrap(self, instance_key: bytes, instance_id: str) -> bytes:
        nonce = os.urandom(_NONCE_LENGTH)
        sealed = self._wrapping.encrypt(nonce, instance_key, instance_id.encode())
        return _MAGIC + self.id.encode() + nonce + sealed

    def unwrap(self, wrapped: bytes, instance_id: str) -> bytes:
        nonce, sealed = wrapped[:_NONCE_LENGTH], wrapped[_NONCE_LENGTH:]
        return self._wrapping.decrypt(nonce, sealed, instance_id.encode())


class Keyring:
    """A tenant's keys. The first one seals new data, and any of them opens existing data."""

    def __init__(self, secrets: list[bytes]) -> None:
        keys = [TenantKey(secret) for secret in secrets]
        self.newest = keys[0]
        self.by_id = {key.id: key for key in keys}

    def find(self, key_id: str, path: Path | str) -> TenantKey:
        if key_id not in self.by_id:
            raise OperationError(
                "damaged",
                f"{path} is damaged, or is under a key that this tenant does not have; "
                "if you changed the tenant's `key`, list the earlier one after it",
            )
        return self.by_id[key_id]

    def wraps(self, wrapped: bytes) -> bool:
        return any(wrapped.startswith(_MAGIC + key_id.encode()) for key_id in self.by_id)

    def unwrap(self, wrapped: bytes, instance_id: str, source: Path | str) -> bytes:
        try:
            if not wrapped.startswith(_MAGIC):
                raise ValueError
            content = wrapped.removeprefix(_MAGIC)
            key = self.find(content[:_ID_LENGTH].decode(), source)
            return key.unwrap(content[_ID_LENGTH:], instance_id)
        except (InvalidTag, ValueError):
            message = f"{source} is missing, damaged or another instance's"
            raise OperationError("damaged", message) from None

    def read_instance_key(self, path: Path, instance_id: str) -> bytes:
        return self.unwrap(path.read_bytes() if path.exists() else b"", instance_id, path)

    def write_instance_key(self, path: Path, instance_id: str, instance_key: bytes) -> None:
        files.replace(path, self.newest.wrap(instance_key, instance_id))
