"""Firecracker and its jailer, from a release archive with a known SHA-256."""

import tarfile
import zlib
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.host import fingerprint
from fleetspec.errors import FleetspecError
from fleetspec.images import archive, download
from fleetspec.images.archive import File

PROGRAMS = (layout.FIRECRACKER, layout.JAILER)


def name(version: str, sha256: str) -> str:
    return f"firecracker-{version}-{fingerprint(sha256)}"


def member_name(program: str, version: str) -> str:
    return f"release-v{version}-x86_64/{program}-v{version}-x86_64"


def build(target: Path, version: str, source: Path | str, sha256: str) -> None:
    """`source` is the release archive's path or URL."""
    if isinstance(source, Path):
        if not source.is_file():
            raise FleetspecError(f"{source}: no such file; correct firecracker.archive")
        download.verify(source, sha256, str(source))
    path = download.fetch(source, sha256) if isinstance(source, str) else source
    wanted = {member_name(program, version): program for program in PROGRAMS}
    files = {}
    try:
        with tarfile.open(path) as release:
            for member in release:
                program = wanted.get(member.name.removeprefix("./"))
                if program and member.isreg() and (content := release.extractfile(member)):
                    files[program] = File(content.read(), executable=True)
    except (tarfile.TarError, EOFError, zlib.error):
        raise FleetspecError(
            f"{source}: not a whole tar archive; give the release's .tgz as firecracker.archive"
        ) from None
    if missing := [member for member, program in wanted.items() if program not in files]:
        raise FleetspecError(
            f"{source}: holds no {missing[0]}; "
            f"give the x86_64 archive of {version}, or correct firecracker.version"
        )
    archive.write_artifact(target, files)
