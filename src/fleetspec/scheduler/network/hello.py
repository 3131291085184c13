"""Waits for the TLS hello of a guest's connection, before any byte of it is relayed."""

import contextlib
import select
import socket
from collections.abc import Callable

from fleetspec.scheduler.network import tls
from fleetspec.scheduler.network.poller import Poller

_GUEST_EVENTS = select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLET


def await_name(
    poller: Poller,
    guest: socket.socket,
    server: socket.socket,
    named: Callable[[str], object],
    failed: Callable[[str | None], None],
) -> None:
    """`failed` gets the cause, or None if one end gave up, and must close both sockets.

    The hello stays in the socket, so the relay or the next scheduler can read it again.
    """

    def read_guest(events: int) -> None:
        try:
            name = tls.server_name(guest.recv(tls.MAX_HELLO_BYTES, socket.MSG_PEEK))
        except BlockingIOError:
            return
        except OSError:
            failed(None)
        except ValueError as error:
            failed(str(error))
        else:
            if name:
                poller.watch(guest, select.EPOLLET, lambda _: None)
                named(name)
            elif events & select.EPOLLRDHUP:
                failed(None)

    def read_server(_: int) -> None:
        """A TLS server says nothing first, so this one has closed or speaks another protocol."""
        said = b""
        with contextlib.suppress(OSError):
            said = server.recv(1, socket.MSG_PEEK)
        failed("the server there does not speak TLS" if said else None)

    poller.watch(guest, _GUEST_EVENTS, read_guest)
    poller.watch(server, select.EPOLLIN, read_server)
