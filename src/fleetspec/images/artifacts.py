"""The artifacts that a fleet needs: their names, and building one by name."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.host import Artifacts
from fleetspec.errors import FleetspecError
from fleetspec.images import (
    cache,
    container,
    docker_build,
    firecracker,
    guest,
    packages,
    promoted,
    prompts,
    recipe,
    scheduler,
)
from fleetspec.images.pins import Pins, base_key, digest_of, image_key
from fleetspec.spec import Fleet, Image, git, releases


def artifact_names(fleet: Fleet, pins: Pins | None = None) -> tuple[Artifacts, dict[str, str]]:
    """Return the names of the artifacts that all hosts get, and those of images and repositories.

    This hashes inputs, and builds nothing.
    """
    pins = pins or {}
    names = {name: _image(each, pins)[0] for name, each in fleet.images.items()}
    names |= {key: git.artifact_name(key, digest_of(pins, key)) for key in fleet.repositories}
    return _common(fleet, pins), names


def build(
    fleet: Fleet, name: str, progress: cache.Progress = cache.silent, pins: Pins | None = None
) -> Path:
    """Return the path of an artifact's tar, and build it unless it is in the cache."""

    def make(target: Path) -> None:
        subject, builder = _builder(fleet, name, pins or {})
        progress(f"Building {subject}")
        builder(target)
        # This raises if an input changed during the build, so that the name fits the content.
        _builder(fleet, name, pins or {})

    return cache.entry("artifacts", f"{name}.tar", make)


def _common(fleet: Fleet, pins: Pins) -> Artifacts:
    versions = packages.versions(pins, packages.guest_key(fleet))
    return Artifacts(
        firecracker=firecracker.name(fleet.firecracker.version, fleet.firecracker.sha256),
        guest=guest.name(fleet.guest.revision, versions),
        scheduler=scheduler.name(),
        libraries=scheduler.libraries_name(),
        stores=scheduler.clients_name("stores"),
        bucket=scheduler.clients_name("bucket"),
    )


def _image(image: Image, pins: Pins) -> tuple[str, Callable[[Path], None]]:
    if image.is_promoted:
        return promoted.name(image, pins), partial(promoted.never_build, image=image)
    if image.debian:
        versions = packages.versions(pins, packages.image_key(image.debian))
        return recipe.name(image, versions), partial(recipe.build, image=image, versions=versions)
    if image.build:
        bases = {base: digest_of(pins, base_key(image, base)) for base in image.build.bases}
        return docker_build.name(image, bases), partial(docker_build.build, image=image, pins=bases)
    pin = digest_of(pins, image_key(image))
    return container.name(image, pin), partial(container.build, image=image, pin=pin)


def _builder(fleet: Fleet, name: str, pins: Pins) -> tuple[str, Callable[[Path], None]]:
    common, release = _common(fleet, pins), fleet.firecracker
    builder: Callable[[Path], None]
    if name == common.firecracker:
        source = release.archive or releases.official_url(release.version)
        return f"Firecracker {release.version}", partial(
            firecracker.build, version=release.version, source=source, sha256=release.sha256
        )
    if name == common.guest:
        mirror, revision = fleet.guest.mirror, fleet.guest.revision
        versions = packages.versions(pins, packages.guest_key(fleet))
        builder = partial(guest.build, mirror=mirror, revision=revision, versions=versions)
        return "the guest's kernel and system drive", builder
    if name == common.scheduler:
        return "the scheduler", scheduler.build
    for stem, subject, requirements in (
        (common.libraries, "the scheduler's libraries", "requirements/host.txt"),
        (common.stores, "the stores' clients", "requirements/stores.txt"),
        (common.bucket, "the S3 client", "requirements/bucket.txt"),
    ):
        python = name.removeprefix(layout.libraries_artifact(stem, ""))
        if re.fullmatch(r"3\.\d+", python):
            builder = partial(scheduler.build_libraries, python=python, requirements=requirements)
            return f"{subject} for Python {python}", builder
    for key, repository in fleet.repositories.items():
        if (commit := digest_of(pins, key)) and git.artifact_name(key, commit) == name:
            builder = partial(prompts.build, repository=repository, commit=commit)
            return f"the prompts of {repository}", builder
    for image in fleet.images.values():
        its_name, builder = _image(image, pins)
        if its_name == name:
            return f"the image {image.name}", builder
    raise FleetspecError(
        f"{name}: its input files changed while this command ran; run the command again"
    )
