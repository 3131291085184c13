"""Keeps a credential from a guest, even when a service echoes it."""

from collections.abc import Iterable

# A shorter value would also match ordinary text.
SHORTEST = 8


class Mask:
    def __init__(self, credentials: Iterable[str]) -> None:
        values = set(credentials)
        values |= {value.rpartition(" ")[2] for value in values}  # without `Bearer` or `Basic`
        long_enough = (value.encode() for value in values if len(value) >= SHORTEST)
        self._secrets = sorted(long_enough, key=len, reverse=True)
        self._held = b""

    def text(self, value: str) -> str:
        return self._masked(value.encode(errors="replace")).decode()

    def feed(self, piece: bytes) -> bytes:
        """Holds back an ending that the next piece could make a credential of."""
        content = self._masked(self._held + piece)
        held = (
            length
            for secret in self._secrets
            for length in range(1, min(len(secret), len(content) + 1))
            if content.endswith(secret[:length])
        )
        end = len(content) - max(held, default=0)
        self._held = content[end:]
        return content[:end]

    def rest(self) -> bytes:
        return self._held

    def _masked(self, content: bytes) -> bytes:
        for secret in self._secrets:
            content = content.replace(secret, b"*" * len(secret))
        return content
