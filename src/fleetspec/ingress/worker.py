"""One process of the ingress. It accepts callers on the sockets that the scheduler hands it."""

import asyncio
import logging
import socket
import ssl

from fleetspec.contract.ingress import Load, Settings
from fleetspec.ingress.scheduler import Scheduler
from fleetspec.ingress.server import Server
from fleetspec.ingress.throttle import Throttle
from fleetspec.relay import tls

log = logging.getLogger(__name__)

_REPORT_SECONDS = 1


class Worker:
    def __init__(self, path: str, runtime: str, workers: int, throttle: Throttle) -> None:
        self._scheduler = Scheduler(path, runtime, workers, self._follow)
        self._server = Server(self._scheduler, throttle)
        self._connections = self._server.connections
        self._listeners: dict[socket.socket, ssl.SSLContext | None] = {}
        self._is_finishing = False

    async def run(self) -> None:
        try:
            await asyncio.gather(self._scheduler.stay_linked(), self._report_load())
        finally:
            self._close_listeners()
            await self._server.peers.close()

    async def finish(self) -> None:
        """Leave new callers queued in the kernel for the next worker, and serve the others."""
        self._is_finishing = True
        self._close_listeners()
        await self._server.finish()

    def _follow(self, settings: Settings, sockets: list[socket.socket]) -> None:
        self._server.follow(settings)
        self._connections.keep_alive = settings.keep_alive
        self._close_listeners()
        public = tls.for_applications(*settings.tls) if settings.tls else None
        for kind, listener in zip(settings.listeners, sockets, strict=True):
            listener.setblocking(False)
            self._listeners[listener] = self._server.peers.listening if kind == "peers" else public
            self._watch(listener)

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners and not self._is_finishing:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        """Accept one caller, so that the next goes to whichever worker is free."""
        try:
            accepted = listener.accept()[0]
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:  # It stays readable, as when descriptors have run out.
            log.error("a port accepts nothing for a second: %s", error.strerror)
            loop = asyncio.get_running_loop()
            loop.remove_reader(listener)
            loop.call_later(1, self._watch, listener)
            return
        self._connections.welcome(accepted, self._listeners[listener])

    def _close_listeners(self) -> None:
        while self._listeners:
            with self._listeners.popitem()[0] as listener:
                asyncio.get_running_loop().remove_reader(listener)

    async def _report_load(self) -> None:
        reported = 0
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            if reported or self._connections.count:
                reported = self._connections.count
                self._scheduler.report(Load(connections=reported))
