"""Writes the files that record a checkpoint's pin, so that a rebuilt index has it too."""

from pathlib import Path

from msgspec.structs import replace

from fleetspec.contract.control import SnapshotInfo
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.state.rows import CheckpointRow
from fleetspec.scheduler.system import files

_PINNED = "pinned"
_UNPINNED = "unpinned"


def write(directory: Path, info: SnapshotInfo) -> None:
    """Make the marker files in a checkpoint's directory agree with `info`. It blocks."""
    for name, wanted in ((_PINNED, info.pinned), (_UNPINNED, info.unpinned)):
        if wanted:
            files.replace(directory / name, b"")
        else:
            (directory / name).unlink(missing_ok=True)


def indexed(directory: Path, manifest: Manifest) -> CheckpointRow:
    """Return the index row of the checkpoint in `directory`."""
    row = CheckpointRow.of(manifest)
    pinned, unpinned = ((directory / name).exists() for name in (_PINNED, _UNPINNED))
    return replace(row, info=replace(row.info, pinned=pinned, unpinned=unpinned))
