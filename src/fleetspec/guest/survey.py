"""Lists what an agent has written. It runs in a scratch VM, so the host mounts no guest disk."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from fleetspec.guest import filesystem
from fleetspec.guest.channel import Message

_PAGE_CHARACTERS = 2**18


class Survey:
    def __init__(self) -> None:
        self._remaining: Iterator[tuple[str, str]] | None = None

    def next_page(self, args: Message) -> Message:
        """Return the next page of files. An empty page marks the end."""
        if self._remaining is None:
            self._remaining = walk(filesystem.mount_changes())
        page, size = {}, 0
        for path, description in self._remaining:
            page[path] = description
            size += len(path) + len(description)
            if size >= _PAGE_CHARACTERS:
                break
        return {"files": page}


def walk(top: Path) -> Iterator[tuple[str, str]]:
    """Yield each path in an overlay's upper directory, with a description to compare it by."""
    waiting = [str(top)]
    while waiting:
        for entry in list(os.scandir(waiting.pop())):
            if entry.is_dir(follow_symlinks=False):
                waiting.append(entry.path)
            yield _text(entry.path.removeprefix(str(top))), _describe(entry)


def _describe(entry: os.DirEntry[str]) -> str:
    import hashlib  # imported late to save memory in agents' VMs

    status = entry.stat(follow_symlinks=False)
    if stat.S_ISCHR(status.st_mode) and status.st_rdev == 0:
        return "deleted from the image"
    if entry.is_symlink():
        return f"link to {_text(os.readlink(entry))}"
    access = f"{stat.filemode(status.st_mode)} {status.st_uid}:{status.st_gid}"
    if not stat.S_ISREG(status.st_mode):
        return access
    with open(entry, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return f"{access}, {status.st_size} bytes, sha256 {digest[:16]}"


def _text(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
