"""Describes files and directories."""

import contextlib
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from fleetspec.guest import image
from fleetspec.guest.workspace.frames import Message

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}


class Describer:
    def __init__(self) -> None:
        self._users, self._groups = image.names(Path("/"))

    def entry(self, path: str) -> Message:
        """A link is described itself, with where it leads."""
        found = os.lstat(path)
        entry = {
            "path": path,
            "type": _type(found),
            "size": found.st_size,
            "mode": stat.S_IMODE(found.st_mode),
            "owner": self._users.get(found.st_uid, str(found.st_uid)),
            "group": self._groups.get(found.st_gid, str(found.st_gid)),
            "modified": found.st_mtime,
            "attributes": {},
        }
        with contextlib.suppress(OSError):
            if stat.S_ISLNK(found.st_mode):
                entry["link"] = link = {"text": os.readlink(path), "path": os.path.realpath(path)}
                link["type"] = _type(os.stat(path))
            else:
                entry["attributes"] = attributes(path)
        return entry

    def page(self, directory: str, depth: int, skip: int, limit: int) -> Message:
        """List a tree, each directory before what it holds. Links are not followed."""
        paths, entries = list(itertools.islice(_walk(directory, depth), skip, skip + limit + 1)), []
        for path in paths[:limit]:
            with contextlib.suppress(FileNotFoundError):  # It was removed meanwhile.
                entries.append(self.entry(path))
        return {"entries": entries, "next": str(skip + limit) if len(paths) > limit else None}


def attributes(path: str) -> dict[str, str]:
    names = (name for name in os.listxattr(path) if name.startswith("user."))
    return {name[5:]: os.fsdecode(os.getxattr(path, name)) for name in names}


def _walk(directory: str, depth: int) -> Iterator[str]:
    with os.scandir(directory) as found:
        children = sorted((each.path, each.is_dir(follow_symlinks=False)) for each in found)
    for path, is_directory in children:
        yield path
        if is_directory and depth > 1:
            with contextlib.suppress(FileNotFoundError):
                yield from _walk(path, depth - 1)


def _type(found: os.stat_result) -> str:
    return _TYPES.get(stat.S_IFMT(found.st_mode), "other")
