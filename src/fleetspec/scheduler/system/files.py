"""Durable writes, sparse files and copy-on-write clones."""

import asyncio
import bisect
import contextlib
import ctypes
import errno
import fcntl
import os
import stat
from collections.abc import AsyncIterable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

PAGE = 4096
CHUNK = 2**20

Extent = tuple[int, int]  # start and end, in bytes

_FICLONE = 0x40049409
_NO_REFLINKS = (errno.EOPNOTSUPP, errno.ENOTTY, errno.EXDEV, errno.EINVAL)
_PUNCH_HOLE = 0x3  # with KEEP_SIZE, which it requires
# A smaller hole costs more in extents than it saves.
_SMALLEST_HOLE = 2**16
_ZEROS = bytes(CHUNK)

_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Write a file so that a reader sees all of the old content or all of the new."""
    partial = f"{path}.partial"
    with open(partial, "wb") as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    os.replace(partial, path)
    if durable:
        sync(path.parent)


async def receive(path: Path, pieces: AsyncIterable[bytes]) -> None:
    """Write a stream to a file, atomically and durably."""
    path.parent.mkdir(exist_ok=True)
    partial = Path(f"{path}.partial")
    try:
        with partial.open("wb") as file:
            async for piece in pieces:
                await asyncio.to_thread(file.write, piece)
        await asyncio.to_thread(sync, partial)
        partial.replace(path)
        await asyncio.to_thread(sync, path.parent)
    finally:
        partial.unlink(missing_ok=True)


def open_regular(path: Path, mode: str = "rb") -> BinaryIO:
    """Open a file that a jailed process made, and so may have made a link or a pipe."""
    access = os.O_RDONLY if mode == "rb" else os.O_RDWR
    descriptor = os.open(path, access | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    return open(descriptor, "rb" if mode == "rb" else "r+b", buffering=0)


def write_at(file: BinaryIO, data: bytes | memoryview, offset: int) -> None:
    # A disk that fills shortens one write, and only fails the next.
    while (written := os.pwrite(file.fileno(), data, offset)) < len(data):
        data, offset = data[written:], offset + written


def write_sparsely(file: BinaryIO, data: bytes | memoryview, offset: int) -> None:
    """Write data inside a file, and leave a hole in place of a long run of zeros."""
    is_blank = len(data) >= _SMALLEST_HOLE and _ZEROS.startswith(data)
    if not (is_blank and punch(file, (offset, offset + len(data)))):
        write_at(file, data, offset)


def punch(file: BinaryIO, extent: Extent) -> bool:
    """Turn an extent into a hole, and return whether the file system could."""
    return not _fallocate(file.fileno(), _PUNCH_HOLE, extent[0], extent[1] - extent[0])


def read_at(file: BinaryIO, extent: Extent) -> bytes:
    return os.pread(file.fileno(), extent[1] - extent[0], extent[0])


def read_into(file: BinaryIO, extents: Iterable[Extent], buffer: memoryview) -> None:
    """Read extents into a buffer, one after another."""
    descriptor, position = file.fileno(), 0
    for start, end in extents:
        if os.preadv(descriptor, [buffer[position : position + end - start]], start) < end - start:
            raise OSError(errno.EIO, f"a file ends before byte {end}")
        position += end - start


def stamp(path: Path) -> str:
    """Return a value that changes with any write, even one that puts the modification time back."""
    status = path.stat()
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def space_taken(*directories: Path) -> int:
    """Return the bytes that the directories' files take. Shared blocks count in full."""
    total = 0
    for directory, _, names in (entry for top in directories for entry in os.walk(top)):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(f"{directory}/{name}").st_blocks * 512
    return total


def data_extents(file: BinaryIO) -> list[Extent]:
    extents: list[Extent] = []
    descriptor, end = file.fileno(), 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return extents
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        extents.append((start, end))


