"""An agent's image: Debian packages, with the operator's files laid over them."""

import os
import posixpath
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.host import fingerprint
from fleetspec.contract.wording import counted, one_line
from fleetspec.errors import UsageError
from fleetspec.images import archive, cache, debian, sources, squashfs, tools
from fleetspec.images.archive import Directory, Entry
from fleetspec.images.ignores import Ignores
from fleetspec.spec.fleet import DebianRecipe, Fleet, Image

# Raising this renames every image, which restarts every agent.
_RECIPE = 1
_WITHHELD = "secrets, .git and the fleet's own files"

# The paths that an image leaves out, by cause.
_LeftOut = dict[str, set[Path]]


def name(image: Image, versions: Mapping[str, str]) -> str:
    assert image.debian
    layer = layer_name(image.debian, versions)
    return f"image-{fingerprint((layer, sources.digest(_copied(image.debian))))}"


def build(target: Path, image: Image, versions: Mapping[str, str]) -> None:
    recipe = image.debian
    assert recipe
    tools.require("mmdebstrap", "tar2sqfs")
    wanted, doing = sorted(set(recipe.packages)), f"install the packages of images.{image.name}"

    def install(tar: Path) -> None:
        debian.install(tar, suite=recipe.suite, mirror=recipe.mirror, packages=wanted, doing=doing)

    layer = cache.entry("layers", f"packages-{layer_name(recipe, versions)}.tar", install)
    drive = target.parent / layout.IMAGE_DRIVE
    squashfs.build(drive, layer, _copied(recipe))
    archive.write_artifact(target, {layout.IMAGE_DRIVE: archive.File(drive)})


def layer_name(recipe: DebianRecipe, versions: Mapping[str, str]) -> str:
    # Mirrors serve the same signed packages, so moving to another restarts no agent.
    inputs = (_RECIPE, recipe.suite, sorted(set(recipe.packages)), recipe.revision)
    return fingerprint((*inputs, *sorted(versions.items())))


def contents(image: Image) -> dict[str, bytes]:
    """Describe each path that `copy` adds. A description changes when its path's content does."""
    entries = _copied(image.debian) if image.debian else {}
    return {f"/{path}": sources.describe(entry) for path, entry in entries.items()}


def omissions(fleet: Fleet, most: int | None = 3) -> Iterator[str]:
    """Yield a line for each image and cause, which names up to `most` of the omitted paths."""
    for image in fleet.images.values():
        left_out: _LeftOut = defaultdict(set)
        if image.debian:
            _copied(image.debian, left_out)
        for cause, paths in sorted(left_out.items()):
            names = sorted(os.path.relpath(path, fleet.directory) for path in paths)
            listed = ", ".join(names[:most])
            if most and len(names) > most:
                listed += f" and {len(names) - most} more, which `fleetspec validate` lists"
            total = counted(len(names), "path")
            yield one_line(f"the image {image.name} leaves out {total} ({cause}): {listed}")


def _filter(
    recipe: DebianRecipe, source: Path, from_fleet: str, left_out: _LeftOut
) -> Callable[[Path], bool]:
    ignores = Ignores(source.resolve(), recipe.fleet_directory, from_fleet)

    def keeps(path: Path) -> bool:
        if path.name == ".git" or path in recipe.withheld:
            left_out[_WITHHELD].add(path)
            return False
        if file := ignores.leaves_out(path, stat.S_ISDIR(path.lstat().st_mode)):
            left_out[f"listed in {file}"].add(path)
        return not file

    return keeps


def _copied(recipe: DebianRecipe, left_out: _LeftOut | None = None) -> dict[str, Entry]:
    """Return the entries that `copy` adds. Where two sources give one path, the later wins."""
    entries: dict[str, Entry] = {}
    left_out = defaultdict(set) if left_out is None else left_out
    for (source, destination), from_fleet in zip(recipe.copy, recipe.from_fleet, strict=True):
        if destination.endswith("/") and not source.is_dir():
            destination += source.name
        keeps = _filter(recipe, source, from_fleet, left_out)
        for path, entry in sources.scan(source, destination, keeps).items():
            entries[posixpath.normpath(f"/{path.lstrip('/')}").lstrip("/")] = entry
    entries.pop("", None)
    for path in entries:
        for parent in map(str, Path(path).parents):
            if not isinstance(entries.get(parent, Directory()), Directory):
                raise UsageError(
                    f"/{path}: `copy` also puts a file or link at /{parent}; "
                    "change one of the destinations"
                )
    return entries
