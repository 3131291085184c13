"""The metadata of snapshots and templates. docs/architecture.md describes the files."""

from typing import Literal

import msgspec

from fleetspec.contract.control import Consistency, Cut
from fleetspec.contract.groups import Layers
from fleetspec.contract.host import Boot, JailerConfig, Limits
from fleetspec.contract.record import Record
from fleetspec.contract.write_log import Mark

FORMAT = 2  # Format 1 has no `memory`. Its one layer is the file `memory` beside the manifest.


class Platform(Record, frozen=True, kw_only=True, omit_defaults=True):
    """What saved memory depends on. `policy/compatibility.py` decides where it can be restored."""

    architecture: str
    cpu: str
    kernel: str  # In a manifest, this is the kernel under which the snapshot was taken.
    # The CPUID bits that KVM offered the guest, by register. It is empty if they are unknown.
    features: dict[str, int] = msgspec.field(default_factory=dict)


class Template(Record, frozen=True, kw_only=True):
    """A VM stopped before it had any identity. Instances start from it and differ from it."""

    format: int = 1
    id: str
    image: str
    guest: str
    firecracker: str
    firecracker_version: str
    platform: Platform
    memory: int
    jailer: JailerConfig
    digests: dict[str, str]  # of all that it needs, by path under the storage directory
    # Firecracker saves its rate limiters, so in a manifest these are the snapshot's. None: unknown.
    limits: Limits | None = None


class Disk(Record, frozen=True, kw_only=True):
    size: int
    digest: str | None  # None until a disk left in place has been hashed
    stamp: str | None = None  # of a disk left in place: any write changes it


class MemoryLayer(Record, frozen=True, kw_only=True):
    """A sealed file of the pages that differ from the template and from the layers before it."""

    file: str  # under the instance's directory
    sha256: str
    size: int
    holds: int  # bytes of memory
    covers: int  # bytes of memory that it and the layers before it hold, each page counted once
    stamp: str  # of the file when it was last known to be sound
    checked: float  # when that was


class Manifest(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str
    kind: Literal["sleep", "checkpoint"]
    name: str | None = None
    fleet: str
    tenant: str
    instance: str  # the fixed id
    instance_name: str
    generation: int
    parent: str | None
    reason: str
    created: float
    consistency: Consistency
    note: str | None = None
    boot: Boot
    template: Template | None  # None when only the disk was saved
    memory: tuple[MemoryLayer, ...] = ()  # the oldest first; `artifacts` lists them too
    working_set: tuple[tuple[int, int], ...] = ()  # the memory that its last wake touched
    guest_uptime: float = 0.0
    log: Mark = Mark()  # its place in the write log
    disk: Disk
    artifacts: dict[str, str]  # SHA-256, by path under the instance's directory
    stored_bytes: int  # what a checkpoint added to the earlier ones, or all that a sleep needs
    group: Layers | None = None
    cut: Cut | None = None
    under_default: bool = False  # taken under the implicit snapshot policy


class Signed(Record, frozen=True, kw_only=True):
    """The file `manifest.json`. The signature covers the manifest's bytes as they stand."""

    format: int
    key: str
    signature: str
    manifest: msgspec.Raw
