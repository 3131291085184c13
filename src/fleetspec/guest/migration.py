"""Adapts an agent's files to a new image, for an agent without `persist`.

It edits the overlay's upper directory before that is mounted, and follows no symbolic link.
Every step is safe to repeat after an interruption.
"""

import contextlib
import filecmp
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from fleetspec.guest.image import User

# This directory keeps the agent's version of each file that a new image replaced.
REPLACED = "/.fleetspec-replaced"

Zone = Literal["data", "system", "settings", "other"]

_OPAQUE = "trusted.overlay.opaque"
_ORIGIN = "trusted.overlay.origin"
_PROGRAM_DIRECTORIES = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include")
_ZONES: dict[str, Zone] = {
    **{
        f"{top}/{name}": "system"
        for top in ("", "/usr", "/usr/local")
        for name in _PROGRAM_DIRECTORIES
    },
    **{f"/var/lib/{name}": "system" for name in ("apt", "dpkg", "rpm", "dnf", "ucf")},
    "/var/cache/apt": "system",
    "/var/cache/debconf": "system",
    "/etc": "settings",
    "/usr/share": "settings",
    "/var/lib": "data",
    REPLACED: "data",
}
# A mixture of two installations in one of these would not run.
_PACKAGE_DIRECTORIES = ("node_modules", "site-packages", "dist-packages")
_CODE_SUFFIXES = (
    *(".py", ".pyc", ".js", ".mjs", ".cjs", ".jsx", ".ts", ".tsx", ".rb", ".php", ".pl", ".lua"),
    *(".sh", ".jar", ".class", ".dll", ".wasm", ".html", ".css", ".conf", ".cfg", ".ini", ".toml"),
    *("/package.json", "/package-lock.json", "/requirements.txt"),
)
_SQLITE_JOURNALS = ("-wal", "-shm", "-journal")


class Migration:
    def __init__(
        self, upper: Path, image: Path, whole: list[str], note: Callable[[str], None]
    ) -> None:
        """`whole` lists the directories in which all of the agent's changes stay."""
        self._upper, self._image, self._note = upper, image, note
        self._zones: dict[str, Zone] = {**_ZONES, **dict.fromkeys(whole, "data")}

    def run(self, earlier_uid: int, user: User) -> None:
        # Each entry is a directory, its zone, and whether the image has a directory there too.
        waiting: list[tuple[str, Zone, bool]] = [("", "other", True)]
        emptied = []
        while waiting:
            directory, outer, merged = waiting.pop()
            for name in sorted(os.listdir(f"{self._upper}{directory}")):
                path = f"{directory}/{name}"
                own, theirs = Path(f"{self._upper}{path}"), Path(f"{self._image}{path}")
                status, hidden = own.lstat(), _status(theirs) if merged else None
                is_directory = stat.S_ISDIR(status.st_mode)
                merges = is_directory and hidden is not None and stat.S_ISDIR(hidden.st_mode)
                zone = self._zones.get(path, outer)
                if merges and zone == "other" and name in _PACKAGE_DIRECTORIES:
                    zone = "system"
                if is_directory and name == "__pycache__" and merged:
                    # Python trusts bytecode by its source's size and time, which images reuse.
                    shutil.rmtree(own)
                    continue
                if (
                    zone != "data"
                    and not merges
                    and not self._resolve_conflict(path, zone, status, hidden)
                ):
                    continue
                if merges and zone != "data":
                    with contextlib.suppress(OSError):  # it is not opaque
                        os.removexattr(own, _OPAQUE)
                if is_directory:
                    waiting.append((path, zone, merges))
                    emptied += [own] if zone == "system" else []
                elif merged and stat.S_ISREG(status.st_mode):
                    _hide_journals(own, theirs)
                if earlier_uid != user.uid:
                    like = hidden if merges and zone != "data" else None
                    _change_owner(own, status, like, earlier_uid, user)
        for own in reversed(emptied):
            with contextlib.suppress(OSError):  # it holds a database
                own.rmdir()

    def _resolve_conflict(
        self, path: str, zone: Zone, status: os.stat_result, hidden: os.stat_result | None
    ) -> bool:
        """Remove or set aside an entry that conflicts with the image. Return whether it stays."""
        own, theirs = Path(f"{self._upper}{path}"), Path(f"{self._image}{path}")
        if stat.S_ISCHR(status.st_mode) and status.st_rdev == 0:
            if _belongs_to_database(own):
                return True  # a whiteout for its journal
            own.unlink()
            return False
        if zone == "system" and not stat.S_ISDIR(status.st_mode):
            if hidden is None and _belongs_to_database(own):
                return True
            own.unlink()
            return False
        if hidden is None:
            return True
        if stat.S_ISREG(status.st_mode) and stat.S_ISREG(hidden.st_mode):
            is_database = _belongs_to_database(own)
            is_copy = not is_database and _looks_unwritten(own, status)
            if is_copy and filecmp.cmp(own, theirs, shallow=False):
                own.unlink()
                return False
            if is_database or (zone == "other" and not (is_copy or is_code(theirs))):
                self._note(f"kept the agent's {path}, which hides the new image's")
                return True
        self._set_aside(path)
        return False

    def _set_aside(self, path: str) -> None:
        target = self._upper
        for part in Path(REPLACED + path).parts[1:]:
            if target.is_symlink() or not target.is_dir():
                target.unlink(missing_ok=True)
                target.mkdir()
            target /= part
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        target.unlink(missing_ok=True)
        os.rename(f"{self._upper}{path}", target)
        self._note(f"the new image replaced {path}; the agent's version is in {REPLACED}")


