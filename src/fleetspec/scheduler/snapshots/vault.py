"""One instance's saved files, and the checks that they must pass before use."""

import functools
import hmac
import math
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fleetspec.contract.manifest import FORMAT, Disk, Manifest, Signed
from fleetspec.scheduler.snapshots import digests, disk, frames, memory
from fleetspec.scheduler.snapshots.keys import Keyring
from fleetspec.scheduler.snapshots.layers import Chain, LayerStore
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError

KEY = "key"
SNAPSHOTS = "snapshots"
PACKS = "packs"
MANIFEST = "manifest.json"
MEMORY = "memory"  # the one layer of a manifest in format 1
VMSTATE = "vmstate"
DISK_INDEX = "disk-index"


@dataclass(frozen=True)
class Payloads:
    """Files for a manifest to list, and the bytes that storing them took, apart from layers."""

    artifacts: dict[str, str]
    stored_bytes: int
    memory: Chain = ()

    def __add__(self, other: "Payloads") -> "Payloads":
        stored = self.stored_bytes + other.stored_bytes
        return Payloads(self.artifacts | other.artifacts, stored, self.memory + other.memory)


NO_PAYLOADS = Payloads({}, 0)


def artifact(snapshot: str, name: str) -> str:
    return f"{SNAPSHOTS}/{snapshot}/{name}"


def peek(directory: Path, snapshot: str) -> Manifest:
    """Read a manifest without its key: good for an index, never for a restore."""
    path = directory / artifact(snapshot, MANIFEST)
    signed = msgspec.json.decode(path.read_bytes(), type=Signed)
    return msgspec.json.decode(signed.manifest, type=Manifest)


