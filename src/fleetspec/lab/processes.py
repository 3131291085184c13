"""Runs a lab host's process so that it outlives the command, and identifies it reliably."""

import contextlib
import os
import select
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from fleetspec.errors import FleetspecError

CONSOLE = "console.log"
_IDENTITY = "process"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_EXIT_DEADLINE = 60

# The process records itself before it becomes the host, so no interruption can orphan it.
# The subshell lets it leave the caller, which then has no child to reap.
_LAUNCH = f"""
sh -ec 'cat {_BOOT_ID} /proc/$$/stat > {_IDENTITY}.partial; mv {_IDENTITY}.partial {_IDENTITY}
        exec "$@"' sh "$@" &
while [ ! -e {_IDENTITY} ] && kill -0 $! 2> /dev/null; do sleep 0.01; done
"""


def start(directory: Path, command: Sequence[str | Path]) -> None:
    """Run a command in `directory`, with its output in CONSOLE there."""
    (directory / _IDENTITY).unlink(missing_ok=True)
    with (directory / CONSOLE).open("wb") as console:
        subprocess.run(
            ["sh", "-c", _LAUNCH, "sh", *command],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            start_new_session=True,
            check=False,
        )


def running(directory: Path) -> bool:
    with _pidfd(directory) as descriptor:
        return descriptor is not None and not _exited(descriptor, 0)


def kill(directory: Path) -> None:
    with _pidfd(directory) as descriptor:
        if descriptor is None:
            return
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(descriptor, signal.SIGKILL)
        if not _exited(descriptor, _EXIT_DEADLINE):
            raise FleetspecError(
                f"{directory.name}: still there {_EXIT_DEADLINE}s after SIGKILL; "
                "look for a stalled disk in `dmesg`, then run `fleetspec lab down` again"
            )


@contextlib.contextmanager
def _pidfd(directory: Path) -> Iterator[int | None]:
    """Yield a handle on the recorded process, or None if its pid is free or has been reused."""
    with contextlib.ExitStack() as stack:
        is_same = False
        with contextlib.suppress(OSError, ValueError, IndexError):
            boot_id, _, stat = (directory / _IDENTITY).read_text().partition("\n")
            pid = int(stat.split()[0])
            stack.callback(os.close, descriptor := os.pidfd_open(pid))
            started = _start_time(Path(f"/proc/{pid}/stat").read_text())
            is_same = boot_id == _BOOT_ID.read_text().strip() and started == _start_time(stat)
        yield descriptor if is_same else None


def _start_time(stat: str) -> str:
    return stat.rpartition(")")[2].split()[19]


def _exited(descriptor: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(seconds * 1000))
