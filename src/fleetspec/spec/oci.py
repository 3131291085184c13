"""Where a container image comes from: a registry, or an archive on this machine."""

import re
from dataclasses import dataclass
from pathlib import Path

from fleetspec.spec.secrets import SecretRef

_ARCHIVE = re.compile(r"(?:(?:docker|oci)-archive:)?([^:]+)(?::(.+))?")
_ARCHIVE_PATH = re.compile(r"^[./~]|\.(?:tgz|tar(?:\.(?:gz|zst|xz|bz2))?)$")
_DOCKER_HUB = "docker.io"


@dataclass(frozen=True)
class Archived:
    reference: str  # as written
    path: Path
    tag: str | None  # chooses among several images


@dataclass(frozen=True)
class Published:
    reference: str  # as written
    login: tuple[str, SecretRef] | None = None
    ca: Path | None = None
    insecure: bool = False

    @property
    def digest(self) -> str:
        """The digest in the reference, or "" if it has none."""
        return self.reference.partition("@")[2]

    @property
    def tagged(self) -> str:
        return self.reference.removeprefix("docker://").partition("@")[0]

    @property
    def repository(self) -> str:
        return re.sub(r":[^:/]*$", "", self.tagged)

    @property
    def registry(self) -> str:
        """HOST[:PORT], by Docker's rule for telling it from a user's name."""
        first, slash, _ = self.tagged.partition("/")
        return first if slash and re.search(r"[.:]|^localhost$", first) else _DOCKER_HUB


def split_archive(reference: str) -> tuple[str, str | None] | None:
    """Return the path and the tag, if the reference names an archive."""
    found = _ARCHIVE.fullmatch(reference)
    if found and (found.start(1) or _ARCHIVE_PATH.search(found[1])):
        return found[1], found[2]
    return None
