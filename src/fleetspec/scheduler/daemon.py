"""The scheduler's process. It may die at any moment: VMs live on, and the next one adopts them."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from aiohttp import web

from fleetspec.contract import layout
from fleetspec.scheduler.control import server
from fleetspec.scheduler.control.exporter import Exporter
from fleetspec.scheduler.lifecycle import network_policy, shutdown
from fleetspec.scheduler.system import logs, release
from fleetspec.scheduler.system.errors import OperationError, harmless
from fleetspec.scheduler.system.ports import Ports
from fleetspec.scheduler.system.systemd import Systemd
from fleetspec.scheduler.wiring import Scheduler

if TYPE_CHECKING:
    from fleetspec.scheduler.ingress.server import Ingress

log = logging.getLogger(__name__)

_FINISH_SECONDS = 20


class Listeners:
    """The host's TCP ports. The ingress is loaded with the first release that has one."""

    def __init__(self, scheduler: Scheduler, ports: Ports, runtime: str) -> None:
        self._scheduler, self._ports = scheduler, ports
        self._exporter = Exporter(scheduler.manager, runtime)
        self._ingress: Ingress | None = None

    @contextlib.contextmanager
    def following(self, new: release.Release) -> Iterator[None]:
        if any(tenant.approver_tokens for tenant in new.tenants.values()):
            from fleetspec.scheduler.actions import approvers

            approvers.check_tokens(new)
        if self._ingress is None and (new.host.ingress or new.host.peers):
            from fleetspec.scheduler import ingress_backend

            self._ingress = ingress_backend.new_ingress(self._scheduler)
        listeners = self._exporter.listeners(new)
        with contextlib.ExitStack() as stack:
            if self._ingress:
                is_reload = new is not self._scheduler.manager.release
                stack.enter_context(self._ingress.following(new, is_reload=is_reload))
                listeners = self._ingress.listeners(new) + listeners
            with self._ports.switching(listeners):
                yield

    async def finish(self) -> None:
        self._ports.stop_accepting()
        if self._ingress:
            await self._ingress.finish()


def main(runtime: str) -> None:
    os.umask(0o077)
    journal = logs.begin()
    try:
        asyncio.run(_serve(runtime, journal))
    except OperationError as error:
        # Not as a datagram: the journal may not find the unit of a sender that has exited.
        sys.exit(f"<3>{harmless(journal.conceal(str(error)))}")


async def _serve(runtime: str, journal: logs.JournalHandler) -> None:
    loop = asyncio.get_running_loop()
    # The slots bound the work; the pool must not be a second, unfair queue.
    loop.set_default_executor(ThreadPoolExecutor(2 * (os.cpu_count() or 1) + 16))
    stopping = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    systemd = Systemd()

    scheduler = Scheduler(Path(layout.CURRENT), runtime)
    manager = scheduler.manager
    journal.conceal = manager.audit.pseudonyms.conceal
    listeners = Listeners(scheduler, Ports(systemd), runtime)
    manager.hooks.reload.append(listeners.following)
    with listeners.following(manager.release):
        gc.freeze()  # What was imported never becomes garbage, and walking it delays wakes.
        await scheduler.start()

    runner = web.AppRunner(
        server.application(manager, None, scheduler.calls),
        access_log=None,
        auto_decompress=False,
        shutdown_timeout=_FINISH_SECONDS,
    )
    await runner.setup()
    await web.SockSite(runner, systemd.activated[0]).start()
    systemd.ready()
    manager.tasks.supervise("watchdog", systemd.feed_watchdog_forever)
    log.info("serving release %s", manager.release.digest)

    await stopping.wait()
    manager.ledger.is_closing = True
    sending = asyncio.create_task(scheduler.gateway.finish()) if scheduler.gateway else None
    for instance in list(manager.registry.loaded.values()):
        if instance.held_callers:  # no reply can come in time
            instance.held_callers.hang_up()
            instance.held_callers = None
    # Operators' calls end first, so that no application queues behind a slow one.
    await asyncio.wait([asyncio.create_task(runner.cleanup())], timeout=_FINISH_SECONDS)
    await listeners.finish()
    if sending:
        await sending
    if manager.database.counts.may_run and await systemd.is_shutting_down():
        manager.tasks.spawn(systemd.ask_for_time_forever())
        for name, cause in (await shutdown.close(manager)).items():
            log.error("%s was not saved before the shutdown: %s", name, cause)
    await manager.retry_unsaved()
    await manager.metering.write()
    await manager.ledger.settled()
    await manager.database.settled()
    network_policy.hand_over(manager)
    # Work under way is dropped as a crash would drop it, so there is one way to recover, not
    # two. Unwinding it would run clean-up that does not know what has been committed.
    os._exit(0)
