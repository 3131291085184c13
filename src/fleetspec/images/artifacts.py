"""The artifacts that a fleet needs: their names, and building one by name."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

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
    tools,
)
from fleetspec.images.pins import Pins, base_key, digest_of, image_key
from fleetspec.spec import Fleet, Image, git, releases
from fleetspec.spec.oci import Published

_SECTION = "artifacts"
_FROM_DEBIAN = tools.Needs(("mmdebstrap", "tar2sqfs"), is_native=True)


class Builder(NamedTuple):
    subject: str
    run: Callable[[Path], None]
    needs: tools.Needs = tools.Needs()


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
        builder = builder_of(fleet, name, pins or {})
        if obstacle := tools.obstacle(builder.needs):
            raise FleetspecError(f"cannot build {builder.subject}: {obstacle}")
        progress(f"Building {builder.subject}")
        builder.run(target)
        # This raises if an input changed during the build, so that the name fits the content.
        builder_of(fleet, name, pins or {})

    return cache.entry(_SECTION, f"{name}.tar", make)


def is_cached(name: str) -> bool:
    return (cache.root() / _SECTION / f"{name}.tar").exists()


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


def _needs(image: Image) -> tools.Needs:
    if image.is_promoted:
        return tools.Needs()
    if image.debian:
        return _FROM_DEBIAN
    fetchers = ("skopeo",) if isinstance(image.oci, Published) else ()
    return tools.Needs((*fetchers, "tar2sqfs"), is_native=bool(image.build))


def builder_of(fleet: Fleet, name: str, pins: Pins) -> Builder:
    common, release = _common(fleet, pins), fleet.firecracker
    builder: Callable[[Path], None]
    if name == common.firecracker:
        source = release.archive or releases.official_url(release.version)
        builder = partial(
            firecracker.build, version=release.version, source=source, sha256=release.sha256
        )
        return Builder(f"Firecracker {release.version}", builder)
    if name == common.guest:
        mirror, revision = fleet.guest.mirror, fleet.guest.revision
        versions = packages.versions(pins, packages.guest_key(fleet))
        builder = partial(guest.build, mirror=mirror, revision=revision, versions=versions)
        return Builder("the guest's kernel and system drive", builder, _FROM_DEBIAN)
    if name == common.scheduler:
        return Builder("the scheduler", scheduler.build)
    for stem, subject, requirements in (
        (common.libraries, "the scheduler's libraries", "requirements/host.txt"),
        (common.stores, "the stores' clients", "requirements/stores.txt"),
        (common.bucket, "the S3 client", "requirements/bucket.txt"),
    ):
        python = name.removeprefix(layout.libraries_artifact(stem, ""))
        if re.fullmatch(r"3\.\d+", python):
            builder = partial(scheduler.build_libraries, python=python, requirements=requirements)
            return Builder(f"{subject} for Python {python}", builder)
    for key, repository in fleet.repositories.items():
        if (commit := digest_of(pins, key)) and git.artifact_name(key, commit) == name:
            builder = partial(prompts.build, repository=repository, commit=commit)
            return Builder(f"the prompts of {repository}", builder)
    for image in fleet.images.values():
        its_name, builder = _image(image, pins)
        if its_name == name:
            return Builder(f"the image {image.name}", builder, _needs(image))
    raise FleetspecError(
        f"{name}: its input files changed while this command ran; run the command again"
    )
