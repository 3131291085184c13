"""Copies the templates and artifacts that an instance's snapshots need. All of this blocks.

Two builds of an artifact share a name but may differ in their bytes, so an imported template keeps
its own copy of each artifact that differs here. No host program is ever imported.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from fleetspec.contract.record import Record
from fleetspec.scheduler.lifecycle import templates
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.snapshots import blobs
from fleetspec.scheduler.state.rows import CheckpointRow, InstanceRow
from fleetspec.scheduler.system import files

_ARTIFACT = r"artifacts/(guest|image|prompts)-[\w-]+"
_DIRECTORY = re.compile(rf"templates/[0-9a-f-]+(/{_ARTIFACT})?|{_ARTIFACT}", re.ASCII)
_MEMBER = re.compile(r"\w[\w.-]*", re.ASCII)


class Bundle(Record, frozen=True, kw_only=True):
    """One directory, which is named by its path under the storage directory."""

    digests: dict[str, str]


def directories(row: InstanceRow, saved: Iterable[CheckpointRow]) -> set[str]:
    """Return the artifacts and templates that an instance needs, as paths in the storage."""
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
    paths = []
    for where in directories(row, saved):
        if where.startswith("artifacts/"):
            paths.append(where)
        elif (manager.storage.root / where / templates.RECORD).exists():
            template = templates.read(manager.storage.root / where)
            paths += (where, *(f"{where}/artifacts/{a}" for a in (template.guest, template.image)))
    found = {where: _as_here(manager, where) for where in sorted(paths)}
    return {where: bundle for where, bundle in found.items() if bundle.digests}


def are_confined(bundles: Mapping[str, Bundle]) -> bool:
    names = (name for bundle in bundles.values() for name in bundle.digests)
    return all(map(_DIRECTORY.fullmatch, bundles)) and all(map(_MEMBER.fullmatch, names))


def sources(manager: InstanceManager, bundles: Mapping[str, Bundle]) -> dict[str, tuple[Path, str]]:
    """Return each file and its digest, by the name of its blob."""
    return {
        blobs.name(digest): (_directory(manager, where) / name, digest)
        for where, bundle in bundles.items()
        for name, digest in bundle.digests.items()
    }


def missing(manager: InstanceManager, bundles: Mapping[str, Bundle]) -> list[str]:
    """Return the names of the blobs that `install` needs."""
    return sorted(sources(manager, _lacking(manager, bundles)))


def install(
    manager: InstanceManager, bundles: Mapping[str, Bundle], sealed: Path, scratch: Path
) -> None:
    """Install the bundles that this host lacks from the blobs in the directory `sealed`."""
    for where, bundle in _lacking(manager, bundles).items():
        staged, target = scratch / "bundle", manager.storage.root / where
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
    def is_here(where: str) -> bool:
        if where.count("/") == 1:
            return (manager.storage.root / where).exists()
        return (manager.storage.root / where).exists() or _as_here(manager, where) == bundles[where]

    return {where: bundles[where] for where in sorted(bundles) if not is_here(where)}


def _as_here(manager: InstanceManager, where: str) -> Bundle:
    # Of its artifacts, a template needs only the drives: the kernel is in its memory.
    pattern = "*.squashfs" if where.count("/") > 1 else "[!.]*"
    paths = (path for path in _directory(manager, where).glob(pattern) if path.is_file())
    return Bundle(digests={path.name: manager.digests.of(path) for path in paths})


def _directory(manager: InstanceManager, where: str) -> Path:
    match where.split("/"):
        case [_, template, _, artifact]:
            return manager.storage.artifact_for(template, artifact)
    return manager.storage.root / where
