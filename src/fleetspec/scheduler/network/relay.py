"""Joins a guest's connection to the one that the host opened for it."""

import contextlib
import select
import socket
import struct
import time
from collections.abc import Callable

from fleetspec.scheduler.network.poller import Poller
from fleetspec.scheduler.network.traffic import Flow

_EVENTS = select.EPOLLIN | select.EPOLLOUT | select.EPOLLET
_SO_RCVBUFFORCE = 33
_UNSENT_BYTES = 2**17
_PROBE_SECONDS = 60

# Bytes are only peeked at until they are sent, so one buffer serves every connection.
_buffer = memoryview(bytearray(2**18))


def tune(sock: socket.socket, window: int) -> None:
    """Bound the socket's kernel buffers. Accepted sockets inherit their listener's settings."""
    sock.setblocking(False)
    sock.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, window)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The guest's own keep-alive probes end at the proxy.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
    # If the scheduler dies, a broken stream must not look like one that ended.
    _reset_on_close(sock, True)


class Relay:
    """`ended` is called when there is nothing more to pass on, and must close both sockets."""

    def __init__(
        self,
        poller: Poller,
        guest: socket.socket,
        server: socket.socket,
        flow: Flow,
        ended: Callable[[], None],
    ) -> None:
        self._poller = poller
        self._sockets = (guest, server)
        self._flow = flow
        self._ended = ended
        # The server's side is read first, so that its last bytes arrive before a write fails.
        self._open = [(server, guest), (guest, server)]
        for sock in self._sockets:
            poller.watch(sock, _EVENTS, self._pump)

    def _pump(self, events: int) -> None:
        try:
            moved = [self._move(*direction) for direction in tuple(self._open)]
        except OSError:
            return self._ended()
        if not self._open:
            for sock in self._sockets:
                _reset_on_close(sock, False)
            return self._ended()
        if any(moved):
            # There may be more, but it waits for its turn.
            for sock in self._sockets:
                self._poller.watch(sock, _EVENTS, self._pump)
        elif events & select.EPOLLERR:
            return self._ended()
        return None

    def _move(self, source: socket.socket, sink: socket.socket) -> bool:
        with contextlib.suppress(BlockingIOError):
            count = source.recv_into(_buffer, 0, socket.MSG_PEEK)
            sent = sink.send(_buffer[:count]) if count else 0
            from_guest = source is self._sockets[0]
            self._flow.passed(_buffer[:sent], time.monotonic(), from_guest=from_guest)
            if sent:
                source.recv_into(_buffer, sent, socket.MSG_TRUNC)
                return True
            # An earlier scheduler may have done so. A reset shows when the sink is next read.
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_WR)
            self._open.remove((source, sink))
        return False


def _reset_on_close(sock: socket.socket, reset: bool) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
