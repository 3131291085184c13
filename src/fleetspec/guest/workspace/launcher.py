"""The supervisor's side: it holds the workspace's port, and starts the server at its first use.

The server is a process in the agent's root and cgroup, so it is frozen with the agent, and an
agent that nobody works in pays for one waiting thread.
"""

import contextlib
import gc
import json
import os
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from fleetspec.guest import filesystem, namespaces, processes

PORT = 4
SETTINGS, HOLDS = "settings", "holds"

_DIRECTORY = Path("/run/workspace")  # The agent cannot see it.
_PAUSE_SECONDS = 0.1


class Launcher:
    def __init__(
        self, settings: Callable[[], dict[str, Any]], neighbour: Callable[[], int | None]
    ) -> None:
        """`neighbour` returns the process whose namespaces the server joins, if any."""
        self._settings, self._neighbour = settings, neighbour
        self._published: dict[str, Any] | None = None  # None while no server runs
        self._lock = threading.Lock()

    def listen(self, address: str, host: str) -> None:
        _DIRECTORY.mkdir(0o700)
        listener = socket.create_server((address, PORT), backlog=256)
        threading.Thread(target=self._serve_on_demand, args=(listener, host), daemon=True).start()

    def refresh(self) -> None:
        """Tell a running server of a new environment, or of a restore."""
        with self._lock:
            if self._published is not None:
                self._publish()

    def holds(self) -> int:
        """Count the commands that keep the instance awake."""
        with contextlib.suppress(FileNotFoundError):
            return int((_DIRECTORY / HOLDS).read_text()) if self._published else 0
        return 0

    def _publish(self) -> None:
        if (settings := self._settings()) != self._published:
            filesystem.replace(_DIRECTORY / SETTINGS, json.dumps(settings))
            self._published = settings

    def _serve_on_demand(self, listener: socket.socket, host: str) -> None:
        """If the server cannot start, as without memory, the caller is turned away."""
        while select.select([listener], [], []):
            was_killed = False
            with contextlib.suppress(OSError, ValueError):
                was_killed = os.WIFSIGNALED(os.waitpid(self._start(listener, host), 0)[1])
            with self._lock:
                self._published = None
                (_DIRECTORY / HOLDS).unlink(missing_ok=True)
            if not was_killed and select.select([listener], [], [], 0)[0]:
                with contextlib.suppress(OSError):
                    listener.accept()[0].close()
            time.sleep(_PAUSE_SECONDS)

    def _start(self, listener: socket.socket, host: str) -> int:
        with self._lock:
            self._publish()
        with namespaces.for_child(self._neighbour(), as_first=False) as neighbour:
            if (pid := os.fork()) == 0:
                _become_server(listener, host, neighbour)
        return pid


def preload() -> None:
    """Import the server, so that every instance of a template finds it loaded."""
    from fleetspec.guest.workspace import server  # noqa: F401


def _become_server(listener: socket.socket, host: str, neighbour: int | None) -> NoReturn:
    try:
        gc.freeze()
        processes.join_agent()
        from fleetspec.guest.workspace import server

        # The supervisor's objects still name its descriptors, so their numbers must stay taken.
        nothing = os.open(os.devnull, os.O_RDONLY)
        for number in set(map(int, os.listdir("/proc/self/fd"))):
            if number not in (0, 1, 2, nothing, listener.fileno(), neighbour):
                os.dup2(nothing, number, inheritable=False)
        directory = os.open(_DIRECTORY, os.O_RDONLY)
        namespaces.enter(neighbour)
        sys.path.clear()  # From here on, those paths lead to the agent's files.
        server.serve(listener, host, directory)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
