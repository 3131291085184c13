"""The TCP ports that the scheduler binds. They change together or not at all."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fleetspec.scheduler.system.errors import OperationError, describe
from fleetspec.scheduler.system.systemd import Systemd

log = logging.getLogger(__name__)

_BACKLOG = 4096
_ACCEPTED_AT_ONCE = 32
_Address = tuple[str, int]


@dataclass(frozen=True)
class Listener:
    setting: str  # the spec's key for it
    address: str | None  # None: every address
    port: int
    welcome: Callable[[socket.socket], None] | None = None  # None: another process accepts
    port_key: str = "port"


class Ports:
    def __init__(self, systemd: Systemd) -> None:
        self._systemd = systemd
        self._sockets = {_bound_to(listener): listener for listener in systemd.parked}
        self._served: dict[_Address, Listener] = {}
        self._stopped = False

    @contextlib.contextmanager
    def switching(self, listeners: list[Listener]) -> Iterator[None]:
        """Bind the ports on entry, and serve them once the block has succeeded."""
        wanted = {_address_of(listener): listener for listener in listeners}
        with contextlib.ExitStack() as undo:
            new = {
                address: undo.enter_context(self._bind(address, listener))
                for address, listener in wanted.items()
                if address not in self._sockets
            }
            yield
            undo.pop_all()
        for address in self._sockets.keys() - wanted.keys():
            self._close(address)
        self._sockets |= new
        self._served = wanted
        for address, listener in self._sockets.items():
            if address in new:
                self._systemd.park(listener)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)
            listener.setblocking(False)
            asyncio.get_running_loop().remove_reader(listener)
            self._watch(address)

    def socket_of(self, listener: Listener) -> socket.socket:
        return self._sockets[_address_of(listener)]

    def stop_accepting(self) -> None:
        """Leave new callers queued in the kernel for the next scheduler."""
        self._stopped = True
        for listener in self._sockets.values():
            asyncio.get_running_loop().remove_reader(listener)

    def _bind(self, address: _Address, listener: Listener) -> socket.socket:
        # Moving to another address on the same port would collide with our own listener.
        ours = [old for (_, port), old in self._sockets.items() if port == listener.port]
        for old in ours:
            old.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        try:
            return socket.create_server(
                address,
                family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET,
                backlog=_BACKLOG,
                reuse_port=bool(ours),
                dualstack_ipv6=address[0] == "::",
            )
        except OSError as error:
            cause = {
                errno.EADDRINUSE: "another program has the port; stop it, or change "
                f"`{listener.setting}.{listener.port_key}`",
                errno.EADDRNOTAVAIL: "this host does not have that address; change "
                f"`{listener.setting}.address`",
            }.get(error.errno or 0, describe(error))
            where = f"port {listener.port} of {listener.address or 'every address'}"
            message = f"{listener.setting} cannot listen on {where}: {cause}"
            raise OperationError("conflict", message) from None

    def _watch(self, address: _Address) -> None:
        if address in self._sockets and self._served[address].welcome and not self._stopped:
            asyncio.get_running_loop().add_reader(self._sockets[address], self._accept, address)

    def _accept(self, address: _Address) -> None:
        listener, welcome = self._sockets[address], self._served[address].welcome
        assert welcome is not None
        for _ in range(_ACCEPTED_AT_ONCE):
            try:
                connection = listener.accept()[0]
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # out of descriptors or memory, and still readable
                log.error("port %d accepts nothing for a second: %s", address[1], describe(error))
                loop = asyncio.get_running_loop()
                loop.remove_reader(listener)
                loop.call_later(1, self._watch, address)
                return
            welcome(connection)

    def _close(self, address: _Address) -> None:
        with self._sockets.pop(address) as listener, contextlib.suppress(OSError):
            asyncio.get_running_loop().remove_reader(listener)
            self._systemd.unpark(listener)
            listener.shutdown(socket.SHUT_RDWR)  # at once, whoever else still holds it


def _address_of(listener: Listener) -> _Address:
    everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    return str(ipaddress.ip_address(listener.address or everywhere)), listener.port


def _bound_to(listener: socket.socket) -> _Address:
    address, port, *_ = listener.getsockname()
    return str(ipaddress.ip_address(address)), port