def is_code(file: Path) -> bool:
    """Judge by name and content, since an image built on Windows marks every file executable."""
    return str(file).endswith(_CODE_SUFFIXES) or _head(file).startswith((b"#!", b"\x7fELF"))


def copy_up(volume: Path) -> bool:
    """Copy the image's files in a mounted volume to the disk, as a container runtime does.

    A volume that holds code is left alone, since no later image could update that code. So is
    one that would take over half of the free space, which the agent needs for its own files.
    """
    if (
        sum(path.lstat().st_size for path in _descendants(volume))
        > shutil.disk_usage(volume).free / 2
    ):
        return False
    if any(is_code(path) for path in _descendants(volume)):
        return False
    for path in (volume, *_descendants(volume)):
        status = path.lstat()
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
    return True


def detach(directory: Path) -> None:
    """Mark a directory of the upper layer as opaque, so that it hides the image's directory."""
    if directory.resolve() == directory and directory.is_dir():
        os.setxattr(directory, _OPAQUE, b"y")


def _descendants(top: Path) -> Iterator[Path]:
    for directory, directories, files in os.walk(top):
        yield from (Path(directory, name) for name in (*directories, *files))


def _hide_journals(own: Path, theirs: Path) -> None:
    """Hide the image's SQLite journals, which SQLite would replay into the agent's database."""
    for suffix in _SQLITE_JOURNALS:
        shows = os.path.lexists(f"{theirs}{suffix}") and not os.path.lexists(f"{own}{suffix}")
        if shows and _belongs_to_database(own):
            os.mknod(f"{own}{suffix}", stat.S_IFCHR, 0)


def _change_owner(
    own: Path, status: os.stat_result, like: os.stat_result | None, earlier_uid: int, user: User
) -> None:
    if like is not None:
        os.lchown(own, like.st_uid, like.st_gid)
        own.chmod(stat.S_IMODE(like.st_mode))
    elif status.st_uid == earlier_uid:
        os.lchown(own, user.uid, user.gid)


def _belongs_to_database(file: Path) -> bool:
    names = {str(file).removesuffix(suffix) for suffix in _SQLITE_JOURNALS}
    return any(_head(Path(name)) == b"SQLite format 3\0" for name in names)


def _looks_unwritten(file: Path, status: os.stat_result) -> bool:
    """Guess whether a file is an unchanged copy, as `chown -R` makes, by its whole-second mtime.

    This is no proof, because `cp -p` and `wget` can leave such a time on new content.
    """
    return status.st_mtime_ns % 10**9 == 0 and _ORIGIN in os.listxattr(file)


def _head(file: Path) -> bytes:
    status = _status(file)
    if status is None or not stat.S_ISREG(status.st_mode):
        return b""
    with file.open("rb") as content:
        return content.read(16)


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.lstat()
    except FileNotFoundError:
        return None
