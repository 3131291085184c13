"""Writes reproducible tars, which depend only on names, content and the executable bit."""

import hashlib
import io
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fleetspec.contract import layout
from fleetspec.images import cache

# The time of every entry. It is not zero, because tar warns about that.
EPOCH = 946684800


@dataclass(frozen=True)
class File:
    content: Path | bytes
    executable: bool = False

    def sha256(self) -> str:
        if isinstance(self.content, Path):
            return cache.sha256(self.content)
        return hashlib.sha256(self.content).hexdigest()


@dataclass(frozen=True)
class Link:
    target: str


@dataclass(frozen=True)
class Directory:
    pass


Entry = File | Link | Directory


def write_artifact(target: Path, files: Mapping[str, File]) -> None:
    """Write an artifact's tar: these files, and their checksums."""
    checksums = "".join(f"{files[name].sha256()}  {name}\n" for name in sorted(files))
    write(target, {**files, layout.CHECKSUMS: File(checksums.encode())})


def write(target: Path, entries: Mapping[str, Entry]) -> None:
    with create(target) as tar:
        for name, entry in with_parents(entries).items():
            add(tar, name, entry)


def create(target: Path) -> tarfile.TarFile:
    return tarfile.TarFile(target, "w", format=tarfile.GNU_FORMAT, copybufsize=2**20)


def with_parents(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Return the entries sorted, with their parent directories added."""
    parents = {
        str(parent): Directory() for name in entries for parent in PurePosixPath(name).parents[:-1]
    }
    return dict(sorted({**parents, **entries}.items()))


def add(tar: tarfile.TarFile, name: str, entry: Entry, mtime: int = EPOCH) -> None:
    member = tarfile.TarInfo(name)
    member.mtime = mtime
    match entry:
        case Directory():
            member.type, member.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(member)
        case Link(target):
            member.type, member.mode, member.linkname = tarfile.SYMTYPE, 0o777, target
            tar.addfile(member)
        case File(content, executable):
            member.mode = 0o755 if executable else 0o644
            with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
                member.size = file.seek(0, io.SEEK_END)
                file.seek(0)
                tar.addfile(member, file)
