"""Compares two checkpoints layer by layer, without contacting a live store."""

import asyncio
import contextlib
import hashlib
import io
import tarfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import msgspec

from fleetspec.contract.control import MAX_DIFF_LINES, Compare, Diff, LayerDiff
from fleetspec.contract.groups import Layers, Pins, Prompts
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.groups import credentials, store_capture
from fleetspec.scheduler.inspection import file_listing
from fleetspec.scheduler.lifecycle import checkpoints
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.snapshots import frames
from fleetspec.scheduler.stores import mcp
from fleetspec.scheduler.stores.records import Difference, Store
from fleetspec.scheduler.system.errors import OperationError, harmless

_SAME = "no change"
_NO_GROUP = Layers(stores={}, pins=Pins(), epoch=0)


async def compare(manager: InstanceManager, instance: Instance, request: Compare) -> Diff:
    """Compare two checkpoints. The instance is locked only while they are unsealed."""
    if not 1 <= request.limit <= MAX_DIFF_LINES:
        raise OperationError("invalid", f"--limit must be from 1 to {MAX_DIFF_LINES}")
    old = checkpoints.find(manager, instance, request.old).info
    new = checkpoints.find(manager, instance, request.new).info
    async with manager.audit.operation(instance, "diff") as entry:
        entry.detail = f"{old.id} {new.id}"
        by_id = msgspec.structs.replace(request, old=old.id, new=new.id)
        async with _unsealed(manager, instance, by_id) as job:
            found = [await job.layer(name) for name in job.names]
    return Diff(old=old, new=new, layers=tuple(found))


async def changed_paths(
    manager: InstanceManager, instance: Instance, old: str, new: str
) -> dict[str, str]:
    """Describe each path that differs, in its newest form. This locks as `compare` does."""
    request = Compare(instance=instance.row.name, old=old, new=new, layers=("files",))
    async with _unsealed(manager, instance, request) as job:
        then, now = await job.listings()
    return {path: text for path, text in (then | now).items() if then.get(path) != now.get(path)}


