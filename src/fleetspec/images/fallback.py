"""The third party's copy of Firecracker that offline labs use, and that no server may get."""

import hashlib
import tarfile
import zlib
from pathlib import Path

from fleetspec.images import firecracker
from fleetspec.spec.fleet import Firecracker

VERSION = "1.12.1"
PROGRAMS = {
    "firecracker": "b99ea49b8d8b7bfa307d3845585d6a97f7642aa17a985749900370070d8ca930",
    "jailer": "86622337f91df329cca72bb21cd1324fb8b6fa47931601d65ee4b2c72ef2cae5",
}
REFUSAL = (
    "`firecracker.archive` is the lab's third-party copy of Firecracker, and this host is not a "
    "lab's; remove `archive`, `sha256` and `allow_unsupported`, and name a supported `version`"
)
# The archive as zlib compresses it. Another implementation gives other bytes.
USUAL_SHA256 = "6a90e263c0c95750e75cc0d447466617bb09848a29daf1a2a754c8f499021522"


def is_named_by(release: Firecracker) -> bool:
    """The lab's archive holds the two programs and nothing else, unlike an official one."""
    if release.sha256 == USUAL_SHA256:
        return True
    if release.version != VERSION or not isinstance(release.archive, Path):
        return False
    try:
        with tarfile.open(release.archive) as tar:
            found = {
                member.name: hashlib.sha256(content.read()).hexdigest()
                for member in tar
                if member.isreg() and (content := tar.extractfile(member))
            }
    except (OSError, tarfile.TarError, EOFError, zlib.error):
        return False  # The build reports an archive that cannot be read.
    return found == {firecracker.member_name(name, VERSION): sha for name, sha in PROGRAMS.items()}
