"""What a host has, parsed from engine/shell/observe.sh. Any of it may have been edited by hand."""

import base64
import gzip
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from fleetspec.contract import control
from fleetspec.contract.host import FORMAT, AgentConfig, Applied, HostConfig, fingerprint
from fleetspec.contract.layout import APPLIED_FILE
from fleetspec.contract.lifetimes import EarlierLifetimes
from fleetspec.contract.record import Record
from fleetspec.placement.lock import STORAGE_ID
from fleetspec.planning.release import Listing, ReleaseManifest, is_secret

Value = TypeVar("Value")

# In the storage directory.
HANDOVERS_FILE = "handovers.json"
# The owner, in that file, of a unit that the host has yet to recover. No host can have this name.
IN_BACKUP = "(backup)"


class Handovers(Record, frozen=True, kw_only=True):
    """The file that scheduler/state/handovers.py reads."""

    format: int = 1
    owners: dict[str, str]


@dataclass(frozen=True)
class StorageContents:
    id: str  # empty if it has none
    has_served: bool  # a scheduler has run on it
    has_instances: bool
    unrecovered: frozenset[str]  # the units that a recovery onto this host has not finished
    earlier_lifetimes: EarlierLifetimes


@dataclass(frozen=True)
class Tuning:
    kernel: str = ""  # as `uname -r` prints it
    is_virtual: bool = False
    cgroup_options: frozenset[str] = frozenset()
    nx_huge_pages: str = ""  # KVM's parameter
    cpu_flaws: dict[str, str] = field(default_factory=dict)  # what the kernel says of each


@dataclass(frozen=True)
class Machine:
    system: str  # ID and VERSION_ID of os-release
    architecture: str
    systemd: bool
    controllers: frozenset[str] | None  # None without cgroup v2
    kvm: bool
    virtualisation: bool
    tun: bool
    smt: bool
    filesystem: str
    mount_options: frozenset[str]
    reflinks: bool | None  # None when it cannot be told without writing
    free_bytes: int
    unmounted: bool  # /etc/fstab has a volume for the storage path, and it is not there
    in_the_way: str  # a file where the storage directory should be
    foreign: str  # something in the storage directory, when that is not ours
    lab: bool = False  # `fleetspec lab up` made it
    tuning: Tuning = field(default_factory=Tuning)


@dataclass(frozen=True)
class Observed:
    machine: Machine
    storage: StorageContents
    now: float
    locked_by: str
    packages: frozenset[str]
    directories: dict[str, str]  # path to "MODE UID:GID"
    artifacts: dict[str, bool]  # name to whether it is intact
    links: dict[str, str]
    active_units: frozenset[str]
    drop_ins: tuple[str, ...]
    release: str  # where `current` points; empty on a bare host
    confirmed: bool
    previous_secrets: bool  # the previous release still has its secrets
    applied: Applied | None
    manifest: ReleaseManifest | None
    from_newer_version: bool
    listing: Listing = field(repr=False)
    digest_key: bytes = field(repr=False)
    config: HostConfig | None
    agents: tuple[AgentConfig, ...]
    health: control.Health | None
    instances: list[control.InstanceInfo] | None  # None when the scheduler did not say

    @property
    def fingerprint(self) -> str:
        """A digest of all that switches at once. Packages and artifacts are only ever added."""
        return fingerprint((self.release, self.listing, self.applied))


class _Versioned(Record, frozen=True):
    format: int


class _Lines:
    def __init__(self, lines: list[str]) -> None:
        self.every: dict[str, list[str]] = defaultdict(list)
        for line in lines:
            name, _, value = line.partition(" ")
            self.every[name].append(value)

    def text(self, name: str) -> str:
        return "".join(self.every[name][:1]).strip()

    def flag(self, name: str) -> bool:
        return self.text(name) in ("yes", "1")

    def packed(self, name: str) -> bytes:
        return gzip.decompress(base64.b64decode(self.text(name)))

    def records(self, name: str) -> list[str]:
        return self.packed(name).decode(errors="backslashreplace").split("\0")[:-1]


def decode_reply(response: bytes, kind: type[Value]) -> Value | None:
    """Decode the scheduler's whole HTTP response. Return None unless it is a success."""
    head, _, body = response.partition(b"\r\n\r\n")
    return _decode(body, kind) if head.split()[1:2] == [b"200"] else None


