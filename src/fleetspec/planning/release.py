"""A release as a value: its listing, its digest and its archive."""

import functools
import gzip
import hashlib
import hmac
import io
import posixpath
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from fleetspec.contract import layout
from fleetspec.contract.host import FORMAT, HostConfig, Release
from fleetspec.contract.record import Record

# Paths inside a release.
MANIFEST = "files.json"
DIGEST_KEY = "secrets/digest.key"

# Any fixed time will do, but systemd takes 0 for "unknown".
MTIME = 1_600_000_000

# Path to "TYPE MODE UID:GID [DIGEST]", as `find` and `sha256sum` give them. The root is "".
Listing = dict[str, str]
Files = Mapping[str, tuple[bytes, int]]


class ReleaseManifest(Record, frozen=True, kw_only=True):
    """What apply put in a release. Whatever differs from it was changed by hand."""

    format: int = FORMAT
    fleet: str
    host: str
    storage: str
    files: Listing


def is_secret(path: str) -> bool:
    return path.startswith("secrets/")


def keyed_digest(key: bytes, path: str, value: bytes) -> str:
    """engine/shell/observe.sh computes the same on the host."""
    return hmac.new(key, path.encode() + b"\0" + value, "sha256").hexdigest()


def _entry(data: bytes, mode: int) -> str:
    return f"f {mode:o} 0:0 {hashlib.sha256(data).hexdigest()}"


def _digest(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()[:32]


def _own_files(manifest: bytes) -> Files:
    release = msgspec.json.encode(Release(digest=_digest(manifest))) + b"\n"
    return {MANIFEST: (manifest, 0o600), layout.RELEASE_FILE: (release, 0o644)}


def full_listing(manifest: ReleaseManifest) -> Listing:
    """List the manifest's files, and the two that it cannot list."""
    own = _own_files(msgspec.json.encode(manifest))
    return manifest.files | {path: _entry(*file) for path, file in own.items()}


@dataclass(frozen=True, repr=False)
class WantedRelease:
    manifest: ReleaseManifest
    files: Files

    @classmethod
    def make(
        cls,
        config: HostConfig,
        rendered: Files,
        values: Mapping[str, bytes | None],
        key: bytes,
        on_host: Listing,
    ) -> "WantedRelease":
        """A secret with no value is taken to be what the host has. Only `plan` allows that."""
        files = dict(rendered)
        listing = {path: _entry(*file) for path, file in files.items()}
        for path, value in {**values, DIGEST_KEY: key}.items():
            if value is None:
                listing[path] = on_host.get(path, "f 600 0:0 unresolved")
            else:
                listing[path] = f"f 600 0:0 {keyed_digest(key, path, value)}"
                files[path] = (value, 0o600)
        # engine/shell/release.sh unpacks the secrets in the storage directory, and makes this link.
        listing |= {"secrets": "l 777 0:0", "secrets/": "d 700 0:0"}
        for path in list(listing):
            while path and (path := posixpath.dirname(path)) not in listing:
                listing[path] = "d 700 0:0" if is_secret(f"{path}/") else "d 755 0:0"
        listing = dict(sorted(listing.items()))
        manifest = ReleaseManifest(
            fleet=config.fleet, host=config.host, storage=config.storage, files=listing
        )
        return cls(manifest, files)

    @functools.cached_property
    def digest(self) -> str:
        return _digest(msgspec.json.encode(self.manifest))

    @functools.cached_property
    def listing(self) -> Listing:
        return full_listing(self.manifest)

    def archive(self) -> bytes:
        """Return a gzipped tar, which stays in memory because it holds secrets."""
        files = {**self.files, **_own_files(msgspec.json.encode(self.manifest))}
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as tar:
            for path, entry in self.listing.items():
                kind, mode, *_ = entry.split()
                member = tarfile.TarInfo(path or ".")
                member.mode, member.mtime = int(mode, 8), MTIME
                if kind == "d":
                    member.type = tarfile.DIRTYPE
                    tar.addfile(member)
                elif kind == "f":
                    member.size = len(files[path][0])
                    tar.addfile(member, io.BytesIO(files[path][0]))
        return gzip.compress(buffer.getvalue(), compresslevel=1, mtime=0)


def differences(before: Listing, after: Listing) -> dict[str, str]:
    """Map each differing path to "added", "removed", "edited" or "mode or owner changed"."""
    found = {}
    for path in sorted(before.keys() | after.keys()):
        old, new = before.get(path), after.get(path)
        if old == new:
            continue
        if old is None or new is None:
            found[path] = "added" if old is None else "removed"
        elif old[0] == new[0] and old.split()[3:] == new.split()[3:]:
            found[path] = "mode or owner changed"
        else:
            found[path] = "edited"
    return found
