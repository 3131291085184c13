"""Forwards TCP connections from this machine's loopback to a port of an instance."""

import contextlib
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import NoReturn

from fleetspec.client.workspace import Workspace
from fleetspec.contract.workspace import PIECE_BYTES, Done, new_id
from fleetspec.errors import FleetspecError

_RESET = b"\1\0\0\0\0\0\0\0"  # SO_LINGER, with no time to linger


class Forwarder:
    def __init__(self, place: Workspace, warn: Callable[[str], None]) -> None:
        self._place, self._warn = place, warn
        self._spare: deque[Workspace] = deque()  # Each has an SSH channel, which is slow to open.

    def serve(self, listener: socket.socket, port: int) -> NoReturn:
        while True:
            caller = listener.accept()[0]
            threading.Thread(target=self._forward, args=(caller, port), daemon=True).start()

    def _forward(self, caller: socket.socket, port: int) -> None:
        own = new_id()
        with caller, self._borrowed(caller) as place:
            place.call("connect", Done, id=own, port=port)
            threading.Thread(target=self._send, args=(caller, own), daemon=True).start()
            try:
                for _, data in place.follow("connection", own, passive=True):
                    caller.sendall(data)
            finally:
                place.forget("connection", own)
                caller.shutdown(socket.SHUT_RD)

    def _send(self, caller: socket.socket, own: str) -> None:
        with self._borrowed(caller) as place:
            try:
                place.feed("connection", own, iter(lambda: caller.recv(PIECE_BYTES), b""))
            except OSError:
                place.forget("connection", own)

    @contextlib.contextmanager
    def _borrowed(self, caller: socket.socket) -> Iterator[Workspace]:
        """After a failure the caller is reset, so that it does not take what it got for all."""
        try:
            place = self._spare.pop()
        except IndexError:
            place = self._place.another()
        try:
            yield place
        except FleetspecError as error:
            if getattr(error, "code", "") != "not_found":  # The caller had left.
                self._warn(str(error))
            with contextlib.suppress(OSError):
                caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
                caller.shutdown(socket.SHUT_RD)
        except OSError:
            pass  # The caller has left.
        finally:
            self._spare.append(place)
