"""The artifacts that a fleet needs: their names, and building one by name."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.host import Artifacts
from fleetspec.errors import FleetspecError
from fleetspec.images import agent, cache, firecracker, guest, scheduler
from fleetspec.spec import Fleet, releases


def artifact_names(fleet: Fleet) -> tuple[Artifacts, dict[str, str]]:
    """Every host's artifacts, and each image's. This hashes inputs, and builds nothing."""
    return _common(fleet), {name: agent.name(image) for name, image in fleet.images.items()}


def build(fleet: Fleet, name: str, progress: cache.Progress | None = None) -> Path:
    """The tar of an artifact's directory, built unless it is in the cache."""

    def make(target: Path) -> None:
        subject, builder = _builder(fleet, name)
        if progress:
            progress(f"Building {subject}")
        builder(target)
        # Raises if an input was edited meanwhile, which would leave this name on other content.
        _builder(fleet, name)

    return cache.entry("artifacts", f"{name}.tar", make)


def _common(fleet: Fleet) -> Artifacts:
    return Artifacts(
        firecracker=firecracker.name(fleet.firecracker.version, fleet.firecracker.sha256),
        guest=guest.name(fleet.guest.revision),
        scheduler=scheduler.name(),
        libraries=scheduler.libraries_name(),
    )


def _builder(fleet: Fleet, name: str) -> tuple[str, Callable[[Path], None]]:
    common, release = _common(fleet), fleet.firecracker
    if name == common.firecracker:
        source = release.archive or releases.official_url(release.version)
        return f"Firecracker {release.version}", partial(
            firecracker.build, version=release.version, source=source, sha256=release.sha256
        )
    if name == common.guest:
        return "the guest's kernel and system drive", partial(
            guest.build, mirror=fleet.guest.mirror, revision=fleet.guest.revision
        )
    if name == common.scheduler:
        return "the scheduler", scheduler.build
    python = name.removeprefix(layout.libraries_artifact(common.libraries, ""))
    if re.fullmatch(r"3\.\d+", python):
        return f"the scheduler's libraries for Python {python}", partial(
            scheduler.build_libraries, python=python
        )
    for image in fleet.images.values():
        if agent.name(image) == name:
            return f"the image {image.name}", partial(agent.build, image=image)
    raise FleetspecError(
        f"{name}: its input files changed while this command ran; run the command again"
    )
