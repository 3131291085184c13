"""Writes and compares a prefix's capture: each key's name, expiry and DUMP payload."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from fleetspec.contract.wording import counted
from fleetspec.scheduler.stores import archive, comparing, naming
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.records import Captured, Difference, Store
from fleetspec.scheduler.stores.redis import scripts
from fleetspec.scheduler.stores.redis.session import Session

FAMILY = "redis"
MAX_KEYS = 200_000  # the agent is paused for a copy, and the whole server for a switch

_KEYS = b"K"
_KEYS_PER_CALL = 500
_LAST_SHOWN_EXPIRY = 253402300799  # the end of the year 9999


class Key(msgspec.Struct, frozen=True, array_like=True):
    name: bytes
    kind: bytes
    expiry: int  # milliseconds since 1970, or -1
    digest: bytes
    persistent: bytes  # the digest without hash fields that expire; empty if they all do
    preview: bytes
    payload: bytes


async def read(
    session: Session, prefix: str, names: Sequence[bytes], *, payloads: bool
) -> AsyncIterator[list[Key]]:
    """Yields the named keys in batches, and omits keys that do not exist."""
    start = prefix.encode()
    while names:
        keys = [start + name for name in names[:_KEYS_PER_CALL]]
        rows = await session.call(
            "EVAL", scripts.READ, len(keys), *keys, archive.MAX_VALUE_BYTES, int(payloads)
        )
        pairs = list(zip(names, rows, strict=False))
        for name, row in pairs:
            if row == b"large":
                limit = archive.MAX_VALUE_BYTES >> 20
                message = f"the key {name[:100]!r} is larger than {limit} MiB; split it"
                raise DriverError("failed", message)
        yield [_key(name, row) for name, row in pairs if row]
        names = names[len(rows) :]


def _key(name: bytes, row: bytes) -> Key:
    kind, expiry, digest, persistent, length, rest = row.split(b" ", 5)
    preview, payload = rest[: int(length)], rest[int(length) :]
    return Key(name, kind, int(expiry), digest, persistent, preview, payload)


def batches(path: Path) -> Iterator[list[Key]]:
    for _, payload in archive.frames(path):
        yield msgspec.msgpack.decode(payload, type=list[Key])


class Point:
    """Redis has no snapshot of one prefix, so the copy is made during the pause."""

    def __init__(self, session: Session, store: Store, path: Path | None) -> None:
        self._session, self._store, self._path = session, store, path
        self._copied: dict[str, Captured] = {}

    async def fix(self, settle: float) -> str | None:
        deadline = time.monotonic() + settle
        while True:
            before = await self._activity()
            self._copied[self._store.name] = await self._write()
            after = await self._activity()
            if any(multi != b"-1" for multi, *_ in after):
                return "the agent has a MULTI without its EXEC"
            if before == after:
                return None
            if time.monotonic() >= deadline:
                return "the agent's commands were still arriving"
            await asyncio.sleep(0.005)

    async def copy(self) -> dict[str, Captured]:
        return self._copied

    async def _activity(self) -> list[tuple[bytes | None, ...]]:
        """Returns the state of the agent's connections, which changes when a command runs."""
        if not self._path:
            return []
        user = b" user=%s " % naming.user(self._store).encode()
        lines = (await self._session.call("CLIENT", "LIST", "TYPE", "normal")).splitlines()
        clients = [
            dict(f.partition(b"=")[::2] for f in line.split()) for line in lines if user in line
        ]
        return [tuple(map(c.get, (b"multi", b"id", b"cmd", b"tot-cmds"))) for c in clients]

    async def _write(self) -> Captured:
        prefix = naming.place(self._store)
        names: set[bytes] = set()
        async for keys in self._session.scan(prefix):
            names.update(key.removeprefix(prefix.encode()) for key in keys)
            if len(names) > MAX_KEYS:
                raise DriverError("failed", f"it has more than {MAX_KEYS:,} keys; delete some")
        fingerprint, count, is_kept = archive.Fingerprint(), 0, self._path is not None
        with archive.Writer(self._path, FAMILY) as writer:
            async for batch in read(self._session, prefix, sorted(names), payloads=is_kept):
                writer.add(_KEYS, msgspec.msgpack.encode(batch))
                # The fingerprint omits keys that expire, as they may be gone at a comparison.
                persistent = (key for key in batch if key.expiry < 0 and key.persistent)
                items = (b"%s %s %s" % (key.kind, key.persistent, key.name) for key in persistent)
                fingerprint.add(b"keys", items)
                count += len(batch)
            version = f"{self._session.version}: {counted(count, 'key')}"
            return writer.finish(str(fingerprint), count, version)


def diff(before: Path, after: Path, limit: int) -> Difference:
    archive.summary(after, FAMILY)
    count = archive.summary(before, FAMILY).entries
    return comparing.compare(lambda: _entries(before), lambda: _entries(after), count, limit)


def _entries(path: Path) -> Iterator[comparing.Entry]:
    for key in (key for batch in batches(path) for key in batch):
        value = b"%s %s %d" % (key.kind, key.digest, key.expiry)
        yield comparing.Entry("keys", "key", key.name, value, functools.partial(_show, key))


def _show(key: Key) -> tuple[str, dict[str, str]]:
    fields = {key.kind.decode(): key.preview.decode(errors="backslashreplace")}
    if key.expiry >= 0:
        moment = datetime.fromtimestamp(min(key.expiry // 1000, _LAST_SHOWN_EXPIRY), UTC)
        fields["expires"] = f"{moment:%Y-%m-%dT%H:%M:%SZ}"
    return key.name.decode(errors="backslashreplace"), fields
