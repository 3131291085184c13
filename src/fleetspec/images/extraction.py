"""Reads untrusted tars, compressed or not, within size limits."""

import bz2
import contextlib
import gzip
import hashlib
import io
import lzma
import tarfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import zstandard

from fleetspec.errors import FleetspecError

MAX_BYTES = 16 * 2**30
MAX_ENTRIES = 1_000_000
MAX_READ = 4 * 2**20  # so also the most for a tar header, a manifest or a configuration
# What tarfile and the decompressors raise on bad input.
DAMAGE = (
    *(tarfile.TarError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstandard.ZstdError),
    *(EOFError, ValueError, OverflowError, RecursionError),
)


class ImageError(FleetspecError):
    """A container image cannot be used. The caller adds the image's name to the message."""


def quoted(name: str) -> str:
    """Quote a name from an image so that it is safe to print."""
    return ascii(name[:200])


def too_large() -> ImageError:
    return ImageError(f"it holds more than {MAX_BYTES >> 30}GiB; make the image smaller")


def is_compressed(source: IO[bytes]) -> bool:
    return _decompressor(source) is not None


def expand(source: IO[bytes], target: Path, room: int) -> str:
    """Write the source decompressed, and return the digest of that."""
    digest = hashlib.sha256()
    decompressor = _decompressor(source) or contextlib.nullcontext
    with decompressor(source) as plain, target.open("wb") as file:
        while block := plain.read(2**20):
            if file.tell() + len(block) > room:
                raise too_large()
            digest.update(block)
            file.write(block)
            _let_others_run()
    return f"sha256:{digest.hexdigest()}"


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tarfile.TarFile]:
    """Open an uncompressed tar."""
    with _Bounded(io.FileIO(path)) as file, tarfile.TarFile(fileobj=file, encoding="utf-8") as tar:
        yield tar


class _Bounded(io.BufferedReader):
    """Limits each read, because tarfile reads an extended header whole, whatever size it claims."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= MAX_READ:
            raise tarfile.ReadError(f"a header is over {MAX_READ >> 20}MiB")
        _let_others_run()
        return super().read(size)


def _let_others_run() -> None:
    # `apply` builds while it holds the hosts' locks, whose heartbeats are greenlets.
    time.sleep(0)


def _decompressor(source: IO[bytes]) -> Callable[[IO[bytes]], Any] | None:
    head = source.read(tarfile.BLOCKSIZE)
    source.seek(0)
    known: dict[bytes, Callable[[IO[bytes]], Any]] = {
        b"\x1f\x8b\x08": gzip.open,
        b"\xfd7zXZ\0": lzma.open,
        b"BZh": bz2.open,
        b"\x28\xb5\x2f\xfd": _zstd,
        b"\x50\x2a\x4d\x18": _zstd,  # a skippable frame
    }
    if head[257:262] == b"ustar":
        return None
    return next((opener for magic, opener in known.items() if head.startswith(magic)), None)


def _zstd(source: IO[bytes]) -> IO[bytes]:
    decompressor = zstandard.ZstdDecompressor()
    return decompressor.stream_reader(source, read_across_frames=True, closefd=False)
