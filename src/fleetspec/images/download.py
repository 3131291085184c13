"""Downloads a file and checks its SHA-256."""

import http.client
import urllib.request
from pathlib import Path

from fleetspec.errors import FleetspecError
from fleetspec.images import cache

MAX_BYTES = 512 * 2**20
_SECTION = "downloads"


class UnreachableError(FleetspecError):
    """The download failed. A wrong checksum is a different error."""


def fetch(url: str, sha256: str, *, patience: float = 60.0) -> Path:
    """Download into the cache, giving up after `patience` seconds of silence."""

    def build(target: Path) -> None:
        with target.open("wb") as file:
            try:
                with urllib.request.urlopen(url, timeout=patience) as response:
                    while file.tell() <= MAX_BYTES and (block := response.read(2**20)):
                        file.write(block)
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise UnreachableError(
                    f"{url}: cannot download it ({getattr(error, 'reason', error)}); "
                    "fetch it another way and give its path as firecracker.archive"
                ) from None
        if target.stat().st_size > MAX_BYTES:
            raise FleetspecError(f"{url}: larger than {MAX_BYTES >> 20}MiB; check the address")
        verify(target, sha256, url)

    return cache.entry(_SECTION, sha256, build)


def cached(sha256: str) -> bool:
    return (cache.root() / _SECTION / sha256).exists()


def verify(path: Path, sha256: str, source: str) -> None:
    found = cache.sha256(path)
    if found != sha256:
        raise FleetspecError(
            f"{source}: wrong checksum: its SHA-256 is {found}, not {sha256}; nothing of it was "
            "used. Get the file again, or correct sha256 from the publisher's own record"
        )
