"""Files on this machine that go into an artifact, and their digest."""

import os
import stat
from collections.abc import Callable, Mapping
from pathlib import Path

from fleetspec import resources
from fleetspec.contract.host import fingerprint
from fleetspec.errors import UsageError
from fleetspec.images.archive import Directory, Entry, File, Link

MAX_ENTRIES = 200_000

_SHIPPED = (".py", ".sh", ".html", ".css", ".js", ".ts", ".json")


def scan(
    source: Path, name: str, keeps: Callable[[Path], bool] = lambda _: True
) -> dict[str, Entry]:
    """List a file or a directory's tree as `name`. Links inside it are kept, not followed.

    The tree lacks the real paths that `keeps` refuses, and the directories that held nothing else.
    """
    entries: dict[str, Entry] = {}
    top, prunable = name, set()
    pending = [(Path(os.path.realpath(source)), name)]
    while pending:
        path, name = pending.pop()
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            entries[name] = Link(os.readlink(path))
        elif stat.S_ISREG(mode):
            entries[name] = File(path, executable=bool(mode & stat.S_IXUSR))
        elif stat.S_ISDIR(mode):
            entries[name] = Directory()
            children = list(path.iterdir())
            if children and name != top:
                prunable.add(name)
            pending += [(child, f"{name}/{child.name}") for child in filter(keeps, children)]
        else:
            raise UsageError(
                f"{path}: an image cannot hold a socket, pipe or device; move it out of {source}"
            )
        if len(entries) + len(pending) > MAX_ENTRIES:
            raise UsageError(
                f"{source}: holds more than {MAX_ENTRIES:,} files; copy only what the agent needs"
            )
    # A checkout without those paths lacks their directories, and must give the same image.
    for kept in entries.keys() - prunable:
        while prunable and (kept := kept.rpartition("/")[0]):
            prunable.discard(kept)
    return {name: entry for name, entry in entries.items() if name not in prunable}


def package_files(*parts: str) -> dict[str, File]:
    """Return the files of these parts of the installed package, with names from `fleetspec/`."""
    return {
        name: File(entry.content)  # an installer may not keep modes, so none count
        for part in ("__init__.py", *parts)
        for name, entry in scan(resources.PACKAGE / part, f"fleetspec/{part}").items()
        if isinstance(entry, File) and name.endswith(_SHIPPED)
    }


def digest(entries: Mapping[str, Entry]) -> str:
    """Hash names, content and the executable bit, but not times, owners or the umask."""
    described = [(os.fsencode(name), describe(entry)) for name, entry in entries.items()]
    return fingerprint(sorted(described))


def describe(entry: Entry) -> bytes:
    match entry:
        case File(_, executable):
            return f"{'program' if executable else 'file'} {entry.sha256()}".encode()
        case Link(target):
            return b"link " + os.fsencode(target)
        case Directory():
            return b"directory"
