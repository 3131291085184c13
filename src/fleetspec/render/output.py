"""Writes rendered hosts to a directory, touching only files that an earlier render made."""

import contextlib
import os
import stat
from collections.abc import Collection, Mapping
from pathlib import Path

from fleetspec.errors import UsageError
from fleetspec.render.desired import File

# This file in each host's directory lists the files that render wrote there.
RECORD = ".rendered"
_HEADER = "fleetspec render 1"


def write_tree(out: Path, hosts: Mapping[str, Mapping[str, File]]) -> None:
    if os.path.lexists(out) and not out.is_dir():
        raise UsageError(f"{out}: is not a directory; give --out a directory")
    out.mkdir(parents=True, exist_ok=True)
    earlier = {
        entry.name: recorded
        for entry in out.iterdir()
        if not entry.is_symlink() and (recorded := _recorded(entry)) is not None
    }
    names = sorted(hosts.keys() | earlier.keys())
    for name in names:
        _check(out / name, hosts.get(name, {}).keys(), earlier.get(name))
    for name in names:
        _update(out / name, hosts.get(name, {}), earlier.get(name, set()))


def _recorded(root: Path) -> set[str] | None:
    if not os.path.isfile(root / RECORD) or os.path.islink(root / RECORD):
        return None
    header, *paths = (root / RECORD).read_text(errors="replace").splitlines() or [""]
    if header != _HEADER:
        return None
    return {path for path in paths if {"", ".", ".."}.isdisjoint(path.split("/"))}


def _directories(paths: Collection[str]) -> list[str]:
    """Return the directories that hold the paths, parents first."""
    found = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in found:
            found.add(path)
    return sorted(found)


def _check(root: Path, wanted: Collection[str], recorded: set[str] | None) -> None:
    if not os.path.lexists(root):
        return
    ours = set() if recorded is None else {*recorded, RECORD}
    paths = {*wanted, *ours, RECORD}
    for path in (str(root), *(f"{root}/{name}" for name in _directories(paths))):
        if os.path.islink(path) or (os.path.exists(path) and not os.path.isdir(path)):
            raise _in_the_way(path)
    for name in paths:
        path = f"{root}/{name}"
        is_foreign = name not in ours
        if os.path.lexists(path) and (is_foreign or os.path.islink(path) or os.path.isdir(path)):
            raise _in_the_way(path)


def _in_the_way(path: str) -> UsageError:
    return UsageError(f"{path}: render did not make this; move it, or choose another --out")


def _update(root: Path, files: Mapping[str, File], recorded: set[str]) -> None:
    root.mkdir(exist_ok=True)
    # Recorded first, so that the next run knows the files of one that was interrupted.
    if files.keys() - recorded:
        _record(root, {*recorded, *files})
    for directory in _directories(files.keys()):
        with contextlib.suppress(FileExistsError):
            os.mkdir(f"{root}/{directory}")
    for name, file in files.items():
        if name in recorded and _keep_or_remove(f"{root}/{name}", file):
            continue
        with open(f"{root}/{name}", "xb") as output:
            output.write(file.content)
            os.fchmod(output.fileno(), file.mode)
    stale = recorded - files.keys()
    for name in stale:
        (root / name).unlink(missing_ok=True)
    if not files:
        (root / RECORD).unlink()
    elif stale:
        _record(root, files.keys())
    for directory in (*reversed(_directories(stale)), ""):
        with contextlib.suppress(OSError):  # it holds something still
            (root / directory).rmdir()


def _keep_or_remove(path: str, file: File) -> bool:
    """Return True if the file is right, or else remove it: a write would reach its hard links."""
    with contextlib.suppress(FileNotFoundError):
        with open(path, "rb") as existing:
            mode = stat.S_IMODE(os.fstat(existing.fileno()).st_mode)
            if File(existing.read(len(file.content) + 1), mode) == file:
                return True
        os.unlink(path)
    return False


def _record(root: Path, paths: Collection[str]) -> None:
    (root / RECORD).write_text("".join(f"{line}\n" for line in (_HEADER, *sorted(paths))))
