"""One instance's memory layers. They never change, and its snapshots share them."""

import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from fleetspec.contract.manifest import MemoryLayer
from fleetspec.scheduler.snapshots import digests, frames, memory
from fleetspec.scheduler.snapshots.keys import derive
from fleetspec.scheduler.snapshots.overlay import Overlay
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.files import Extent
from fleetspec.scheduler.system.storage import new_id

LAYERS = "layers"

Chain = tuple[MemoryLayer, ...]  # the oldest first


class LayerStore:
    """Its methods block."""

    def __init__(self, directory: Path, key: bytes) -> None:
        self._directory = directory
        self._key = key

    def file(self, name: str) -> memory.LayerFile:
        """Each layer has a key that depends on its name, so that no other opens in its place."""
        return memory.LayerFile(self._directory / name, derive(self._key, name))

    def seal(self, overlay: Overlay, extents: list[Extent], covers: int) -> MemoryLayer:
        target = self.file(name := f"{LAYERS}/{new_id()}")
        if not target.path.parent.exists():
            target.path.parent.mkdir()
            files.sync(self._directory)
        sealed = memory.seal(overlay, extents, target)
        files.sync(target.path.parent)
        return _describe(name, target.path, sealed, files.size_of(extents), covers)

    def merge(self, chain: Sequence[MemoryLayer], draft: Path) -> MemoryLayer:
        """Write one layer in place of several. It stays at `draft` until `adopt` moves it."""
        name = f"{LAYERS}/{new_id()}"
        sources = [self.file(layer.file) for layer in self.check(chain, since=0)]
        sealed, holds = memory.merge(sources, self.file(name)._replace(path=draft))
        return _describe(name, draft, sealed, holds, chain[-1].covers)

    def adopt(self, merged: MemoryLayer, draft: Path) -> MemoryLayer:
        path = draft.replace(self._directory / merged.file)
        files.sync(path.parent)
        return replace(merged, stamp=files.stamp(path))

    def check(self, chain: Sequence[MemoryLayer], *, since: float) -> Chain:
        """Hash each layer, unless it was found sound since that time and is untouched."""

        def checked(layer: MemoryLayer) -> MemoryLayer:
            path = self._directory / layer.file
            stamp = files.stamp(path) if path.exists() else ""
            if stamp == layer.stamp and layer.checked >= since:
                return layer
            digests.require(path, layer.sha256)
            return replace(layer, stamp=stamp, checked=time.time())

        return tuple(map(checked, chain))


def _describe(name: str, path: Path, sealed: frames.Sealed, holds: int, covers: int) -> MemoryLayer:
    return MemoryLayer(
        file=name,
        sha256=sealed.sha256,
        size=sealed.size,
        holds=holds,
        covers=covers,
        stamp=files.stamp(path),
        checked=time.time(),
    )
