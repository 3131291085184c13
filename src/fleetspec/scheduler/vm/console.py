"""The end of what a guest's console and its Firecracker have printed."""

import asyncio
import contextlib
import os
from pathlib import Path

_TAIL_BYTES = 16384  # A kernel's panic fits, with its stack trace.
# One read empties the pipe, and the pause after it bounds the work that a guest can cause.
_PIPE_BYTES = 65536
_REST_SECONDS = 0.25


class Console:
    """Drains a named pipe, because Firecracker drops all that it prints into a full one."""

    def __init__(self) -> None:
        self.descriptor = -1
        self._tail = b""
        self._rest: asyncio.TimerHandle | None = None

    def open(self, pipe: Path) -> None:
        self._loop = asyncio.get_running_loop()
        self.descriptor = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
        self._listen()

    def tail(self) -> bytes:
        with contextlib.suppress(OSError):  # It is empty, or closed.
            self._tail = (self._tail + os.read(self.descriptor, _PIPE_BYTES))[-_TAIL_BYTES:]
        return self._tail

    def close(self) -> None:
        """Stop draining. The tail can still be read."""
        if self.descriptor >= 0:
            self.tail()
            if self._rest:
                self._rest.cancel()
            self._loop.remove_reader(self.descriptor)
            os.close(self.descriptor)
            self.descriptor = -1

    def _listen(self) -> None:
        self._loop.add_reader(self.descriptor, self._drain)

    def _drain(self) -> None:
        self.tail()
        self._loop.remove_reader(self.descriptor)
        self._rest = self._loop.call_later(_REST_SECONDS, self._listen)
