"""Captures an instance's stores for a checkpoint, at a point fixed while the VM is paused."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from fleetspec.contract.groups import GroupConfig, Layers, Pins, StoreConfig, StoreVersion
from fleetspec.contract.host import fingerprint
from fleetspec.contract.manifest import Manifest
from fleetspec.contract.wording import counted
from fleetspec.scheduler.groups import store_inventory
from fleetspec.scheduler.lifecycle.hooks import Description, StoreCapture
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.snapshots import digests, frames
from fleetspec.scheduler.snapshots.vault import NO_PAYLOADS, Payloads, Vault, artifact
from fleetspec.scheduler.state.rows import GroupState
from fleetspec.scheduler.stores import locations, naming
from fleetspec.scheduler.stores.client import Capture
from fleetspec.scheduler.stores.records import Captured, StoreError
from fleetspec.scheduler.system import failpoints, files
from fleetspec.scheduler.system.errors import OperationError

_UNQUIESCED = "it has no `quiesce` hook or callback"


class GroupCapture(StoreCapture):
    """One checkpoint's capture of the stores. It does nothing for an agent without a group."""

    def __init__(
        self, manager: InstanceManager, instance: Instance, *, lenient: bool, partial: bool
    ) -> None:
        self._manager, self._instance = manager, instance
        self._lenient, self._partial = lenient, partial
        agent = instance.declared
        self._group = agent.config.group if agent else None
        self._stores = locations.stores(agent, instance.row) if agent else []
        self._captured = self._stores
        self._capture: Capture | None = None
        self._notes: list[str] = []  # why it is not application-consistent
        self.is_abrupt = self._group is not None and self._group.consistency == "crash"

    def leave_out(self) -> None:
        self._captured, self._lenient = [], True

    @contextlib.asynccontextmanager
    async def connected(self, directory: Path) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            if self._captured:
                with self._unless_partial():
                    await store_inventory.record(self._manager, self._instance.row, self._stores)
                    capture = self._manager.stores.capture(self._captured, directory)
                    self._capture = await stack.enter_async_context(capture)
            yield

    def require_quiet(self, described: Description) -> None:
        if self._group and not (self.is_abrupt or self._lenient):
            failed = described["consistency"] != "application"
            if causes := [described["note"] or _UNQUIESCED] * failed + self._notes:
                then = "" if self._instance.vm else " (as it stopped; wake it first)"
                raise OperationError(
                    "failed",
                    f"{self._instance.row.name} was not quiesced, so no checkpoint was taken: "
                    f"{'; '.join(causes)}{then}. Fix that, or set `consistency: crash`",
                )

    async def fix(self) -> None:
        if self._capture:
            with self._unless_partial():
                self._notes += await self._capture.fix(settle=0 if self.is_abrupt else 1)
            failpoints.reach("stores.fixed")

    async def seal(self, snapshot: str, described: Description) -> tuple[Payloads, Description]:
        """Return the sealed files, and `described` with the group's fields of the manifest."""
        if self._group is None:
            return NO_PAYLOADS, described
        self.require_quiet(described)
        captured: dict[str, Captured] = {}
        if self._capture:
            with self._unless_partial():
                captured = await self._capture.copy()
        state, vault = self._instance.row.group or GroupState(), self._instance.vault()
        payloads = await asyncio.to_thread(_seal, vault, snapshot, captured, state.pins)
        versions = self._versions(self._group, captured, state.pins)
        added: Description = {"group": Layers(stores=versions, pins=state.pins, epoch=state.epoch)}
        if self._notes or self.is_abrupt:
            note = "; ".join(filter(None, [described["note"], *self._notes]))
            added |= {"consistency": "crash", "note": note or None}
        return payloads, described | added

    @contextlib.contextmanager
    def _unless_partial(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            if not self._partial:
                raise
            self._capture = None
            self._notes.append(f"without its stores: {error}")

    def _versions(
        self, group: GroupConfig, captured: dict[str, Captured], pins: Pins
    ) -> dict[str, StoreVersion]:
        shared = {store.name for store in self._stores if naming.is_shared(store)}
        taken_from = locations.described(s for s in self._stores if s.name in captured)

        def version(store: StoreConfig) -> StoreVersion:
            if found := captured.get(store.name):
                place = taken_from[store.name]
                return StoreVersion(
                    type=store.type,
                    version=found.version,
                    fingerprint=found.fingerprint,
                    stray=None if pins.places.get(store.name, place) == place else place,
                )
            text = "inside the VM" if store.type == "vm" else "not captured"
            if store.name in shared:
                text = "shared, so never rolled back"
            elif prompts := pins.prompts.get(store.name):
                text = f"commit {prompts.commit}"
            elif (tools := pins.tools.get(store.name)) is not None:
                text = f"{counted(len(tools), 'tool')}, {fingerprint(tools)}"
            return StoreVersion(type=store.type, version=text)

        return {store.name: version(store) for store in group.stores}


def tools_file(tools: dict[str, str]) -> str:
    """Name the instance's file with the sealed tool schemas of a pin. Checkpoints share it."""
    return f"tools-{fingerprint(tools)}"


def unseal(vault: Vault, manifest: Manifest, directory: Path) -> dict[str, Path]:
    """Write each store's contents from a verified checkpoint to a file. This blocks."""
    paths = {}
    for name in manifest.group.captured if manifest.group else ():
        paths[name] = directory / f"{manifest.id}-{name}"
        with paths[name].open("wb") as file:
            file.writelines(frames.unseal(vault.path(manifest.id, _file(name)), vault.key))
    return paths


def _file(store: str) -> str:
    return f"store-{store}"


def _seal(vault: Vault, snapshot: str, captured: dict[str, Captured], pins: Pins) -> Payloads:
    vault.path(snapshot).mkdir(exist_ok=True)
    payloads = NO_PAYLOADS
    for name, capture in captured.items():
        with open(capture.path, "rb") as file:
            pieces = iter(functools.partial(file.read, files.CHUNK), b"")
            sealed = frames.seal(vault.path(snapshot, _file(name)), vault.key, pieces)
        payloads += Payloads({artifact(snapshot, _file(name)): sealed.sha256}, sealed.size)
    for name in map(tools_file, pins.tools.values()):
        if (vault.directory / name).exists():
            payloads += Payloads({name: digests.of_file(vault.directory / name)}, 0)
    return payloads
