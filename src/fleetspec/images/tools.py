"""Runs the programs that builds and labs need."""

import contextlib
import logging
import os
import platform
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NamedTuple

from fleetspec.errors import FleetspecError

log = logging.getLogger(__name__)

DEADLINE = 3600.0
_GRACE = 10.0
_REPORTED_LINES = 12

_DEBIAN_PACKAGES = {
    "apt-cache": "apt",
    "apt-config": "apt",
    "apt-ftparchive": "apt-utils",
    "apt-get": "apt",
    "debugfs": "e2fsprogs",
    "ip": "iproute2",
    "mke2fs": "e2fsprogs",
    "mkfs.xfs": "xfsprogs",
    "qemu-system-x86_64": "qemu-system-x86",
    "ssh": "openssh-client",
    "ssh-keygen": "openssh-client",
    "systemd-nspawn": "systemd-container",
    "tar2sqfs": "squashfs-tools-ng",
    "unshare": "util-linux",
}


class ToolError(FleetspecError):
    """A program failed."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


class Needs(NamedTuple):
    """What a build needs of this machine."""

    programs: tuple[str, ...] = ()
    is_native: bool = False  # It runs the guest's own programs, which are for x86-64 Linux.


def obstacle(needs: Needs) -> str:
    """Say why this machine cannot do such a build, and what to do instead, or return nothing."""
    elsewhere = (
        "`fleetspec build --out DIR` on x86-64 Debian, such as in CI, "
        "and then `fleetspec apply --artifacts DIR` here"
    )
    system, machine = platform.system(), platform.machine()
    if needs.is_native and (system, machine) != ("Linux", "x86_64"):
        here = f"{'macOS' if system == 'Darwin' else system} on {machine}"
        return f"that needs x86-64 Linux, and this machine is {here}; run {elsewhere}"
    try:
        require(*needs.programs)
    except FleetspecError as error:
        return f"{error}\nOr run {elsewhere}."
    return ""


def require(*programs: str) -> None:
    """Name every missing program at once, before any slow work."""
    missing = [program for program in programs if shutil.which(program) is None]
    if missing:
        packages = sorted({_DEBIAN_PACKAGES.get(program, program) for program in missing})
        raise FleetspecError(
            f"this machine lacks {', '.join(missing)}; "
            f"on Debian, run: sudo apt-get install {' '.join(packages)}"
        )


def run(
    *command: str | Path,
    doing: str,
    remedy: str = "fix that and run it again",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: IO[bytes] | None = None,
    stdout: IO[bytes] | None = None,
    timeout: float | None = None,
) -> str:
    """Run a program to its end and return what it printed. `doing` completes "cannot ..."."""
    require(str(command[0]))
    seconds = DEADLINE if timeout is None else timeout
    log.info("running %s, to %s", Path(command[0]).name, doing)
    with tempfile.TemporaryFile() as written:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=stdin or subprocess.DEVNULL,
            stdout=stdout or written,
            stderr=written,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
        try:
            outcome = f"exited with status {process.wait(seconds)}"
        except subprocess.TimeoutExpired:
            outcome = f"did not finish in {seconds:.0f}s"
        finally:
            _end_with_children(process)
        written.seek(0)
        output = written.read().decode(errors="replace")
    if process.returncode != 0:
        raise ToolError(
            f"cannot {doing}: {Path(command[0]).name} {outcome}; {remedy}{excerpt(output)}", output
        )
    return output


def excerpt(output: str, most: int = _REPORTED_LINES) -> str:
    """Return the last lines of a log, indented to follow a message."""
    lines = [line.rstrip() for line in output.splitlines() if line.strip()]
    return "".join(f"\n  {line}" for line in lines[-most:])


def _end_with_children(process: "subprocess.Popen[bytes]") -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_GRACE)
