"""Joins this terminal to a shell in an instance."""

import contextlib
import os
import queue
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator

from fleetspec.client.workspace import Workspace, pieces_of
from fleetspec.contract.workspace import Done, Process, new_id
from fleetspec.errors import FleetspecError

_LEAVE = b"\x1d"  # Ctrl-]
_SHELL = ("/bin/sh", "-c", "command -v bash > /dev/null && exec bash -l; exec sh -l")


def run_shell(place: Workspace) -> int:
    own, env = new_id(), {"TERM": os.environ.get("TERM", "xterm")}
    options = {"cwd": None, "stdin": True, "timeout": None, "keep_awake": None, "tag": None}
    fields = {"command": _SHELL, "env": env, "terminal": _size(), "background": False}
    place.call("start", Process, id=own, **fields, **options)
    ending, resizes = queue.SimpleQueue[int | Exception](), queue.SimpleQueue[None]()

    def show(channel: Workspace) -> int:
        for batch, data in channel.follow("process", own, passive=True):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
            if batch.exit:
                break
        return batch.exit.status if batch.exit else 1

    def type_keys(channel: Workspace) -> None:
        channel.feed("process", own, _keys())

    def resize(channel: Workspace) -> None:
        while resizes.get() is None:
            channel.call("resize", Done, id=own, **_size())

    def run(work: Callable[[Workspace], int | None]) -> None:
        try:
            if (status := work(place.another())) is not None:
                ending.put(status)
        except (FleetspecError, OSError) as error:
            ending.put(error)

    signal.signal(signal.SIGWINCH, lambda *_: resizes.put(None))
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda number, _: ending.put(128 + number))
    try:
        with _raw_mode():
            for work in (show, type_keys, resize):
                threading.Thread(target=run, args=(work,), daemon=True).start()
            if isinstance(outcome := ending.get(), Exception):
                raise outcome
            return outcome
    finally:
        place.forget("process", own)


def _keys() -> Iterator[bytes]:
    for piece in pieces_of(sys.stdin.fileno()):
        if _LEAVE in piece:
            raise FleetspecError("The shell was closed.")
        yield piece


def _size() -> dict[str, int]:
    """Ask the terminal, since LINES and COLUMNS do not follow it. A serial line reports zeros."""
    columns, rows = os.get_terminal_size()
    return {"rows": rows or 24, "columns": columns or 80}


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    earlier = termios.tcgetattr(sys.stdin)
    tty.setraw(sys.stdin, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # The terminal may have hung up.
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, earlier)
