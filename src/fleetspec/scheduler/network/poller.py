"""One VM's sockets, served on a bounded share of the scheduler's time."""

import asyncio
import contextlib
import select
import socket
import time
from collections.abc import Callable, Iterator

SHARE = 0.25  # of one CPU

_BURST_SECONDS = 0.05
_EVENTS_AT_ONCE = 16


class Poller:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._paid_until = 0.0  # when its share will have made up for the time used so far
        self._resting: asyncio.TimerHandle | None = None
        self._resume()

    def watch(self, sock: socket.socket, events: int, handler: Callable[[int], None]) -> None:
        """Watching again reports what is ready once more, even if only edges are asked for."""
        number = sock.fileno()
        (self._epoll.modify if number in self._handlers else self._epoll.register)(number, events)
        self._handlers[number] = handler

    def discard(self, sock: socket.socket) -> None:
        if self._handlers.pop(sock.fileno(), None):
            self._epoll.unregister(sock)
        sock.close()

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        """Charge the block's CPU time to the VM. Nothing may be awaited inside."""
        started = time.thread_time()
        try:
            yield
        finally:
            used = time.thread_time() - started
            self._paid_until = max(self._paid_until, self._loop.time()) + used / SHARE

    def close(self) -> None:
        if self._resting:
            self._resting.cancel()
        self._loop.remove_reader(self._epoll.fileno())
        self._epoll.close()

    def _resume(self) -> None:
        self._loop.add_reader(self._epoll.fileno(), self._serve)

    def _serve(self) -> None:
        rest = self._paid_until - self._loop.time() - _BURST_SECONDS / SHARE
        if rest > 0:
            self._loop.remove_reader(self._epoll.fileno())
            self._resting = self._loop.call_later(rest, self._resume)
            return
        with self.charged():
            ready = self._epoll.poll(0, _EVENTS_AT_ONCE)
            # One handler may close another's socket, and a third reuse its number.
            for number, events, handler in [(n, e, self._handlers[n]) for n, e in ready]:
                if self._handlers.get(number) == handler:
                    handler(events)
