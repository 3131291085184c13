"""The keys of per-user instances, and the shards that decide which host has each."""

import hashlib

SHARDS = 64
SHARD_KEYS = tuple(f"{shard:02}" for shard in range(SHARDS))
MAX_KEY_BYTES = 256


def shard_of(key: str) -> int:
    """Return the key's shard. Stored state depends on this function, so it must never change."""
    return hashlib.sha256(key.encode()).digest()[0] % SHARDS


def shard_key(key: str) -> str:
    return SHARD_KEYS[shard_of(key)]


def is_fork_key(key: str) -> bool:
    """A fork stays on its parent's host, whichever host has the shard of its own key."""
    return key.startswith("fork-")


def why_not_a_key(key: str) -> str | None:
    """Keys are compared byte for byte: none is folded, trimmed or normalised."""
    try:
        size = len(key.encode())
    except UnicodeEncodeError:
        return "the key is not UTF-8"
    if not 1 <= size <= MAX_KEY_BYTES:
        return f"a key has from 1 to {MAX_KEY_BYTES} bytes, and this has {size}"
    return "the key holds a NUL" if "\0" in key else None
