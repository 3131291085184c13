"""An image from a `debian` recipe: packages, then dependencies, then the operator's files.

Each layer is cached under its own inputs, so a change of code reinstalls nothing.
"""

import functools
import posixpath
import shlex
from collections.abc import Mapping
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.host import fingerprint
from fleetspec.images import archive, cache, chroot, debian, local_files, sources, squashfs, tools
from fleetspec.images.chroot import INPUTS, Step
from fleetspec.spec.fleet import Copy, DebianRecipe, Image

# Raising this renames every image, which restarts every agent.
_RECIPE = 1
# pip cannot uninstall what Debian installed, so it installs its own copies into /usr/local.
_PIP = "python3 -m pip install --break-system-packages --ignore-installed --no-cache-dir"


def name(image: Image, versions: Mapping[str, str]) -> str:
    recipe = image.debian
    assert recipe
    layer = layer_name(recipe, versions)
    for step in _installations(recipe):
        layer = _name_after(layer, step)
    commands = (recipe.run, image.workdir) if recipe.run else ()
    copied = sources.digest(local_files.entries(recipe.copy))
    return f"image-{fingerprint((layer, copied, *commands))}"


def layer_name(recipe: DebianRecipe, versions: Mapping[str, str]) -> str:
    # Mirrors serve the same signed packages, so moving to another restarts no agent.
    inputs = (_RECIPE, recipe.suite, sorted(set(recipe.packages)), recipe.revision)
    return fingerprint((*inputs, *sorted(versions.items())))


def build(target: Path, image: Image, versions: Mapping[str, str]) -> None:
    recipe = image.debian
    assert recipe
    tools.require("mmdebstrap", "tar2sqfs")
    install = functools.partial(
        debian.install,
        suite=recipe.suite,
        mirror=recipe.mirror,
        packages=recipe.packages,
        doing=f"install the packages of images.{image.name}",
        locked=debian.Locked(image.name, versions),
    )
    named = layer_name(recipe, versions)
    layer = cache.entry("layers", f"packages-{named}.tar", install)
    for step in _installations(recipe):
        named = _name_after(named, step)
        install = functools.partial(chroot.run, image=image, base=layer, steps=[step])
        layer = cache.entry("layers", f"dependencies-{named}.tar", install)
    copied, drive = local_files.entries(recipe.copy), target.parent / layout.IMAGE_DRIVE
    if recipe.run:
        base = target.parent / "copied.tar"
        squashfs.merge(base, layer, copied)
        steps = [Step(f"`run` ({line})", line, image.workdir, {}) for line in recipe.run]
        layer, copied = target.parent / "finished.tar", {}
        chroot.run(layer, image, base, steps)
    squashfs.build(drive, layer, copied)
    archive.write_artifact(target, {layout.IMAGE_DRIVE: archive.File(drive)})


def _installations(recipe: DebianRecipe) -> list[Step]:
    steps = []
    if recipe.pip:
        file = shlex.quote(f"./{posixpath.basename(recipe.pip[0].destination)}")
        steps.append(_installation("`pip`", f"{_PIP} --requirement {file}", recipe.pip))
    if recipe.npm:
        is_locked = any(
            each.source.name.endswith(("lock.json", "wrap.json")) for each in recipe.npm
        )
        options = f"--install-links --{'include' if recipe.run else 'omit'}=dev"
        # Node looks for modules in each directory above a script, so it finds these from any.
        command = f"npm {'ci' if is_locked else 'install'} {options} && mkdir -p node_modules"
        steps.append(_installation("`npm`", f"{command} && mv node_modules /", recipe.npm))
    return steps


def _installation(title: str, command: str, files: tuple[Copy, ...]) -> Step:
    directory = INPUTS + posixpath.dirname(files[0].destination)
    return Step(title, command, directory, local_files.entries(files))


def _name_after(layer: str, step: Step) -> str:
    return fingerprint((layer, step.command, step.directory, sources.digest(step.inputs)))
