"""A folder of artifacts that one machine built, for another to apply.

It holds `NAME.tar` for each artifact, their digests in the format of `sha256sum`, and the lock
that they were built from. A name is a digest of the artifact's inputs, so a folder that was built
from other files or by another fleetspec lacks the names that a plan needs.
"""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from fleetspec.errors import FleetspecError, UsageError
from fleetspec.images import cache

VARIABLE = "FLEETSPEC_ARTIFACTS"
DIGESTS = "SHA256SUMS"


def require_empty(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UsageError(f"--out: {directory} is not an empty folder; remove it, or name another")


def write(directory: Path, tars: Mapping[str, Path], lock: Path) -> None:
    """The digests come last, so that an interrupted copy is never taken for a whole one."""
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(lock, directory / lock.name)
    for name, tar in tars.items():
        shutil.copyfile(tar, directory / f"{name}.tar")
    lines = (f"{cache.sha256(tar)}  {name}.tar\n" for name, tar in sorted(tars.items()))
    (directory / DIGESTS).write_text("".join(lines))


class Bundle:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        try:
            listing = (directory / DIGESTS).read_text(errors="replace")
        except OSError as error:
            raise UsageError(
                f"{directory / DIGESTS}: {error.strerror}; "
                "name the folder that `fleetspec build --out` wrote"
            ) from None
        lines = re.findall(r"(?m)^([0-9a-f]{64})  (\S+)\.tar$", listing)
        self._digests: dict[str, str] = {name: digest for digest, name in lines}

    def __contains__(self, name: str) -> bool:
        return name in self._digests

    def verified(self, name: str) -> Path:
        """Return the path of an artifact's tar, or raise unless it has the listed digest."""
        tar, remedy = self.directory / f"{name}.tar", "download the folder again"
        try:
            found = cache.sha256(tar)
        except OSError as error:
            raise FleetspecError(f"{tar}: {error.strerror}; {remedy}") from None
        if found != self._digests[name]:
            raise FleetspecError(f"{tar}: its SHA-256 is not the one in {DIGESTS}; {remedy}")
        return tar
