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
from fleetspec.scheduler.system.errors import OperationError, harmless, logged
from fleetspec.scheduler.system.ports import Ports
from fleetspec.scheduler.system.systemd import Systemd
from fleetspec.scheduler.wiring import Scheduler

if TYPE_CHECKING:
    from fleetspec.scheduler.ingress.service import IngressService

log = logging.getLogger(__name__)

_FINISH_SECONDS = 20


class Listeners:
    """The host's TCP ports. The ingress's side is loaded with the first release that has one."""

    def __init__(self, scheduler: Scheduler, systemd: Systemd, runtime: str) -> None:
        self._scheduler, self._systemd, self._runtime = scheduler, systemd, runtime
        self.ports, self._exporter = Ports(systemd), Exporter(scheduler.manager, runtime)
        self.ingress: IngressService | None = None
        scheduler.manager.hooks.reload.append(self.following)

    async def start_scheduler(self) -> None:
        current = self._scheduler.manager.release
        if ingress := self._load_ingress(current):
            await ingress.collect_claims()
        with self.following(current):
            gc.freeze()  # What was imported never becomes garbage, and walking it delays wakes.
            await self._scheduler.start()

    @contextlib.contextmanager
    def following(self, new: release.Release) -> Iterator[None]:
        if any(tenant.approver_tokens for tenant in new.tenants.values()):
            from fleetspec.scheduler.actions import approvers

            approvers.check_tokens(new)
        listeners = self._exporter.listeners(new)
        with contextlib.ExitStack() as stack:
            if ingress := self._load_ingress(new):
                is_reload = new is not self._scheduler.manager.release
                listeners += stack.enter_context(ingress.following(new, is_reload=is_reload))
            with self.ports.switching(listeners):
                yield

    def _load_ingress(self, new: release.Release) -> "IngressService | None":
        if self.ingress is None and new.host.ingress:
            from fleetspec.scheduler.ingress.service import IngressService

            manager, calls = self._scheduler.manager, self._scheduler.calls
            self.ingress = IngressService(manager, calls, self.ports, self._systemd, self._runtime)
            calls.require_ingress = self.ingress.require_serving
        return self.ingress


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
    listeners = Listeners(scheduler, systemd, runtime)
    await listeners.start_scheduler()

    runner = web.AppRunner(
        server.application(manager, scheduler.calls),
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
    # Leases are still granted meanwhile, so that no application queues behind a slow call.
    calls = [
        runner.cleanup(),
        *([listeners.ingress.finish_questions()] if listeners.ingress else []),
    ]
    await asyncio.wait(map(asyncio.create_task, calls), timeout=_FINISH_SECONDS)
    listeners.ports.stop_accepting()
    if listeners.ingress:
        await listeners.ingress.finish()
    if sending:
        await sending
    if (
        manager.database.counts.may_run or manager.hooks.closed
    ) and await systemd.is_shutting_down():
        manager.tasks.spawn(systemd.ask_for_time_forever())
        for name, cause in (await shutdown.close(manager)).items():
            log.error("%s was not saved before the shutdown: %s", name, cause)
    with logged(log):
        await manager.vmm.close()
    await manager.retry_unsaved()
    await manager.metering.write()
    await manager.ledger.settled()
    await manager.database.settled()
    network_policy.hand_over(manager)
    # Work under way is dropped as a crash would drop it, so there is one way to recover, not
    # two. Unwinding it would run clean-up that does not know what has been committed.
    os._exit(0)
