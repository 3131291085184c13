"""Has systemd run the ingress, and gives its workers each release's settings and listeners.

The scheduler binds the ports and checks the certificate, so that it can refuse a release whole.
"""

import asyncio
import contextlib
import functools
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from fleetspec.contract import layout
from fleetspec.contract.ingress import Closing, Deadline, Settings
from fleetspec.scheduler.control.calls import Calls
from fleetspec.scheduler.ingress import peers, settings, tls
from fleetspec.scheduler.ingress.admission import Admission
from fleetspec.scheduler.ingress.questions import Questions
from fleetspec.scheduler.ingress.refusals import RejectionLog
from fleetspec.scheduler.ingress.workers import Worker
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system import metrics
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.ports import Listener, Ports
from fleetspec.scheduler.system.release import Release
from fleetspec.scheduler.system.systemd import Systemd

log = logging.getLogger(__name__)

START_SECONDS = 100.0

_CLAIM_SECONDS = 10
_APPLY_SECONDS = 30
_FINISH_SECONDS = 20
_JOURNAL = f"see `journalctl -u {layout.INGRESS_UNIT}`"


class IngressService:
    def __init__(
        self, manager: InstanceManager, calls: Calls, ports: Ports, systemd: Systemd, runtime: str
    ) -> None:
        self._manager, self._ports, self._systemd, self._runtime = manager, ports, systemd, runtime
        rejections = RejectionLog(manager.audit.pseudonyms)
        self._shared = (Admission(), Questions(manager, calls), rejections)
        self._workers: list[Worker] = []
        self._settings: Settings | None = None
        self._sockets: list[socket.socket] = []
        self._certificate: tls.Certificate | None = None
        self._takes_claims = self._is_closing = False
        self._changed_at = time.monotonic()  # when its settings changed, or a worker left
        self._listener = _listen(layout.INGRESS_SOCKET)
        asyncio.get_running_loop().add_reader(self._listener, self._accept)
        manager.hooks.vms_adopted.append(self._resume)
        manager.hooks.reloaded.append(self._await_settings)
        manager.hooks.problems.append(self._problems)
        manager.hooks.deadline_moved.append(self._give_deadline)
        manager.hooks.ask_peer = functools.partial(peers.ask, manager)
        metrics.CONNECTIONS.set_function(lambda: sum(each.connections for each in self._workers))

    async def collect_claims(self) -> None:
        """Hear from the workers that an earlier scheduler left, before anything can sleep."""
        if await self._systemd.is_active(layout.INGRESS_UNIT):
            if self._systemd.parked:
                await _until(self._has_every_worker, _CLAIM_SECONDS)
            else:  # The scheduler was stopped, and the workers would keep it from the ports.
                await self._systemd.stop(layout.INGRESS_UNIT)

    @contextlib.contextmanager
    def following(self, release: Release, *, is_reload: bool) -> Iterator[list[Listener]]:
        """Yield the listeners, to which the block must switch the ports."""
        config = release.host.ingress
        certificate = tls.load(release.directory) if config and config.tls else None
        # A certificate that expired while in use must block neither a start nor other changes.
        in_use = self._certificate.expires if self._certificate else None
        if is_reload and certificate and in_use != certificate.expires < time.time():
            day = time.strftime("%Y-%m-%d", time.gmtime(certificate.expires))
            message = f"`ingress.tls.cert` expired on {day}; give a current one"
            raise OperationError("invalid", message)
        new, listeners = settings.of(release, certificate), settings.listeners(release).values()
        yield list(listeners)
        self._settings = replace(new, number=self._settings.number + 1 if self._settings else 1)
        self._sockets = list(map(self._ports.socket_of, listeners))
        self._certificate, self._changed_at = certificate, time.monotonic()
        metrics.CERTIFICATE_EXPIRY.set(certificate.expires if certificate else 0)
        self._resume()
        for worker in self._workers:
            self._give_settings(worker)
        unit = self._systemd.start if config else self._systemd.stop
        self._manager.tasks.spawn(unit(layout.INGRESS_UNIT))

    async def require_serving(self) -> None:
        await self._systemd.start(layout.INGRESS_UNIT)
        if not await _until(self._is_serving, START_SECONDS):
            raise OperationError("failed", f"the ingress did not start; {_JOURNAL}")

    async def finish_questions(self) -> None:
        self._is_closing = True
        for worker in self._workers:
            worker.link.send(Closing())
        await _until(lambda: not any(each.working for each in self._workers), _FINISH_SECONDS)

    async def finish(self) -> None:
        """The ingress outlasts a restart of the scheduler, but not a stop."""
        if await self._systemd.is_being_stopped(layout.SCHEDULER_UNIT):
            await self._systemd.stop(layout.INGRESS_UNIT)
        await _until(lambda: not any(each.leases.waking for each in self._workers), _FINISH_SECONDS)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()
        for worker in self._workers:
            worker.link.close()

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError):
            worker = Worker(self._manager, self._listener.accept()[0], self._shared, self._greet)
            self._workers.append(worker)
            worker.link.ended.add_done_callback(lambda _: self._forget(worker))
            if self._takes_claims:
                worker.resume()

    def _forget(self, worker: Worker) -> None:
        self._workers.remove(worker)
        if worker.applied:
            self._changed_at = time.monotonic()

    def _greet(self, worker: Worker) -> None:
        if worker.hello and worker.hello.runtime != self._runtime:
            log.warning("the ingress is of another release, so it is restarted")
            self._manager.tasks.spawn(self._systemd.restart(layout.INGRESS_UNIT))
        self._give_deadline()
        self._give_settings(worker)

    def _give_deadline(self) -> None:
        until = self._manager.registry.deadline
        for worker in self._workers:
            if worker.hello and worker.hello.runtime == self._runtime:
                worker.link.send(Deadline(until=None if until == math.inf else until))

    def _resume(self) -> None:
        self._takes_claims = True
        for worker in self._workers:
            worker.resume()

    def _give_settings(self, worker: Worker) -> None:
        if self._settings and worker.hello and not self._is_closing:
            worker.link.send(self._settings, *self._sockets)

    def _has_every_worker(self) -> bool:
        hellos = [worker.hello for worker in self._workers if worker.hello]
        return bool(hellos) and len(hellos) >= hellos[0].workers

    def _lagging(self) -> list[Worker]:
        number = self._settings.number if self._settings else 0
        return [worker for worker in self._workers if worker.applied != number]

    def _is_serving(self) -> bool:
        return self._has_every_worker() and not self._lagging()

    async def _await_settings(self) -> None:
        """A reload ends only when no worker takes a token that it removed."""
        if not await _until(lambda: not self._lagging(), _APPLY_SECONDS):
            log.error("a worker of the ingress does not answer, so the ingress is restarted")
            await self._systemd.restart(layout.INGRESS_UNIT)

    def _problems(self) -> list[str]:
        is_late = time.monotonic() > self._changed_at + START_SECONDS
        if self._sockets and is_late and not self._has_every_worker():
            return [f"its ingress is not running; {_JOURNAL}, or run `fleetspec apply`"]
        return []


def _listen(path: str) -> socket.socket:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    os.chmod(path, 0o600)
    os.chown(path, layout.INGRESS_UID, -1)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


async def _until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    return condition()
