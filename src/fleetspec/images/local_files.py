"""The files that an image's build takes from this machine, and those that it leaves out."""

import os
import posixpath
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fleetspec.contract.wording import counted, one_line
from fleetspec.errors import UsageError
from fleetspec.images import sources
from fleetspec.images.archive import Directory, Entry, File
from fleetspec.images.ignores import Ignores
from fleetspec.spec.files import LOCK_FILE
from fleetspec.spec.fleet import Copy, Fleet, Image

_WITHHELD = "secrets, .git and the fleet's own files"

# The paths that an image leaves out, by cause.
_LeftOut = dict[str, set[Path]]


def entries(copies: Iterable[Copy], left_out: _LeftOut | None = None) -> dict[str, Entry]:
    """Return the entries by their destination. Where two sources give one path, the later wins."""
    found: dict[str, Entry] = {}
    left_out = defaultdict(set) if left_out is None else left_out
    for copy in copies:
        destination = copy.destination
        if destination.endswith("/") and not copy.source.is_dir():
            destination += copy.source.name
        for path, entry in sources.scan(copy.source, destination, _filter(copy, left_out)).items():
            found[posixpath.normpath(f"/{path.lstrip('/')}").lstrip("/")] = entry
    found.pop("", None)
    for path in found:
        for parent in map(str, Path(path).parents):
            if not isinstance(found.get(parent, Directory()), Directory):
                raise UsageError(
                    f"/{path}: `copy` also puts a file or link at /{parent}; "
                    "change one of the destinations"
                )
    return found


def contents(image: Image) -> dict[str, bytes]:
    """Describe each local file of a build. A description changes when its file's content does."""
    found: dict[str, Entry] = {}
    if build := image.build:
        dockerfile = {build.dockerfile.name: File(build.dockerfile.text.encode())}
        found = dockerfile | entries([build.context])
    if recipe := image.debian:
        found = entries(recipe.pip) | entries(recipe.npm)
        found |= {f"/{path}": entry for path, entry in entries(recipe.copy).items()}
    return {path: sources.describe(entry) for path, entry in found.items()}


def omissions(fleet: Fleet, most: int | None = 3) -> Iterator[str]:
    """Yield a line for each image and cause, which names up to `most` of the omitted paths."""
    for image in fleet.images.values():
        left_out: _LeftOut = defaultdict(set)
        if image.build:
            entries([image.build.context], left_out)
        if recipe := image.debian:
            for copies in (recipe.pip, recipe.npm, recipe.copy):
                entries(copies, left_out)
        for cause, paths in sorted(left_out.items()):
            names = sorted(os.path.relpath(path, fleet.directory) for path in paths)
            listed = ", ".join(names[:most])
            if most and len(names) > most:
                listed += f" and {len(names) - most} more, which `fleetspec validate` lists"
            total = counted(len(names), "path")
            yield one_line(f"the image {image.name} leaves out {total} ({cause}): {listed}")


def _filter(copy: Copy, left_out: _LeftOut) -> Callable[[Path], bool]:
    ignores = Ignores(copy.source.resolve(), copy.fleet_directory, copy.from_fleet)

    def keeps(path: Path) -> bool:
        if path.name == ".git" or path in copy.withheld:
            left_out["`npm` installs it" if path.name == "node_modules" else _WITHHELD].add(path)
            return False
        is_directory = stat.S_ISDIR(path.lstat().st_mode)
        if is_directory and _is_another_fleet(path, copy):
            left_out["another fleet, which may hold secrets"].add(path)
            return False
        if file := ignores.leaves_out(path, is_directory):
            left_out[f"listed in {file}"].add(path)
        return not file

    return keeps


def _is_another_fleet(directory: Path, copy: Copy) -> bool:
    return (directory / LOCK_FILE).exists() and not copy.fleet_directory.is_relative_to(directory)
