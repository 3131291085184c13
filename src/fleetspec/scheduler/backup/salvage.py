"""Keeps in the bucket the files of checkpoints that a host lists, but has lost or left there."""

import contextlib
from collections.abc import Set

import msgspec

from fleetspec.scheduler.backup import records
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import bundles, exports
from fleetspec.scheduler.migration.exports import Export
from fleetspec.scheduler.system.errors import OperationError

EXPORT_SECONDS = 600
NO_COPY = "this bucket lacks its files; put them back, or have `backup` name the earlier bucket"


def has_gaps(export: Export) -> bool:
    """Whether the host lacks a manifest or a file of one of its checkpoints."""
    files = set(export.files)
    return any(
        saved.info.id not in export.manifests or not files.issuperset(saved.artifacts)
        for saved in export.checkpoints
    )


def lacks_head(export: Export) -> bool:
    head = (saved for saved in export.checkpoints if saved.info.id == export.head)
    return not any(set(export.files).issuperset(saved.artifacts) for saved in head)


async def stored_export(
    manager: InstanceManager, bucket: Bucket, instance_id: str, key: bytes
) -> Export | None:
    """Return the export that an instance's record names, or None if it is missing or damaged."""
    found = await records.read(bucket, instance_id)
    name = records.contents_of(found[0], key).export if found else None
    prefix = records.objects_of(instance_id)
    if name and (stored := await bucket.get(f"{prefix}/{name}", EXPORT_SECONDS)):
        with contextlib.suppress(OperationError):
            return exports.unseal(stored.content, key, instance_id, manager)
    return None


async def completed(
    manager: InstanceManager, bucket: Bucket, export: Export, key: bytes, blobs: Set[str]
) -> Export:
    """Fills an export's gaps from the one that it replaces. `blobs` are those in the bucket."""
    if (earlier := await stored_export(manager, bucket, export.row.id, key)) is None:
        return export
    present = await bucket.list(records.objects_of(export.row.id))
    ids = {saved.info.id for saved in export.checkpoints}
    files = {file for saved in export.checkpoints for file in saved.artifacts}
    wanted = bundles.directories(export.row, export.checkpoints)
    # Templates and artifacts never change, so a copy that differs from the bucket's is damaged.
    sound = {
        path: bundle
        for path, bundle in earlier.bundles.items()
        if "/".join(path.split("/")[:2]) in wanted
        and bundles.sources(manager, {path: bundle}).keys() <= blobs
    }
    return msgspec.structs.replace(
        export,
        manifests={k: v for k, v in earlier.manifests.items() if k in ids} | export.manifests,
        files=tuple(sorted({*export.files, *(files & present)})),
        bundles=export.bundles | sound,
    )
