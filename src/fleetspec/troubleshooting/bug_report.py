"""Puts together the files of a bug report, within a bound on their size."""

import contextlib
import importlib.metadata
import io
import platform
import re
import tarfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fleetspec import __version__
from fleetspec.client import ask_hosts
from fleetspec.placement import lockfile
from fleetspec.spec import Fleet, Host
from fleetspec.troubleshooting import host_evidence, masking, redaction, secret_references

MOST_BYTES = 32 * 2**20
MOST_FILE_BYTES = 2**20
GAPS_FILE = "missing.txt"
_DIRECTORY = "fleetspec-report"
_CUT = "[the beginning was cut, to bound the report's size]\n"


@dataclass(frozen=True)
class BugReport:
    files: Mapping[str, str]
    gaps: Sequence[str]  # what could not be had, and from which host

    def archive(self) -> bytes:
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as tar:
            for name, text in sorted(self.files.items()):
                content, entry = text.encode(errors="replace"), tarfile.TarInfo()
                entry.name, entry.size = f"{_DIRECTORY}/{name}", len(content)
                entry.mtime, entry.mode = int(time.time()), 0o600
                tar.addfile(entry, io.BytesIO(content))
        return packed.getvalue()


def gather(fleet: Fleet, hosts: Sequence[Host], *, agent_output: bool) -> BugReport:
    answers = ask_hosts(
        hosts, lambda client: host_evidence.gather(client, fleet, agent_output=agent_output)
    )
    files = {"versions.txt": _versions(), "spec.yaml": redaction.spec_text(fleet)}
    with contextlib.suppress(FileNotFoundError):
        files["fleet.lock"] = lockfile.lock_path(fleet).read_text(errors="replace")
    gaps = [
        f"{name}: everything: {_cause(name, error)}" for name, error in answers.failures.items()
    ]
    for name, evidence in answers.results.items():
        files |= {f"hosts/{name}/{file}": text for file, text in evidence.files.items()}
        gaps += (f"{name}: {gap}" for gap in evidence.gaps)
    files[GAPS_FILE] = "".join(f"{' '.join(gap.split())}\n" for gap in sorted(gaps))
    # The secrets go first, since one that has been cut would no longer be recognised.
    files = masking.masked(files, secret_references.read_all(fleet)[0])
    files = {name: redaction.without_url_details(text) for name, text in files.items()}
    limit = _limit([len(text.encode(errors="replace")) for text in files.values()])
    cut = {name: _end_of(text, limit) for name, text in files.items()}
    return BugReport(cut, files[GAPS_FILE].splitlines())


def _cause(host: str, error: Exception) -> str:
    return str(error).removeprefix(f"{host}: ")


def _versions() -> str:
    lines = [
        f"fleetspec {__version__}",
        f"Python {platform.python_version()}",
        f"{platform.system()} {platform.release()} on {platform.machine()}",
    ]
    with contextlib.suppress(OSError):
        lines.append(platform.freedesktop_os_release()["PRETTY_NAME"])
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for requirement in importlib.metadata.requires("fleetspec") or ():
            name = re.split(r"[^\w.-]", requirement)[0]
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                lines.append(f"{name} {importlib.metadata.version(name)}")
    return "".join(f"{line}\n" for line in lines)


def _limit(sizes: Sequence[int]) -> int:
    """Return a size for the largest files at which all fit. The small ones stay whole."""
    limit = MOST_FILE_BYTES
    while limit and sum(min(size, limit) for size in sizes) > MOST_BYTES:
        limit = limit * 3 // 4
    return limit


def _end_of(text: str, limit: int) -> str:
    content = text.encode(errors="replace")
    if len(content) <= limit:
        return text
    kept = content[len(content) - max(0, limit - len(_CUT)) :]
    return _CUT + kept.partition(b"\n")[2].decode()
