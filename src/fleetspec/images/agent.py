"""An agent's image: Debian packages, with the operator's files laid over them."""

import posixpath
from collections.abc import Mapping
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.host import fingerprint
from fleetspec.errors import UsageError
from fleetspec.images import archive, cache, debian, sources, squashfs, tools
from fleetspec.images.archive import Directory, Entry
from fleetspec.spec.fleet import DebianRecipe, Image

# Raising this renames every image, which restarts every agent.
_RECIPE = 1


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


def _copied(recipe: DebianRecipe) -> dict[str, Entry]:
    """What `copy` adds. Where two sources give the same path, the later one wins."""
    entries: dict[str, Entry] = {}
    for source, destination in recipe.copy:
        if destination.endswith("/") and not source.is_dir():
            destination += source.name
        for path, entry in sources.scan(source, destination, withheld=recipe.withheld).items():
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
