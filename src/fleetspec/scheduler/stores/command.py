"""The driver for `command` stores, which runs the operator's programs. See docs/stores.md."""

import asyncio
import contextlib
import hashlib
import os
import signal
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from fleetspec.contract.wording import counted
from fleetspec.scheduler.stores import archive, naming
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.records import Captured, Change, Difference, Store, Tally
from fleetspec.scheduler.system.errors import describe

FAMILY = "command"

_DATA = b"D"
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ERRORS_KEPT = 500


class _Point:
    def __init__(self, store: Store, writer: archive.Writer) -> None:
        self._store, self._writer = store, writer
        self._copied: dict[str, Captured] = {}

    async def fix(self, settle: float) -> None:
        size = 0
        if self._writer.path:
            size = await _run(self._store, "capture", lambda data: self._writer.add(_DATA, data))
        fingerprint = await _fingerprint(self._store)
        version = counted(size, "byte")
        self._copied[self._store.name] = self._writer.finish(fingerprint, 1, version)

    async def copy(self) -> dict[str, Captured]:
        return self._copied


class Driver:
    def __init__(self, stores: Sequence[Store]) -> None:
        (self._store,) = stores
        scratch = naming.tag(self._store.instance, naming.STAGING)
        self._scratch = msgspec.structs.replace(self._store, instance=scratch)

    def translate_error(self, error: Exception) -> DriverError | None:
        return None

    @contextlib.asynccontextmanager
    async def point(self, files: Mapping[str, Path]) -> AsyncIterator[_Point]:
        with archive.Writer(files.get(self._store.name), FAMILY) as writer:
            yield _Point(self._store, writer)

    async def erase(self) -> None:
        if self._store.erase and not naming.is_shared(self._store):
            await self.discard()
            await _run(self._store, "erase")

    async def stage(self, captures: Mapping[str, Path], token: str) -> None:
        """Restores into a scratch instance, so a bad capture fails before any live change."""
        try:
            await _restore(self._scratch, captures[self._store.name])
        except DriverError:
            with contextlib.suppress(DriverError):
                await self.discard()
            raise
        await self.discard()

    async def switch(self, captures: Mapping[str, Path], token: str) -> None:
        await _restore(self._store, captures[self._store.name])

    async def discard(self) -> None:
        await _run(self._scratch, "erase")


def diff(before: Path, after: Path, limit: int) -> Difference:
    old, new = (archive.summary(capture, FAMILY).fingerprint for capture in (before, after))
    if old == new:
        return Difference()
    detail = f"fingerprint {old[:16]} -> {new[:16]}"
    return Difference(
        tallies=(Tally(subject="contents", changed=1),),
        changes=(Change(change="changed", kind="contents", name="of the store", detail=detail),),
    )


async def _restore(store: Store, capture: Path) -> None:
    await _run(store, "restore", given=(data for _, data in archive.frames(capture)))
    if await _fingerprint(store) != archive.summary(capture, FAMILY).fingerprint:
        raise DriverError(
            "failed",
            "after `restore`, `fingerprint` does not print what it did at the capture; make it "
            "depend on the contents alone, and make `restore` replace all of them",
        )


async def _fingerprint(store: Store) -> str:
    digest = hashlib.sha256()
    await _run(store, "fingerprint", digest.update)
    return digest.hexdigest()


async def _run(
    store: Store,
    key: str,
    take: Callable[[bytes], None] = lambda data: None,
    given: Iterable[bytes] = (),
) -> int:
    """Runs the store's command named `key`, and returns the size of its output."""
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *(naming.expand_placeholders(store, word) for word in getattr(store, key)),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env={"PATH": _PATH, "LC_ALL": "C.UTF-8"},
            cwd="/",
            start_new_session=True,
        )
    except OSError as error:
        message = f"`{key}` does not start: {describe(error)}; install it on this host"
        raise DriverError("failed", message) from None
    assert process.stdin and process.stdout and process.stderr
    errors = bytearray()

    def keep_last(data: bytes) -> None:
        errors[:] = (errors + data)[-_ERRORS_KEPT:]

    streams = [
        asyncio.create_task(_drain(process.stdout, take)),
        asyncio.create_task(_drain(process.stderr, keep_last)),
        asyncio.create_task(_feed(process.stdin, given)),
    ]
    try:
        size, *_ = await asyncio.gather(*streams)
        status = await process.wait()
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for stream in streams:
            stream.cancel()
        raise
    if status:
        detail = errors.decode(errors="replace").strip() or "it printed no error"
        message = f"`{key}` ended with status {status}: {detail}"
        raise DriverError("unavailable" if status == os.EX_TEMPFAIL else "failed", message)
    return size


async def _drain(stream: asyncio.StreamReader, take: Callable[[bytes], None]) -> int:
    size = 0
    while data := await stream.read(1 << 20):
        take(data)
        size += len(data)
    return size


async def _feed(stream: asyncio.StreamWriter, given: Iterable[bytes]) -> int:
    # A command may stop reading early. Its exit status and the fingerprint reveal a failure.
    with contextlib.suppress(ConnectionError):
        for data in given:
            stream.write(data)
            await stream.drain()
    stream.close()
    return 0
