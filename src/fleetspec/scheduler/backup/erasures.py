"""The buckets that this host has backed up to, and what it has yet to erase in each.

`STORAGE/buckets/IDENTITY/` holds the bucket's address, and one file for each erasure. A bucket
that `backup` has stopped naming keeps its files, so the erasures are done if it is named again.
"""

import contextlib
import shutil
from collections.abc import Iterable
from pathlib import Path

from fleetspec.contract.host import fingerprint
from fleetspec.scheduler.backup import abandoned, records
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.migration import exports
from fleetspec.scheduler.state.rows import InstanceRow, instance_name
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError

_ADDRESS = "address"
# A file named by an instance's id holds its ownership epoch. One named by this prefix and a digest
# of its name holds its creation time: any earlier instance of that name was abandoned.
_NAMED = "named-"
_UNNAMED = "a bucket"


class Erasures:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager, self._root = manager, manager.storage.root / "buckets"
        self.origins: dict[str, abandoned.Origin] = {}  # of the records that have been read

    def remember(self, bucket: Bucket) -> None:
        """Record a bucket's address, before any backup is written to it."""
        path = self._root / bucket.identity / _ADDRESS
        if not (path.exists() and path.read_text() == bucket.address):
            self._write(bucket.identity, _ADDRESS, bucket.address)

    def migrate(self, identity: str) -> None:
        """Earlier releases kept a digest of their one bucket, and their erasures in `unerased/`."""
        if not (self._root / identity / _ADDRESS).exists():
            self._write(identity, _ADDRESS, _UNNAMED)
        for path in (self._manager.storage.root / "unerased").glob("*"):
            path.rename(self._root / identity / path.name)

    def add(self, row: InstanceRow, current: Bucket | None) -> None:
        """Queue an erasure in each bucket, for when the instance's row is gone. This blocks."""
        agents = () if row.forked_from else (row.agent, *row.former_agents)
        for identity in {*self._addresses(), *([current.identity] if current else [])}:
            self._write(identity, row.id, str(row.tenure))
            for agent in agents:
                name = _marker(instance_name(row.tenant, agent, row.key))
                self._write(identity, name, repr(row.created))

    async def finish(self, bucket: Bucket) -> None:
        manager, directory = self._manager, self._root / bucket.identity
        for path in directory.glob("*"):
            if exports.ID.fullmatch(path.name) and not manager.database.instance(path.name):
                await records.erase(bucket, path.name, int(path.read_bytes()))
                path.unlink()
        if markers := _read(directory.glob(f"{_NAMED}{'?' * 16}")):
            await abandoned.erase_earlier(
                manager, bucket, lambda name: markers.get(_marker(name), 0), self.origins
            )
            # A later erasure of the same name may have replaced a file meanwhile.
            for name, _ in markers.items() & _read(directory / name for name in markers).items():
                (directory / name).unlink()

    def unreached(self, current: Bucket | None) -> list[str]:
        return [
            f"any backup of it in {address}, which `backup` named earlier; delete the fleet's "
            f"objects there, then run `fleetspec host forget-bucket {identity}`"
            for identity, address in self._earlier(current).items()
        ]

    def forget(self, identity: str, current: Bucket | None) -> bool:
        """Returns whether this host remembered that bucket."""
        if current and identity == current.identity:
            message = f"{current.address} is in use; change `backup` and apply first"
            raise OperationError("conflict", message)
        is_known = identity in self._earlier(current)
        if is_known:
            shutil.rmtree(self._root / identity)
        return is_known

    def _earlier(self, current: Bucket | None) -> dict[str, str]:
        in_use = current.identity if current else None
        return {identity: at for identity, at in self._addresses().items() if identity != in_use}

    def _addresses(self) -> dict[str, str]:
        paths = sorted(self._root.glob(f"*/{_ADDRESS}"))
        return {path.parent.name: path.read_text() for path in paths}

    def _write(self, identity: str, name: str, content: str) -> None:
        directory = self._root / identity
        if not directory.exists():
            directory.mkdir(parents=True, exist_ok=True)
            files.sync(self._root)
        files.replace(directory / name, content.encode())


def _marker(name: str) -> str:
    return f"{_NAMED}{fingerprint(name)}"


def _read(paths: Iterable[Path]) -> dict[str, float]:
    times = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            times[path.name] = float(path.read_bytes())
    return times
