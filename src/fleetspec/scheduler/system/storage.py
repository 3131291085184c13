"""The storage directory: its layout, its scratch space and its trash."""

import asyncio
import contextlib
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.scheduler.system import files

log = logging.getLogger(__name__)


def new_id() -> str:
    return os.urandom(layout.INSTANCE_ID_LENGTH // 2).hex()


class Storage:
    def __init__(self, path: str) -> None:
        self.root = Path(path)
        self.database = self.root / "state.db"
        self.ledger = self.root / "ledger.db"
        self.meter = self.root / "meter.db"
        self.artifacts = Path(layout.artifacts_dir(path))
        self.templates = self.root / "templates"
        self.instances = self.root / "instances"
        self.store_inventory = self.root / "stores"
        self.refresh_tokens = self.root / "refresh-tokens"
        self.arriving = self.root / "arriving"
        self.departed = self.root / "departed"
        self.superseded = self.root / "superseded"
        self.jail_base = self.root / "jails"
        self.jails = self.jail_base / layout.FIRECRACKER
        self._scratch = self.root / "scratch"
        self._trash = self.root / "trash"
        self._has_trash = asyncio.Event()
        for directory in (self.templates, self.instances, self.jails, self._scratch, self._trash):
            directory.mkdir(parents=True, exist_ok=True)
        for leftover in self._scratch.iterdir():
            self.discard(leftover)
        self._has_trash.set()
        self.reflinks, self.exact_holes = files.probe_file_system(self._scratch)

    def artifact_for(self, template: str, name: str) -> Path:
        """Return an artifact's path. A template from another host may have brought its own copy."""
        own = self.templates / template / "artifacts" / name
        return own if template and own.is_dir() else self.artifacts / name

    def store_clients(self, wanted: str) -> list[Path]:
        """Find the stores' client libraries, or any if none is named, to finish an erasure."""
        pattern = layout.libraries_artifact(wanted or "stores-*", "{}.{}".format(*sys.version_info))
        return sorted(self.artifacts.glob(pattern))[:1]

    def scratch(self) -> Path:
        """Make a directory, which the next start of the scheduler removes if nobody else has."""
        directory = self._scratch / new_id()
        directory.mkdir()
        return directory

    def scratch_file(self, name: str) -> Path:
        return self._scratch / name

    @contextlib.contextmanager
    def temporary_directory(self) -> Iterator[Path]:
        """Yield a scratch directory, and discard it afterwards."""
        directory = self.scratch()
        try:
            yield directory
        finally:
            self.discard(directory)

    def free_and_total(self) -> tuple[int, int]:
        usage = shutil.disk_usage(self.root)
        return usage.free, usage.total

    def discard(self, path: Path) -> None:
        """Move a path to the trash. It never raises, since a later collection tries again."""
        try:
            path.rename(self._trash / new_id())
        except FileNotFoundError:
            return
        except OSError as error:
            log.warning("cannot discard %s: %s", path, error.strerror)
            if not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)  # a full disk can refuse even a rename
        self._has_trash.set()

    async def empty_trash_forever(self) -> None:
        """Freeing a large file can take long, so another process does it, at low priority."""
        while True:
            await self._has_trash.wait()
            await asyncio.sleep(2)
            self._has_trash.clear()
            find = ("find", str(self._trash), "-xdev", "-mindepth", "1", "-delete")
            await (await asyncio.create_subprocess_exec("nice", *find)).wait()
