"""Copies files and trees between this machine and an instance, as `cp -r` would.

The guest is not trusted. Each local name is made inside a directory that is already open, and no
link is followed there, so nothing that a guest says can lead a write out of the destination.
"""

import contextlib
import os
import posixpath
import stat
from collections.abc import Iterator
from pathlib import Path

from fleetspec.client.workspace import GuestError, Workspace, pieces_of
from fleetspec.contract.workspace import MAX_PAGE, Entries, Entry, new_id
from fleetspec.errors import FleetspecError, UsageError

MAX_ENTRIES = 1_000_000
MAX_DEPTH = 100
SPARE_BYTES = 256 * 2**20  # A download leaves this much of the disk free.


class Copy:
    def __init__(self, place: Workspace) -> None:
        self._place, self._entries = place, 0
        self.skipped: list[str] = []  # devices, pipes and sockets

    def download(self, source: str, destination: str) -> None:
        top = self._place.call("stat", Entry, path=source)
        kind, name = top.link.type if top.link else top.type, posixpath.basename(source.rstrip("/"))
        if not os.path.isdir(destination):
            if destination.endswith("/") and kind != "directory":
                raise UsageError(f"{destination} is no directory; make it first")
            destination, name = os.path.split(os.path.realpath(destination))
        elif name in ("", ".", "..", "~"):
            name = "."
        with _opened(destination, os.O_DIRECTORY) as parent:
            if kind == "directory":
                self._download_tree(top.path, top.mode, parent, name, 0)
            else:
                self._download_file(source, top.mode if top.type == "file" else 0o644, parent, name)

    def upload(self, source: str, destination: str) -> None:
        mode, name = os.stat(source).st_mode, os.path.basename(source.rstrip("/"))
        if self._is_directory(destination):
            destination = posixpath.join(destination, "" if name in (".", "..") else name)
        elif destination.endswith("/") and not stat.S_ISDIR(mode):
            destination += name
        self._upload(Path(source), mode, destination, is_named=True)

    def _download_tree(self, path: str, mode: int, parent: int, name: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise FleetspecError(f"{self._place.name}: the tree is over {MAX_DEPTH} deep; use tar")
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, mode & 0o777 | 0o700, dir_fd=parent)
        if not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
            problem = f"{path[:200]!r} is a directory there, and a file or a link here"
            raise GuestError(self._place.name, "exists", f"{problem}; copy to another place")
        with _opened(name, os.O_DIRECTORY | os.O_NOFOLLOW, parent) as directory:
            for child, entry in self._children(path):
                if entry.type == "directory":
                    self._download_tree(entry.path, entry.mode, directory, child, depth + 1)
                elif entry.type == "file":
                    self._download_file(entry.path, entry.mode, directory, child)
                elif entry.link and "\0" not in entry.link.text:
                    with _replacing(child, directory) as partial:
                        os.symlink(entry.link.text, partial, dir_fd=directory)
                else:
                    self.skipped.append(entry.path)

    def _children(self, path: str) -> Iterator[tuple[str, Entry]]:
        cursor: str | None = ""
        while cursor is not None:
            fields = {"path": path, "depth": 1, "limit": MAX_PAGE, "cursor": cursor}
            page = self._place.call("list", Entries, **fields)
            cursor, self._entries = page.next, self._entries + len(page.entries)
            self._entries += MAX_PAGE * (cursor is not None and not page.entries)
            if self._entries > MAX_ENTRIES:
                raise FleetspecError(f"{self._place.name}: over {MAX_ENTRIES:,} files; use tar")
            for entry in page.entries:
                name = entry.path.removeprefix(posixpath.join(path, ""))
                if name in ("", ".", "..") or "/" in name or "\0" in name:
                    problem = f"it lists {entry.path[:200]!r}, which is not in {path[:200]!r}"
                    raise GuestError(self._place.name, "invalid", f"{problem}; do not trust it")
                yield name, entry

    def _download_file(self, path: str, mode: int, directory: int, name: str) -> None:
        _, length, pieces = self._place.download(path)
        space = os.statvfs(directory)
        if length and length + SPARE_BYTES > space.f_bavail * space.f_frsize:
            problem = f"{path[:200]!r} has {length:,} bytes, which would fill this machine's disk"
            raise GuestError(self._place.name, "full", f"{problem}; free some space")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with _replacing(name, directory) as partial:
            descriptor = os.open(partial, flags, mode & 0o777, dir_fd=directory)
            with open(descriptor, "wb") as file:
                file.writelines(pieces)

    def _upload(self, source: Path, mode: int, path: str, *, is_named: bool = False) -> None:
        """A pipe that the operator names, such as /dev/stdin, is read like a file."""
        if stat.S_ISDIR(mode):
            if not self._is_directory(path):
                self._place.call("make_directory", Entry, path=path, mode=mode & 0o777 | 0o700)
            for child in sorted(source.iterdir()):
                self._upload(child, child.lstat().st_mode, posixpath.join(path, child.name))
        elif stat.S_ISLNK(mode):
            self._place.call("make_link", Entry, path=path, text=os.readlink(source))
        elif stat.S_ISREG(mode) or (is_named and stat.S_ISFIFO(mode)):
            with _opened(str(source), os.O_RDONLY) as descriptor:
                self._place.upload(path, mode & 0o777, pieces_of(descriptor))
        else:
            self.skipped.append(str(source))

    def _is_directory(self, path: str) -> bool:
        try:
            entry = self._place.call("stat", Entry, path=path)
        except GuestError as error:
            if error.code != "not_found":
                raise
            return False
        return (entry.link.type if entry.link else entry.type) == "directory"


@contextlib.contextmanager
def _opened(path: str, flags: int, directory: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, dir_fd=directory)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _replacing(name: str, directory: int) -> Iterator[str]:
    """Yield a temporary name, which becomes `name` only if the block ends well."""
    partial = f".fleetspec-{new_id()}"
    try:
        yield partial
        os.replace(partial, name, src_dir_fd=directory, dst_dir_fd=directory)
    except OSError as error:
        raise FleetspecError(f"cannot write {name[:200]!r}: {error.strerror}") from None
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial, dir_fd=directory)