def _decode(data: bytes, kind: type[Value]) -> Value | None:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def parse(output: list[str]) -> Observed | None:
    """Return None if the output is cut short."""
    lines = _Lines(output)
    if not lines.flag("end"):
        return None
    manifest = _decode(lines.packed("manifest"), ReleaseManifest)
    versioned = _decode(lines.packed("manifest"), _Versioned)
    agents = (_decode(text, AgentConfig) for text in lines.packed("agents").split(b"\0"))
    units = [
        dict(line.partition("=")[::2] for line in block.splitlines())
        for block in lines.packed("units").decode(errors="replace").split("\n\n")
    ]
    directories = (line.split(" ", 2) for line in lines.every["directory"])
    packages = (line.partition(" ")[::2] for line in lines.every["package"])
    drop_ins = (path for unit in units for path in unit.get("DropInPaths", "").split())
    return Observed(
        machine=_machine(lines),
        storage=_storage(lines),
        now=float(lines.text("now") or 0),
        locked_by=lines.text("locked_by"),
        packages=frozenset(name for status, name in packages if status == "installed"),
        directories={path: f"{mode} {owner}" for mode, owner, path in directories},
        artifacts={line.split()[1]: line.startswith("intact") for line in lines.every["artifact"]},
        links=dict(line.partition(" ")[::2] for line in lines.every["link"]),
        active_units=frozenset(unit["Id"] for unit in units if unit.get("ActiveState") == "active"),
        drop_ins=tuple(path for path in drop_ins if "/fleetspec-" in path),
        release=lines.text("release"),
        confirmed=lines.flag("confirmed"),
        previous_secrets=lines.flag("previous_secrets"),
        applied=_decode(lines.packed("applied"), Applied),
        manifest=manifest,
        from_newer_version=versioned is not None and versioned.format > FORMAT,
        listing=_listing(lines, manifest),
        digest_key=lines.packed("digest_key"),
        config=_decode(lines.packed("config"), HostConfig),
        agents=tuple(agent for agent in agents if agent),
        health=decode_reply(lines.packed("health"), control.Health),
        instances=decode_reply(lines.packed("instances"), list[control.InstanceInfo]),
    )


def _machine(lines: _Lines) -> Machine:
    filesystem = lines.text("filesystem")
    reflinks: bool | None = filesystem in ("btrfs", "bcachefs")
    if filesystem in ("xfs", "zfs"):
        features = lines.text("xfs_features")
        reflinks = bool(int(features) & 4) if features else None
    blocks, _, block_size = lines.text("free").partition(" ")
    controllers = lines.every["controllers"]
    return Machine(
        system=lines.text("system"),
        architecture=lines.text("architecture"),
        systemd=lines.flag("systemd"),
        controllers=frozenset(controllers[0].split()) if controllers else None,
        kvm=lines.flag("kvm"),
        virtualisation=lines.flag("virtualisation"),
        tun=lines.flag("tun"),
        smt=lines.flag("smt"),
        filesystem=filesystem,
        mount_options=frozenset(lines.text("mount_options").split(",")),
        reflinks=reflinks,
        free_bytes=int(blocks or 0) * int(block_size or 0),
        unmounted=lines.flag("unmounted"),
        in_the_way=lines.text("in_the_way"),
        foreign=lines.text("foreign"),
        lab=lines.flag("lab"),
        tuning=Tuning(
            kernel=lines.text("kernel"),
            is_virtual=lines.flag("virtual"),
            cgroup_options=frozenset(lines.text("cgroup_options").split(",")),
            nx_huge_pages=lines.text("nx_huge_pages"),
            cpu_flaws=dict(line.partition(" ")[::2] for line in lines.every["cpu_flaw"]),
        ),
    )


def _storage(lines: _Lines) -> StorageContents:
    found, handovers = lines.text("storage_id"), _decode(lines.packed("handovers"), Handovers)
    owners = handovers.owners if handovers else {}
    return StorageContents(
        id=found if re.fullmatch(STORAGE_ID, found) else "",
        has_served=lines.flag("has_served"),
        has_instances=bool(lines.text("an_instance")),
        unrecovered=frozenset(unit for unit, owner in owners.items() if owner == IN_BACKUP),
        earlier_lifetimes=EarlierLifetimes.decode(lines.packed("earlier_lifetimes")),
    )


def _listing(lines: _Lines, manifest: ReleaseManifest | None) -> Listing:
    digests = {record[68:]: record[:64] for record in lines.records("digests")}
    listing = {}
    for record in lines.records("entries"):
        kind, mode, owner, path = record.split(" ", 3)
        if path in (APPLIED_FILE, f"{APPLIED_FILE}.new"):
            continue
        digest = digests.get(path, "")
        if not digest and manifest and is_secret(path):
            # With Python gone from the host, only the record of the last apply can tell.
            digest = "".join(manifest.files.get(path, "").split()[3:])
        listing[path] = f"{kind} {mode} {owner} {digest}".rstrip()
    return listing
