"""The build cache. An entry is complete or absent, even after an interrupted build."""

import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from fleetspec.errors import FleetspecError

WORK = ".work"  # in each section, for unfinished entries

Progress = Callable[[str], None]


def silent(message: str) -> None:
    """Discard a progress message."""


def root() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "fleetspec"


def entry(section: str, name: str, build: Callable[[Path], None]) -> Path:
    """Find an entry, or have `build` make it: a file or a directory at the path it is given.

    That path's parent is scratch space, removed afterwards.
    """
    path = root() / section / name
    _claim(root())
    if path.exists():
        with contextlib.suppress(OSError):  # The cache may be read-only.
            os.utime(path)  # `cache prune` removes what was used longest ago.
        return path
    # Private, because the lab's root file systems hold set-uid programs.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    work = path.parent / WORK / name
    work.mkdir(parents=True, exist_ok=True)
    with _locked(work):
        if path.exists():
            return path
        for abandoned in work.iterdir():
            shutil.rmtree(abandoned, ignore_errors=True)
        scratch = Path(tempfile.mkdtemp(dir=work))
        try:
            build(scratch / name)
            _sync(scratch / name)
            (scratch / name).rename(path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return path


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Keep other processes out of the cache, or raise if one has used it and is still running."""
    descriptor = _claim(root())
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise FleetspecError(
            f"{root()}: another fleetspec command uses it; wait for that"
        ) from None
    else:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_SH)


@functools.cache
def _claim(directory: Path) -> int:
    """Take a shared lock until this process ends, since it may need its entries until then."""
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        # Polled: under gevent, a blocking flock would also stop the greenlet that holds it.
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.1)
        yield
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    """Flush the entry, or a power cut could leave an empty file under a trusted name."""
    if path.is_dir():
        os.sync()
        return
    with path.open("rb") as file:
        os.fsync(file.fileno())
