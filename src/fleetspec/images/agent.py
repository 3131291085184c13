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

# Is told of each path that an image leaves out, and why.
_Listener = Callable[[Path, str], object]


def name(image: Image, versions: Mapping[str, str]) -> str:
    assert image.debian
    layer = layer_name(image.debian, versions)
    return f"image-{fingerprint((layer, sources.digest(_copied(image.debian))))}"


def build(target: Path, image: Image, versions: Mapping[str, str]) -> None:
    recipe = image.debian
    assert recipe
    tools.require("mmdebstrap", "tar2sqfs")
    layer = cache.entry(
        "layers",
        f"packages-{layer_name(recipe, versions)}.tar",
        lambda tar: debian.install(
            tar,
            suite=recipe.suite,
            mirror=recipe.mirror,
            packages=sorted(set(recipe.packages)),
            doing=f"install the packages of images.{image.name}",
        ),
    )
    drive = target.parent / layout.IMAGE_DRIVE
    squashfs.build(drive, layer, _copied(recipe))
    archive.write_artifact(target, {layout.IMAGE_DRIVE: archive.File(drive)})


def layer_name(recipe: DebianRecipe, versions: Mapping[str, str]) -> str:
    # Mirrors serve the same signed packages, so moving to another restarts no agent.
    inputs = (_RECIPE, recipe.suite, sorted(set(recipe.packages)), recipe.revision)
    return fingerprint((*inputs, *sorted(versions.items())))


def contents(image: Image) -> dict[str, bytes]:
    """A description of each path that `copy` adds, which differs when the path does."""
    entries = _copied(image.debian) if image.debian else {}
    return {f"/{path}": sources.describe(entry) for path, entry in entries.items()}


def omissions(fleet: Fleet, most: int | None = 3) -> Iterator[str]:
    """A line for each image and cause, which names up to `most` of the paths left out."""
    for image in fleet.images.values():
        for cause, paths in sorted(_left_out(image).items()):
            names = sorted(os.path.relpath(path, fleet.directory) for path in paths)
            listed = ", ".join(names[:most])
            if most and len(names) > most:
                listed += f" and {len(names) - most} more, which `fleetspec validate` lists"
            total = counted(len(names), "path")
            yield one_line(f"the image {image.name} leaves out {total} ({cause}): {listed}")


def _left_out(image: Image) -> dict[str, set[Path]]:
    by_cause: dict[str, set[Path]] = defaultdict(set)
    if image.debian:
        _copied(image.debian, lambda path, cause: by_cause[cause].add(path))
    return by_cause


def _filter(
    recipe: DebianRecipe, source: Path, from_fleet: str, left_out: _Listener
) -> Callable[[Path], bool]:
    ignores = Ignores(source.resolve(), recipe.fleet_directory, from_fleet)

    def keeps(path: Path) -> bool:
        if path.name == ".git" or path in recipe.withheld:
            left_out(path, _WITHHELD)
            return False
        if file := ignores.leaves_out(path, stat.S_ISDIR(path.lstat().st_mode)):
            left_out(path, f"listed in {file}")
        return not file

    return keeps


def _copied(recipe: DebianRecipe, left_out: _Listener = lambda *_: None) -> dict[str, Entry]:
    """What `copy` adds. Where two sources give the same path, the later one wins."""
    entries: dict[str, Entry] = {}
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
