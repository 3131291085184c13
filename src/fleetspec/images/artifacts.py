"""The artifacts that a fleet needs: their names, and building one by name."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.host import Artifacts
from fleetspec.errors import FleetspecError
from fleetspec.images import (
    agent,
    cache,
    container,
    firecracker,
    guest,
    packages,
    prompts,
    scheduler,
)
from fleetspec.images.pins import Pins, digest_of, image_key
from fleetspec.spec import Fleet, Image, git, releases


def artifact_names(fleet: Fleet, pins: Pins | None = None) -> tuple[Artifacts, dict[str, str]]:
    """Every host's artifacts; and each image's by its name, and each repository's by its key.

    This hashes inputs, and builds nothing.
    """
    pins = pins or {}
    names = {name: _image(each, pins)[0] for name, each in fleet.images.items()}
    names |= {key: git.artifact_name(key, digest_of(pins, key)) for key in fleet.repositories}
    return _common(fleet, pins), names


def build(
    fleet: Fleet, name: str, progress: cache.Progress | None = None, pins: Pins | None = None
) -> Path:
    """The tar of an artifact's directory, built unless it is in the cache."""

    def make(target: Path) -> None:
        subject, builder = _builder(fleet, name, pins or {})
        if progress:
            progress(f"Building {subject}")
        builder(target)
        # Raises if an input was edited meanwhile, which would leave this name on other content.
        _builder(fleet, name, pins or {})

    return cache.entry("artifacts", f"{name}.tar", make)


def _guest_versions(fleet: Fleet, pins: Pins) -> dict[str, str]:
    return packages.versions(pins, packages.guest_key(fleet))


def _common(fleet: Fleet, pins: Pins) -> Artifacts:
    return Artifacts(
        firecracker=firecracker.name(fleet.firecracker.version, fleet.firecracker.sha256),
        guest=guest.name(fleet.guest.revision, _guest_versions(fleet, pins)),
        scheduler=scheduler.name(),
        libraries=scheduler.libraries_name(),
        stores=scheduler.clients_name("stores"),
        bucket=scheduler.clients_name("bucket"),
    )


def _image(image: Image, pins: Pins) -> tuple[str, Callable[[Path], None]]:
    if image.debian:
        versions = packages.versions(pins, packages.image_key(image.debian))
        return agent.name(image, versions), partial(agent.build, image=image, versions=versions)
    pin = digest_of(pins, image_key(image))
    return container.name(image, pin), partial(container.build, image=image, pin=pin)


def _builder(fleet: Fleet, name: str, pins: Pins) -> tuple[str, Callable[[Path], None]]:
    common, release = _common(fleet, pins), fleet.firecracker
    if name == common.firecracker:
        source = release.archive or releases.official_url(release.version)
        return f"Firecracker {release.version}", partial(
            firecracker.build, version=release.version, source=source, sha256=release.sha256
        )
    if name == common.guest:
        return "the guest's kernel and system drive", partial(
            guest.build,
            mirror=fleet.guest.mirror,
            revision=fleet.guest.revision,
            versions=_guest_versions(fleet, pins),
        )
    if name == common.scheduler:
        return "the scheduler", scheduler.build
    python = name.removeprefix(layout.libraries_artifact(common.libraries, ""))
    if re.fullmatch(r"3\.\d+", python):
        return f"the scheduler's libraries for Python {python}", partial(
            scheduler.build_libraries, python=python
        )
    clients = re.fullmatch(r"((stores|bucket)-\w+)-py(3\.\d+)", name)
    if clients and clients[1] in (common.stores, common.bucket):
        subject = "the stores' clients" if clients[2] == "stores" else "the S3 client"
        return f"{subject} for Python {clients[3]}", partial(
            scheduler.build_libraries,
            python=clients[3],
            requirements=f"requirements/{clients[2]}.txt",
        )
    for key, repository in fleet.repositories.items():
        if (commit := digest_of(pins, key)) and git.artifact_name(key, commit) == name:
            return f"the prompts of {repository}", partial(
                prompts.build, repository=repository, commit=commit
            )
    for image in fleet.images.values():
        its_name, builder = _image(image, pins)
        if its_name == name:
            return f"the image {image.name}", builder
    raise FleetspecError(
        f"{name}: its input files changed while this command ran; run the command again"
    )
