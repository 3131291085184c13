"""The templates and artifacts that an instance's snapshots need. All of this blocks.

Two builds of an artifact have one name but may differ in their bytes, so a template that comes
from elsewhere keeps its own copy of any that differs here. No program is ever taken from elsewhere.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from fleetspec.contract.host import Record
from fleetspec.scheduler.lifecycle import templates
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.snapshots import blobs
from fleetspec.scheduler.state.rows import CheckpointRow, InstanceRow
from fleetspec.scheduler.system import files

_ARTIFACT = r"artifacts/(guest|image|prompts)-[\w-]+"
_PLACE = re.compile(rf"templates/[0-9a-f-]+(/{_ARTIFACT})?|{_ARTIFACT}", re.ASCII)
_MEMBER = re.compile(r"\w[\w.-]*", re.ASCII)


class Bundle(Record, frozen=True, kw_only=True):
    """One directory, which is named by its path under the storage directory."""

    digests: dict[str, str]


def directories(row: InstanceRow, saved: Iterable[CheckpointRow]) -> set[str]:
    """The artifacts and templates that an instance needs, by path under the storage directory."""
    loose = {*(row.group.pins.artifacts if row.group else ()), row.boot and row.boot.image}
    used = {row.template}
    for checkpoint in saved:
        loose.update(checkpoint.prompts)
        used.add(checkpoint.template)
    artifacts = {f"artifacts/{name}" for name in filter(None, loose)}
    return artifacts | {f"templates/{name}" for name in filter(None, used)}


def describe(
    manager: InstanceManager, row: InstanceRow, saved: Iterable[CheckpointRow]
) -> dict[str, Bundle]:
    places = []
    for place in directories(row, saved):
        if place.startswith("artifacts/"):
            places.append(place)
        elif (manager.storage.root / place / templates.RECORD).exists():
            template = templates.read(manager.storage.root / place)
            places += (place, *(f"{place}/artifacts/{a}" for a in (template.guest, template.image)))
    found = {place: _as_here(manager, place) for place in sorted(places)}
    return {place: bundle for place, bundle in found.items() if bundle.digests}


def are_confined(bundles: Mapping[str, Bundle]) -> bool:
    names = (name for bundle in bundles.values() for name in bundle.digests)
    return all(map(_PLACE.fullmatch, bundles)) and all(map(_MEMBER.fullmatch, names))


def sources(manager: InstanceManager, bundles: Mapping[str, Bundle]) -> dict[str, tuple[Path, str]]:
    """Each file and its digest, by the name of its blob."""
    return {
        blobs.name(digest): (_directory(manager, place) / name, digest)
        for place, bundle in bundles.items()
        for name, digest in bundle.digests.items()
    }


def missing(manager: InstanceManager, bundles: Mapping[str, Bundle]) -> list[str]:
    """The names of the blobs that `install` needs."""
    return sorted(sources(manager, _lacking(manager, bundles)))


def install(
    manager: InstanceManager, bundles: Mapping[str, Bundle], sealed: Path, scratch: Path
) -> None:
    """`sealed` is a directory of blobs."""
    for place, bundle in _lacking(manager, bundles).items():
        staged, target = scratch / "bundle", manager.storage.root / place
        staged.mkdir()
        for name, digest in bundle.digests.items():
            plain = scratch / blobs.name(digest)
            if not plain.exists():
                blobs.unseal(sealed / plain.name, digest, plain)
            files.clone(plain, staged / name)
            (staged / name).chmod(0o444)
            files.sync(staged / name)
        if target.parent == manager.storage.templates:
            (staged / templates.FOREIGN).touch()
            (staged / "artifacts").mkdir()
        files.sync(staged)
        target.parent.mkdir(exist_ok=True)
        staged.rename(target)
        files.sync(target.parent)


def _lacking(manager: InstanceManager, bundles: Mapping[str, Bundle]) -> dict[str, Bundle]:
    def is_here(place: str) -> bool:
        if place.count("/") == 1:
            return (manager.storage.root / place).exists()
        return (manager.storage.root / place).exists() or _as_here(manager, place) == bundles[place]

    return {place: bundles[place] for place in sorted(bundles) if not is_here(place)}


def _as_here(manager: InstanceManager, place: str) -> Bundle:
    # Of its artifacts, a template needs only the drives: the kernel is in its memory.
    pattern = "*.squashfs" if place.count("/") > 1 else "[!.]*"
    paths = (path for path in _directory(manager, place).glob(pattern) if path.is_file())
    return Bundle(digests={path.name: manager.digests.of(path) for path in paths})


def _directory(manager: InstanceManager, place: str) -> Path:
    match place.split("/"):
        case [_, template, _, artifact]:
            return manager.storage.artifact_for(template, artifact)
    return manager.storage.root / place
