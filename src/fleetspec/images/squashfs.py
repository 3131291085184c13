"""Read-only drives: a cached layer of packages, with our own files laid over it."""

import copy
import posixpath
import tarfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from fleetspec.errors import UsageError
from fleetspec.images import archive, tools
from fleetspec.images.archive import Directory, Entry, File

_MAX_LINKS = 40


def build(target: Path, layer: Path, entries: Mapping[str, Entry]) -> None:
    merged = target.with_suffix(".tar")
    merge(merged, layer, entries)
    pack(target, merged)


def pack(target: Path, merged: Path) -> None:
    """Turn a tar into a drive, and delete the tar."""
    with merged.open("rb") as tar:
        tools.run(
            *("tar2sqfs", "--quiet", "--no-skip", "--compressor", "lz4", target),
            stdin=tar,
            doing=f"pack {target.name}",
        )
    merged.unlink()


def merge(target: Path, layer: Path, entries: Mapping[str, Entry]) -> None:
    """Write the layer's tar with the entries added. Its times stay: .pyc files depend on them."""
    with tarfile.open(layer, "r:") as base, archive.create(target) as tar:
        members = {_plain(member.name): member for member in base}
        members.pop("", None)
        added = _place(entries, members)
        for name, member in members.items():
            if name in added or member.isdev() or name.startswith("dev/"):  # The guest has its own.
                continue
            if member.islnk():
                member.linkname = _plain(member.linkname)
                if member.linkname in added:
                    member = members[member.linkname]
            member = copy.copy(member)
            member.name = name
            tar.addfile(member, base.extractfile(member) if member.isreg() else None)
        for name, entry in added.items():
            archive.add(tar, name, entry, _time_of(entry))


def _place(
    entries: Mapping[str, Entry], members: Mapping[str, tarfile.TarInfo]
) -> dict[str, Entry]:
    """Resolve each entry's path through links such as /bin. Existing directories are kept."""
    placed: dict[str, Entry] = {}
    for wanted, entry in archive.with_parents(entries).items():
        is_directory = isinstance(entry, Directory)
        parent, leaf = posixpath.split(wanted)
        name = posixpath.join(_resolve(parent, members), leaf)
        present = members.get(_resolve(name, members))
        if is_directory:
            name = _resolve(name, members)
        if present is not None and present.isdir() != is_directory:
            raise UsageError(
                f"/{wanted}: the image's packages have a {'file' if is_directory else 'directory'} "
                "there; give `copy` another destination, with the file's own name if it is a file"
            )
        if name and not (is_directory and present):
            placed[name] = entry
    return placed


def _resolve(name: str, members: Mapping[str, tarfile.TarInfo]) -> str:
    here, pending, followed = "", list(PurePosixPath(name).parts), 0
    while pending:
        step = _plain(posixpath.join(here, pending.pop(0)))
        member = members.get(step)
        if member is not None and member.issym() and followed < _MAX_LINKS:
            followed += 1
            pending[:0] = PurePosixPath(member.linkname).parts
        else:
            here = step
    return here


def _plain(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/")).lstrip("/")


def _time_of(entry: Entry) -> int:
    # Caches such as .pyc files know a file by its time and size, so new content gets a new time.
    return archive.EPOCH + (int(entry.sha256()[:7], 16) if isinstance(entry, File) else 0)
