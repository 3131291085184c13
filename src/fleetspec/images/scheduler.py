"""The code of the scheduler and the ingress, and the libraries that they import."""

import sys
import zipfile
from pathlib import Path

from fleetspec import resources
from fleetspec.contract.host import fingerprint
from fleetspec.images import archive, sources, tools
from fleetspec.images.archive import File

_PARTS = ("contract", "policy", "relay", "scheduler", "api", "e2b", "console", "ingress")
# Up to the C library of Debian 12, the oldest supported host.
_PLATFORMS = (
    *(f"manylinux_2_{minor}_x86_64" for minor in range(36, 16, -1)),
    "manylinux2014_x86_64",
)


def name() -> str:
    return f"scheduler-{sources.digest(sources.package_files(*_PARTS))}"


def build(target: Path) -> None:
    archive.write_artifact(target, sources.package_files(*_PARTS))


def libraries_name() -> str:
    return f"libraries-{_digest('requirements/host.txt')}"


def clients_name(kind: str) -> str:
    """`kind` is `stores` or `bucket`. `layout.libraries_artifact` completes the name."""
    return f"{kind}-{_digest(f'requirements/{kind}.txt')}"


def _digest(requirements: str) -> str:
    return fingerprint((resources.shipped(requirements).read_text().split(), _PLATFORMS))


def build_libraries(target: Path, python: str, requirements: str) -> None:
    wheels = target.parent / "wheels"
    doing = f"fetch the scheduler's libraries for Python {python}"
    download_wheels(wheels, resources.shipped(requirements), python, doing=doing)
    files = {}
    for path in wheels.glob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            for member in wheel.infolist():
                if not member.is_dir():
                    files[member.filename] = File(wheel.read(member))
    archive.write_artifact(target, files)


def download_wheels(directory: Path, requirements: Path, python: str, *, doing: str) -> None:
    """Fetch exactly the pinned wheels. Nothing of them is installed or run."""
    tools.run(
        *(sys.executable, "-m", "pip", "download", "--disable-pip-version-check", "--no-input"),
        *("--require-hashes", "--no-deps", "--only-binary", ":all:"),
        *("--implementation", "cp", "--python-version", python),
        *(f"--platform={platform}" for platform in _PLATFORMS),
        *("--requirement", requirements, "--dest", directory),
        doing=doing,
        remedy="check that pip reaches a package index from this machine",
    )