class Vault:
    def __init__(self, directory: Path, fleet: str, tenant: str, keyring: Keyring) -> None:
        self.directory = directory
        self._instance = directory.name
        self._fleet = fleet
        self._tenant = tenant
        self._keyring = keyring

    @functools.cached_property
    def key(self) -> bytes:
        return self._keyring.read_instance_key(self.directory / KEY, self._instance)

    @property
    def layers(self) -> LayerStore:
        return LayerStore(self.directory, self.key)

    def create(self) -> None:
        for name in (SNAPSHOTS, PACKS):
            (self.directory / name).mkdir(parents=True)
        self._keyring.write_instance_key(self.directory / KEY, self._instance, os.urandom(32))
        files.sync(self.directory.parent)

    def path(self, snapshot: str, name: str = "") -> Path:
        return self.directory / artifact(snapshot, name)

    def seal_vmstate(self, snapshot: str, vmstate: bytes, chain: Chain) -> Payloads:
        self.path(snapshot).mkdir(exist_ok=True)
        sealed = frames.seal(self.path(snapshot, VMSTATE), self.key, [vmstate])
        return Payloads({artifact(snapshot, VMSTATE): sealed.sha256}, sealed.size, chain)

    def share_memory(self, source: Manifest, snapshot: str) -> Payloads:
        """Give a new snapshot the memory and the device state of another."""
        self.path(snapshot).mkdir(exist_ok=True)
        payloads = Payloads({}, 0, source.memory)
        for name in (VMSTATE,) if source.memory else (MEMORY, VMSTATE):
            copy = self.path(snapshot, name)
            files.clone(self.path(source.id, name), copy)
            files.sync(copy)
            digest = source.artifacts[artifact(source.id, name)]
            payloads += Payloads({artifact(snapshot, name): digest}, copy.stat().st_size)
        return payloads

    def seal_disk(
        self, snapshot: str, source: Path, earlier_id: str | None
    ) -> tuple[Disk, Payloads]:
        self.path(snapshot).mkdir(exist_ok=True)
        earlier = self._intact(earlier_id) if earlier_id else None
        sealed = disk.seal(
            source,
            self.path(snapshot, DISK_INDEX),
            self.directory / PACKS / snapshot,
            self.key,
            self.path(earlier.id, DISK_INDEX) if earlier else None,
        )
        files.sync(self.directory / PACKS)
        known = (earlier.artifacts if earlier else {}) | {f"{PACKS}/{snapshot}": sealed.pack.sha256}
        packs = (f"{PACKS}/{pack}" for pack in sorted(sealed.packs_used))
        artifacts = {name: known[name] for name in packs}
        artifacts[artifact(snapshot, DISK_INDEX)] = sealed.index.sha256
        state = Disk(size=source.stat().st_size, digest=sealed.digest)
        return state, Payloads(artifacts, sealed.index.size + sealed.pack.size)

    def unseal_memory(self, manifest: Manifest, target: Path) -> list[files.Extent]:
        """Write the memory over a copy of its template, and return where the two differ."""
        chain = [self.layers.file(layer.file) for layer in manifest.memory]
        only = memory.LayerFile(self.path(manifest.id, MEMORY), self.key)
        return memory.unseal(chain or [only], target)

    def unseal_vmstate(self, snapshot: str) -> bytes:
        return b"".join(frames.unseal(self.path(snapshot, VMSTATE), self.key))

    def unseal_disk(self, manifest: Manifest, target: Path) -> None:
        index = self.path(manifest.id, DISK_INDEX)
        disk.unseal(index, self.directory / PACKS, self.key, manifest.disk.size, target)

    def write_manifest(self, manifest: Manifest) -> None:
        """Write the last file of a snapshot. All that it lists must be durable already."""
        content = msgspec.json.encode(manifest)
        key = self._keyring.newest
        signature, raw = key.sign(content), msgspec.Raw(content)
        signed = Signed(format=manifest.format, key=key.id, signature=signature, manifest=raw)
        files.replace(self.path(manifest.id, MANIFEST), msgspec.json.encode(signed))
        files.sync(self.directory / SNAPSHOTS)

    def read_manifest(self, snapshot: str) -> Manifest:
        path = self.path(snapshot, MANIFEST)
        try:
            signed = msgspec.json.decode(path.read_bytes(), type=Signed)
            if not 1 <= signed.format <= FORMAT:
                raise ValueError(f"format {signed.format} is not one that this fleetspec knows")
            content = bytes(signed.manifest)
            expected = self._keyring.find(signed.key, path).sign(content)
            if not hmac.compare_digest(expected.encode(), signed.signature.encode()):
                raise OperationError("damaged", f"{path} does not match its signature")
            manifest = msgspec.json.decode(content, type=Manifest)
            if manifest.format != signed.format:
                raise ValueError("it gives two formats")
        except FileNotFoundError:
            raise OperationError("damaged", f"{path} is missing") from None
        except ValueError as error:
            raise OperationError("damaged", f"{path} is not a manifest: {error}") from None
        for what, found, wanted in (
            ("fleet", manifest.fleet, self._fleet),
            ("tenant", manifest.tenant, self._tenant),
            ("instance", manifest.instance, self._instance),
            ("snapshot", manifest.id, snapshot),
        ):
            if found != wanted:
                message = f"{path} belongs to the {what} {found}, not {wanted}"
                raise OperationError("damaged", message)
        return manifest

    def check_payloads(self, manifest: Manifest, *, since: float = math.inf) -> Manifest:
        """Hash its files. `since` spares untouched layers that were found sound after that time."""
        self._check_own_files(manifest)
        chain = self.layers.check(manifest.memory, since=since)
        return msgspec.structs.replace(manifest, memory=chain)

    def rekey(self, snapshots: list[str]) -> None:
        """Put everything under the tenant's newest key. No payload is rewritten."""
        for snapshot in snapshots:
            try:
                manifest = self.read_manifest(snapshot)
            except OperationError:
                continue  # signing it again would vouch for the damage
            self.write_manifest(manifest)
        self._keyring.write_instance_key(self.directory / KEY, self._instance, self.key)

    def _intact(self, snapshot: str) -> Manifest | None:
        """Return the manifest if its disk is sound, so that no new checkpoint inherits damage."""
        try:
            manifest = self.read_manifest(snapshot)
            self._check_own_files(manifest)
        except OperationError:
            return None
        return manifest

    def _check_own_files(self, manifest: Manifest) -> None:
        layers = {layer.file for layer in manifest.memory}
        for name, digest in manifest.artifacts.items():
            if name not in layers:
                digests.require(self.directory / name, digest)


def check_disk_in_place(path: Path, recorded: Disk, *, always: bool) -> None:
    """Raise unless this is the recorded disk. Memory restored over another would corrupt it."""
    if not path.exists():
        raise OperationError("damaged", f"{path} is missing")
    untouched = files.stamp(path) == recorded.stamp
    if untouched and not (always and recorded.digest):
        return
    if recorded.digest is None or digests.of_sparse(path) != recorded.digest:
        if untouched:
            distrust(path)
        raise OperationError("damaged", f"{path} is not the disk that this memory was saved with")


def distrust(path: Path) -> None:
    """Change a disk's stamp, so that every later check hashes it instead of trusting it."""
    status = path.stat()
    # A whole second, because a file system's clock can be too coarse to show less.
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 10**9))
    files.sync(path)
