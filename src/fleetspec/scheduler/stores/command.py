"""Any other store, through the operator's commands. docs/stores.md gives the protocol."""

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
from fleetspec.scheduler.stores.driver import Fault
from fleetspec.scheduler.stores.records import Captured, Change, Difference, Store, Tally
from fleetspec.scheduler.system.refusal import describe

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

    def explain(self, error: Exception) -> Fault | None:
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
        """The commands cannot switch, so rehearse: a bad capture then fails before any change."""
        try:
            await _restore(self._scratch, captures[self._store.name])
        except Fault:
            with contextlib.suppress(Fault):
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
        raise Fault(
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
    """Gives the size of the command's output."""
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *(naming.filled(store, word) for word in getattr(store, key)),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env={"PATH": _PATH, "LC_ALL": "C.UTF-8"},
            cwd="/",
            start_new_session=True,
        )
    except OSError as error:
        message = f"`{key}` does not start: {describe(error)}; install it on this host"
        raise Fault("failed", message) from None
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
        said = errors.decode(errors="replace").strip() or "it printed no error"
        message = f"`{key}` ended with status {status}: {said}"
        raise Fault("unavailable" if status == os.EX_TEMPFAIL else "failed", message)
    return size


async def _drain(stream: asyncio.StreamReader, take: Callable[[bytes], None]) -> int:
    size = 0
    while data := await stream.read(1 << 20):
        take(data)
        size += len(data)
    return size


async def _feed(stream: asyncio.StreamWriter, given: Iterable[bytes]) -> int:
    with contextlib.suppress(ConnectionError):  # its status and the fingerprint judge it
        for data in given:
            stream.write(data)
            await stream.drain()
    stream.close()
    return 0