def merged(extents: Iterable[Extent], gap: int = 0) -> list[Extent]:
    """Sort, and join those that overlap or lie within `gap` of each other."""
    result: list[Extent] = []
    for start, end in sorted(extents):
        if result and start <= result[-1][1] + gap:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        else:
            result.append((start, end))
    return result


def without(extents: list[Extent], removed: list[Extent]) -> list[Extent]:
    """Subtract the removed extents. Both lists must be sorted and merged."""
    result = []
    index = 0
    for start, end in extents:
        while index < len(removed) and removed[index][0] < end:
            cut_start, cut_end = removed[index]
            if cut_start > start:
                result.append((start, cut_start))
            start = max(start, cut_end)
            if cut_end > end:
                break
            index += 1
        if start < end:
            result.append((start, end))
    return result


def within(extents: list[Extent], bounds: list[Extent]) -> list[Extent]:
    """Keep what lies inside the bounds. Both lists must be sorted and merged."""
    return without(extents, without(extents, bounds))


def near(extents: list[Extent], wanted: Extent) -> list[Extent]:
    """Return the few of many sorted and merged extents that may overlap the wanted one."""
    first = bisect.bisect_left(extents, (wanted[0], 0))
    return extents[max(0, first - 1) : bisect.bisect_left(extents, (wanted[1], 0))]


def size_of(extents: Iterable[Extent]) -> int:
    return sum(end - start for start, end in extents)


def batches(extents: Iterable[Extent]) -> Iterator[list[Extent]]:
    """Cut and group extents, so that each group holds at most CHUNK bytes."""
    batch: list[Extent] = []
    size = 0
    for start, end in chunks(extents):
        if size + end - start > CHUNK:
            yield batch
            batch, size = [], 0
        batch.append((start, end))
        size += end - start
    if batch:
        yield batch


def chunks(extents: Iterable[Extent], size: int = CHUNK) -> Iterator[Extent]:
    for start, end in extents:
        for offset in range(start, end, size):
            yield offset, min(end, offset + size)


def copy_extents(source: BinaryIO, target: BinaryIO, extents: Iterable[Extent]) -> None:
    for chunk in chunks(extents):
        write_at(target, read_at(source, chunk), chunk[0])


def patch(source: BinaryIO, target: BinaryIO, extents: Iterable[Extent]) -> None:
    """Copy extents over the target's, with holes for zeros."""
    for chunk in chunks(extents):
        write_sparsely(target, read_at(source, chunk), chunk[0])


def copy_sparse(source: BinaryIO, target: BinaryIO, gap: int = 0) -> None:
    target.truncate(os.fstat(source.fileno()).st_size)
    copy_extents(source, target, merged(data_extents(source), gap))


def clone(source: Path, target: Path) -> bool:
    """Make a private copy. Return whether it shares its blocks with the source."""
    with open(source, "rb", buffering=0) as old, open(target, "wb", buffering=0) as new:
        try:
            fcntl.ioctl(new, _FICLONE, old.fileno())
        except OSError as error:
            if error.errno not in _NO_REFLINKS:
                raise
            copy_sparse(old, new)
            return False
    return True


def probe_file_system(directory: Path) -> tuple[bool, bool]:
    """Return whether this file system has reflinks, and whether its holes are exact.

    A diff snapshot says "unchanged" with a hole and "now zero" with zeros, page by page.
    A file system with larger blocks, or one that turns zeros into holes, blurs the two.
    """
    sample, copy = directory / "sample", directory / "sample-copy"
    try:
        with open(sample, "w+b", buffering=0) as file:
            file.truncate(CHUNK)
            write_at(file, bytes(PAGE), PAGE)
            write_at(file, b"x" * PAGE, 3 * PAGE)
            os.fsync(file.fileno())
            exact = data_extents(file) == [(PAGE, 2 * PAGE), (3 * PAGE, 4 * PAGE)]
        return clone(sample, copy), exact
    except OSError:
        return False, False
    finally:
        sample.unlink(missing_ok=True)
        copy.unlink(missing_ok=True)
