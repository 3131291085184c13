"""Keeps in the bucket what a host has lost of the checkpoints that it still lists."""

import contextlib
from collections.abc import Set

import msgspec

from fleetspec.scheduler.backup import records
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import bundles, exports
from fleetspec.scheduler.migration.exports import Parcel
from fleetspec.scheduler.system.errors import OperationError

PARCEL_SECONDS = 600


def has_gaps(parcel: Parcel) -> bool:
    """Whether the host lacks a manifest or a file of one of its checkpoints."""
    files = set(parcel.files)
    return any(
        saved.info.id not in parcel.manifests or not files.issuperset(saved.artifacts)
        for saved in parcel.checkpoints
    )


async def stored_parcel(
    manager: InstanceManager, bucket: Bucket, instance_id: str, key: bytes
) -> Parcel | None:
    """The parcel that an instance's record names, or None if the bucket has no sound one."""
    found = await records.read(bucket, instance_id)
    name = records.contents_of(found[0], key).parcel if found else None
    place = records.objects_of(instance_id)
    if name and (stored := await bucket.get(f"{place}/{name}", PARCEL_SECONDS)):
        with contextlib.suppress(OperationError):
            return exports.unseal(stored.content, key, instance_id, manager)
    return None


async def completed(
    manager: InstanceManager, bucket: Bucket, parcel: Parcel, key: bytes, blobs: Set[str]
) -> Parcel:
    """Fills a parcel's gaps from the one that it replaces. `blobs` are those in the bucket."""
    if (earlier := await stored_parcel(manager, bucket, parcel.row.id, key)) is None:
        return parcel
    present = await bucket.list(records.objects_of(parcel.row.id))
    ids = {saved.info.id for saved in parcel.checkpoints}
    files = {file for saved in parcel.checkpoints for file in saved.artifacts}
    wanted = bundles.directories(parcel.row, parcel.checkpoints)
    # Templates and artifacts never change, so a copy that differs from the bucket's is damaged.
    sound = {
        path: bundle
        for path, bundle in earlier.bundles.items()
        if "/".join(path.split("/")[:2]) in wanted
        and bundles.sources(manager, {path: bundle}).keys() <= blobs
    }
    return msgspec.structs.replace(
        parcel,
        manifests={k: v for k, v in earlier.manifests.items() if k in ids} | parcel.manifests,
        files=tuple(sorted({*parcel.files, *(files & present)})),
        bundles=parcel.bundles | sound,
    )