@contextlib.asynccontextmanager
async def _unsealed(
    manager: InstanceManager, instance: Instance, request: Compare
) -> AsyncIterator["_Comparison"]:
    manager.require_space("a diff", manager.reserve() // 2)
    with manager.storage.temporary_directory() as scratch:
        async with manager.lock_to_save(instance):
            job = _Comparison(manager, instance, scratch, request)
            await asyncio.to_thread(job.unseal)
        yield job


class _Comparison:
    def __init__(
        self, manager: InstanceManager, instance: Instance, scratch: Path, request: Compare
    ) -> None:
        vault = instance.vault()
        pair = (vault.read_manifest(request.old), vault.read_manifest(request.new))
        self._manager, self._instance, self._pair = manager, instance, pair
        self._scratch, self._limit = scratch, request.limit
        self._old, self._new = (manifest.group or _NO_GROUP for manifest in pair)
        self._captures: list[dict[str, Path]] = []
        known = ["vm", "files", *(self._old.stores | self._new.stores)]
        known += ["models"] * any(manifest.group for manifest in pair)
        if unknown := [name for name in request.layers if name not in known]:
            message = f"there is no layer {unknown[0][:80]!r}; these have {', '.join(known)}"
            raise OperationError("invalid", message)
        self.names = [name for name in known if name in (request.layers or known)]
        self._needs_disks = "files" in self.names and pair[0].disk.digest != pair[1].disk.digest

    def unseal(self) -> None:
        vault = self._instance.vault()
        for manifest in self._pair:
            vault.check_payloads(manifest)
            self._captures.append(store_capture.unseal(vault, manifest, self._scratch))
            if self._needs_disks:
                vault.unseal_disk(manifest, self._scratch / manifest.id)

    async def layer(self, name: str) -> LayerDiff:
        if name == "vm":
            return self._between(name, "settings", *map(_settings, self._pair))
        if name == "models":
            return self._between(name, "pins", _models(self._old.pins), _models(self._new.pins))
        if name == "files":
            return self._between(name, "paths", *await self.listings())
        return await self._store(name)

    async def listings(self) -> list[dict[str, str]]:
        found = [
            await file_listing.files_on(self._manager, self._instance, m, self._scratch / m.id)
            for m in (self._pair if self._needs_disks else ())
        ]
        return found or [{}, {}]

    async def _store(self, name: str) -> LayerDiff:
        old, new = self._old.stores.get(name), self._new.stores.get(name)
        then, now = self._old.pins, self._new.pins
        if old and new and old.type == new.type:
            if old.fingerprint is not None and old.fingerprint == new.fingerprint:
                return LayerDiff(name=name, summary=_SAME)
            if all(name in captures for captures in self._captures):
                fields = {"name": name, "type": old.type, "tenant": "", "instance": ""}
                before, after = (captures[name] for captures in self._captures)
                store = msgspec.convert(fields, Store)
                found = await self._manager.stores.diff(store, before, after, limit=self._limit)
                return self._summarised(name, found)
            if name in then.prompts and name in now.prompts:
                return await self._prompts(name, then.prompts[name], now.prompts[name])
            if name in then.tools and name in now.tools:
                earlier, later = self._tools(then.tools[name]), self._tools(now.tools[name])
                return self._summarised(name, mcp.diff(earlier, later, self._limit))
        was, became = (store.version if store else "not in the group" for store in (old, new))
        return LayerDiff(name=name, summary=was if was == became else f"{was} -> {became}")

    async def _prompts(self, name: str, old: Prompts, new: Prompts) -> LayerDiff:
        if old.commit == new.commit:
            return LayerDiff(name=name, summary=_SAME)
        listings = [await asyncio.to_thread(_files_of, self._manager, each) for each in (old, new)]
        found = self._between(name, "files", *listings)
        summary = f"commit {old.commit[:12]} -> {new.commit[:12]}; {found.summary}"
        return msgspec.structs.replace(found, summary=summary)

    def _tools(self, digests: dict[str, str]) -> mcp.Tools:
        vault = self._instance.vault()
        sealed = frames.unseal(vault.directory / store_capture.tools_file(digests), vault.key)
        return msgspec.json.decode(b"".join(sealed), type=mcp.Tools)

    def _summarised(self, name: str, found: Difference) -> LayerDiff:
        lines, heads = found.lines(), len(found.tallies)
        changes = lines[heads : heads + len(found.changes)]
        return LayerDiff(
            name=name,
            summary="; ".join(lines[:heads]) or _SAME,
            changes=tuple(changes[: self._limit]),
            more=found.omitted + len(changes[self._limit :]),
        )

    def _between(
        self, name: str, subject: str, old: Mapping[str, str], new: Mapping[str, str]
    ) -> LayerDiff:
        lines = []
        for key in sorted(old.keys() | new.keys()):
            if key not in old:
                lines.append(f"+ {key}: {new[key]}")
            elif key not in new:
                lines.append(f"- {key}")
            elif old[key] != new[key]:
                lines.append(f"~ {key}: {old[key]} -> {new[key]}")
        added, removed, changed = (sum(line[0] == sign for line in lines) for sign in "+-~")
        counts = f"{subject}: {added} added, {removed} removed, {changed} changed"
        return LayerDiff(
            name=name,
            summary=counts if lines else _SAME,
            changes=tuple(map(harmless, lines[: self._limit])),
            more=len(lines[self._limit :]),
        )


def _settings(manifest: Manifest) -> dict[str, str]:
    settings = msgspec.structs.asdict(manifest.boot)
    env = {f"env {name}": value for name, value in settings.pop("env").items()}
    return {key: str(value) for key, value in settings.items()} | env


def _models(pins: Pins) -> dict[str, str]:
    named = {"chat": pins.chat, "embedding": pins.embedding}
    return {name: str(pin) for name, pin in named.items() if pin}


def _files_of(manager: InstanceManager, prompts: Prompts) -> dict[str, str]:
    found = {}
    with tarfile.open(fileobj=io.BytesIO(credentials.read_prompts(manager, prompts))) as archive:
        for member in archive:
            if member.issym():
                found[member.name] = f"link to {member.linkname}"
            elif member.isfile() and (file := archive.extractfile(member)):
                digest = hashlib.sha256(file.read()).hexdigest()[:16]
                found[member.name] = f"{member.size} bytes, sha256 {digest}"
    return found
