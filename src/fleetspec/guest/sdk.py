"""The SDK for Python agents. Every guest has it on its path: `from fleetspec.guest import sdk`.

It only wraps the files under /run/fleetspec, which any language can use. Outside a VM the
readers return None, and holds and callbacks do nothing, so an agent also runs on a laptop.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

DIRECTORY = "/run/fleetspec"
MAX_HOLD_SECONDS = 3600

Callback = Callable[[], object]

_callbacks: dict[str, list[Callback]] = {"quiesce": [], "after_restore": [], "verify": []}
_replayers: list[Callable[[Entry], object]] = []
_listener_pid: int | None = None
_has_after_restore = False
_reseeder: socket.socket | None = None


class Entry(NamedTuple):
    """An entry of the write log."""

    index: int  # type: ignore[assignment]
    time: float
    entry: Any


class NotAppended(Exception):
    """The write log did not acknowledge an entry. It may still have it, and replay it."""


def generation() -> int | None:
    """Return a number that rises at every start, wake, restore and fork."""
    value = _read("generation")
    return None if value is None else int(value)


def restore_token() -> str | None:
    """Return a random token, new in each generation, to seed what copies of a VM must not share."""
    return _read("restore_token")


def reason() -> str | None:
    """Why `after_restore` runs: start, wake, restore, fork, drill, resume, schedule or secrets."""
    return _read("reason")


def instance() -> str | None:
    return _read("instance")


def secret(name: str) -> str | None:
    """Return a secret's current value. The environment keeps the value from the process's start."""
    try:
        with open(f"{DIRECTORY}/secrets/{name}", encoding="utf-8", newline="") as file:
            return file.read()
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def hold(seconds: float = 300) -> Iterator[None]:
    """Stay awake until the block ends, or for this long if that comes first."""
    if not 0 < seconds <= MAX_HOLD_SECONDS:
        raise ValueError(f"a hold lasts up to {MAX_HOLD_SECONDS} seconds; take another after it")
    with _holding("", seconds):
        yield


def working() -> contextlib.AbstractContextManager[None]:
    """Stay awake, except while only waiting on the gateway. Time asleep does not count."""
    return _holding("work-", MAX_HOLD_SECONDS)


def open_calls() -> int:
    """Count the agent's calls that the gateway has not finished answering."""
    return int(_read("open_calls") or 0)


@contextlib.contextmanager
def _holding(prefix: str, seconds: float) -> Iterator[None]:
    path = f"{DIRECTORY}/holds/{prefix}{os.urandom(8).hex()}"
    with contextlib.suppress(FileNotFoundError), open(path, "w") as file:
        file.write(str(seconds))
    try:
        yield
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def quiesce(callback: Callback) -> Callback:
    """Decorator: runs before every capture. Flush, and stop writing until `after_restore`."""
    return _register("quiesce", callback)


def after_restore(callback: Callback) -> Callback:
    """Decorator: runs when the agent resumes after a capture, and at each `wake` time.

    An agent that has one is not restarted for a changed secret, so read secrets again in it.
    """
    global _has_after_restore
    _has_after_restore = True
    return _register("after_restore", callback)


def after_quiesce(callback: Callback) -> Callback:
    """Decorator for libraries: runs with `after_restore`, but does not count as the agent's own."""
    return _register("after_restore", callback)


def verify(callback: Callback) -> Callback:
    """Decorator: raise, or return False, to say that the state is wrong and hold requests."""
    return _register("verify", callback)


def append(entry: object) -> int | None:
    """Add plain data to the write log, and return its index once it is durable outside the VM."""
    line = json.dumps({"entry": entry}, allow_nan=False).encode() + b"\n"
    if not os.path.isdir(DIRECTORY):
        return None
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
            connection.settimeout(None)
            connection.connect(f"{DIRECTORY}/log")
            with contextlib.suppress(BrokenPipeError):  # The answer says that it is too large.
                connection.sendall(line)
            answer = json.loads(lines.readline())
    except FileNotFoundError:
        raise NotAppended("fleetspec: give the agent a `write_log` in the spec") from None
    except (OSError, ValueError) as error:
        raise NotAppended(f"fleetspec: the write log did not answer: {error}") from error
    if "error" in answer:
        raise NotAppended(f"fleetspec: {answer['error']}")
    return int(answer["index"])


def replay(callback: Callable[[Entry], object]) -> Callable[[Entry], object]:
    """Decorator: runs for each entry that a crash or a recovery may have lost, in order."""
    _replayers.append(callback)
    _listen_for_hooks()
    return callback


def _replay() -> None:
    with open(f"{DIRECTORY}/replay", encoding="utf-8") as lines:
        for line in lines:
            for callback in _replayers:
                callback(Entry(**json.loads(line)))


def _register(hook: str, callback: Callback) -> Callback:
    _callbacks[hook].append(callback)
    _listen_for_hooks()
    return callback


def _listen_for_hooks() -> None:
    global _listener_pid
    if _listener_pid != os.getpid() and os.path.isdir(f"{DIRECTORY}/callbacks"):
        _listener_pid = os.getpid()
        _listen(f"{DIRECTORY}/callbacks/{os.urandom(8).hex()}")


def _listen_for_reseed() -> None:
    """Listen for reseed requests. Every process that imports the SDK does, as do its forks."""
    global _reseeder
    if _reseeder is not None:
        _reseeder.close()  # this socket was inherited from the parent process
    if os.path.isdir(f"{DIRECTORY}/generators"):
        _reseeder = _listen(f"{DIRECTORY}/generators/{os.getpid()}-{os.urandom(4).hex()}")


def _reseed() -> None:
    """Reseed the loaded generators. A module that is loaded later seeds itself from the kernel."""
    for name in ("random", "numpy.random"):
        if seed := getattr(sys.modules.get(name), "seed", None):
            seed()
    if add := getattr(sys.modules.get("_ssl"), "RAND_add", None):
        add(os.urandom(48), 48.0)


def _listen(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.settimeout(None)  # overrides any default timeout that the agent has set
    listener.bind(path)
    listener.listen()
    threading.Thread(target=_serve, args=(listener,), daemon=True).start()
    return listener


def _serve(listener: socket.socket) -> None:
    while True:
        connection, _ = listener.accept()
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as lines:
            answer = _run(lines.readline(100).decode().strip())
            connection.sendall(" ".join(answer.split()).encode(errors="replace") + b"\n")


def _run(hook: str) -> str:
    if hook == "has_after_restore":
        return "ok" if _has_after_restore else "no"
    if hook == "has_replay":
        return "yes" if _replayers else "no"
    own: dict[str, list[Callback]] = {"reseed": [_reseed], "replay": [_replay]}
    for callback in (_callbacks | own).get(hook, []):
        try:
            if callback() is False:
                return "it returned False"
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    return "ok"


def _read(name: str) -> str | None:
    try:
        with open(f"{DIRECTORY}/{name}", encoding="utf-8") as file:
            return file.read().removesuffix("\n")
    except FileNotFoundError:
        return None


_listen_for_reseed()
if _reseeder is not None:
    os.register_at_fork(after_in_child=_listen_for_reseed)
