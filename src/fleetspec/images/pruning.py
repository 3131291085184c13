"""Bounds the build cache, by removing the entries that were used longest ago."""

import os
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from fleetspec.images import cache


class Entry(NamedTuple):
    path: Path
    size: int
    used: float


class Pruned(NamedTuple):
    removed: list[Entry]
    kept: list[Entry]


def prune(max_size: int, max_age: float | None, spared: Collection[str], *, dry: bool) -> Pruned:
    """`spared` names sections that are in use. They count towards `max_size`."""
    result = Pruned([], [])
    if not cache.root().is_dir():
        return result
    with cache.alone():
        entries = sorted(_entries(), key=lambda each: each.used)
        total = sum(each.size for each in entries)
        for each in entries:
            is_old = max_age is not None and time.time() - each.used > max_age
            is_abandoned = each.path.name == cache.WORK
            is_due = total > max_size or is_old or is_abandoned
            if is_due and each.path.parent.name not in spared:
                total -= each.size
                result.removed.extend([each] * (each.size > 0 or not is_abandoned))
                if not dry:
                    _remove(each.path)
            else:
                result.kept.append(each)
    return result


def _entries() -> Iterator[Entry]:
    for section in cache.root().iterdir():
        for path in section.iterdir() if section.is_dir() and not section.is_symlink() else ():
            used = 0 if path.name == cache.WORK else path.lstat().st_mtime
            yield Entry(path, _size(path), used)


def _size(path: Path) -> int:
    if path.is_symlink() or not path.is_dir():
        return path.lstat().st_blocks * 512
    files = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
    return sum(os.lstat(file).st_blocks * 512 for file in files)


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        return path.unlink()
    if path.name != cache.WORK:  # An interruption must not leave half of it under its name.
        (work := path.with_name(cache.WORK)).mkdir(exist_ok=True)
        path = path.rename(work / f"{path.name}.pruned").parent
    return shutil.rmtree(path)
