"""A TCP connection to one of the guest's ports. Both its ends are here, so it outlasts a sleep."""

import contextlib
import socket
import threading

from fleetspec.guest.workspace.errors import Refusal
from fleetspec.guest.workspace.guard import GATEWAY
from fleetspec.guest.workspace.sessions import PATIENCE_SECONDS, PIECE, Session

_CONNECT_SECONDS = 10


class Connection(Session):
    kind = "connection"
    abandoned_after = 6 * PATIENCE_SECONDS

    def __init__(self, session_id: str) -> None:
        super().__init__(session_id, attached=True)
        self.patience = 6 * PATIENCE_SECONDS
        self._socket: socket.socket | None = None

    def open(self, port: int, own_address: str, *, is_guarded: bool) -> None:
        """A development server often listens on loopback alone, and on only one of its kinds."""
        if port == GATEWAY[1] and is_guarded:
            raise Refusal("denied", f"port {port} is the agent's way to its services")
        for address in ("127.0.0.1", "::1", own_address):
            with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
                family = socket.AF_INET6 if ":" in address else socket.AF_INET
                line = on_failure.enter_context(socket.socket(family))
                line.settimeout(_CONNECT_SECONDS)
                line.connect((address, port))
                line.settimeout(None)
                line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._socket = line
                threading.Thread(target=self._copy, args=(line,), daemon=True).start()
                on_failure.pop_all()
                return
        raise Refusal("closed", f"nothing listens on port {port} of the instance")

    def write(self, data: bytes) -> None:
        assert self._socket is not None
        try:
            self._socket.sendall(data)
        except OSError:
            raise Refusal("conflict", "the server has closed the connection") from None

    def close_input(self) -> None:
        with contextlib.suppress(OSError):
            if self._socket:
                self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        super().close()
        if self._socket:
            with contextlib.suppress(OSError), self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def _copy(self, line: socket.socket) -> None:
        try:
            while data := line.recv(PIECE):
                self.append("stdout", data)
        except OSError as error:
            self.finish({"status": 1, "error": error.strerror})
        self.finish({"status": 0})
