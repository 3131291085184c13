"""The supervisor's side of the SDK: holds and callbacks."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

MAX_HOLD_SECONDS = 3600
# A hold with this prefix lets the agent sleep while it only waits on the gateway.
WORK = "work-"


def count_holds(directory: Path, *, work: bool = False) -> int:
    """Count the unexpired holds. Each is a file with a duration in seconds, from its mtime."""
    live = 0
    for entry in os.scandir(directory):
        if entry.name.startswith(WORK) != work:
            continue
        try:
            age = time.time() - entry.stat().st_mtime
            with open(os.open(entry.path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                seconds = min(float(file.read(32)), MAX_HOLD_SECONDS)
        except (ValueError, TypeError):
            seconds = 60  # unreadable, or still being written
        except OSError:
            continue
        live += age < seconds
    return live


def renew_work(directory: Path) -> None:
    """Restart the work holds' timers, so that time spent asleep does not expire them."""
    for name in os.listdir(directory):
        if name.startswith(WORK):
            with contextlib.suppress(OSError):
                os.utime(directory / name, follow_symlinks=False)


def call_back(directory: Path, hook: str, timeout: float) -> str | None:
    """Run a hook in every process that registered callbacks. Return the first failure."""
    for answer in _ask_each(directory, hook, timeout):
        if answer != "ok":
            return f"the {hook} callback failed: {answer or 'its process ended'}"
    return None


def has_after_restore(directory: Path, timeout: float) -> bool:
    """Whether the agent's own code has such a callback. An adapter's does not count."""
    return "ok" in _ask_each(directory, "has_after_restore", timeout)


def awaits_replay(directory: Path, timeout: float) -> bool:
    """Wait for a `replay` callback, since an agent may be ready before it registers one."""
    deadline = time.monotonic() + timeout
    while "yes" not in _ask_each(directory, "has_replay", timeout):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def reseed(directory: Path, timeout: float) -> str | None:
    """Reseed the generators of every process that imported the SDK. Return the first failure."""
    for answer in _ask_each(directory, "reseed", timeout):
        if answer not in ("ok", ""):
            return f"the reseed callback failed: {answer}"
    return None


def forget_ended(directory: Path, own_ids: Callable[[], set[str]]) -> None:
    """Remove the sockets, whose names begin with a process id, of the processes that have ended."""
    names = os.listdir(directory)
    alive = own_ids() if names else set()
    for name in names:
        if name.partition("-")[0] not in alive:
            with contextlib.suppress(OSError):
                os.unlink(directory / name)


def _ask_each(directory: Path, question: str, timeout: float) -> Iterator[str]:
    """Yield the answer of each process with a socket in the directory, or "" if it ends first."""
    for name in sorted(os.listdir(directory)):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            try:
                connection.connect(str(directory / name))
            except (ConnectionRefusedError, FileNotFoundError):
                (directory / name).unlink(missing_ok=True)  # its process has ended
                continue
            try:
                connection.sendall(question.encode() + b"\n")
                with connection.makefile("rb") as lines:
                    answer = lines.readline(2000).decode(errors="replace").strip()
            except ConnectionError:
                answer = ""
            except OSError as error:
                answer = str(error)
        yield answer
