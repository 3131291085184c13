"""The scheduler's process. It may die at any moment: VMs live on, and the next one adopts them."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiohttp import web

from fleetspec.contract import layout
from fleetspec.scheduler.control import server
from fleetspec.scheduler.lifecycle import recovery, upkeep
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.system import release
from fleetspec.scheduler.system.refusal import Refused

log = logging.getLogger(__name__)

_SOCKET_FROM_SYSTEMD = 3
_FINISH_SECONDS = 20


class _JournalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        priority = {"DEBUG": 7, "INFO": 6, "WARNING": 4}.get(record.levelname, 3)
        return f"<{priority}>{super().format(record)}"


def main(runtime: str) -> None:
    os.umask(0o077)
    handler = logging.StreamHandler()
    handler.setFormatter(_JournalFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    if os.environ.get("FLEETSPEC_DEBUG"):
        logging.getLogger("fleetspec").setLevel(logging.DEBUG)
    gc.freeze()  # what was imported never becomes garbage, and walking it delays wakes
    try:
        asyncio.run(_serve(runtime))
    except Refused as error:
        log.error("%s", error)
        sys.exit(1)


async def _serve(runtime: str) -> None:
    loop = asyncio.get_running_loop()
    # The slots bound the work; the pool must not be a second, unfair queue.
    loop.set_default_executor(ThreadPoolExecutor(2 * (os.cpu_count() or 1) + 16))
    stopping = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    listener = socket.socket(fileno=_SOCKET_FROM_SYSTEMD)
    listener.set_inheritable(False)

    host = Host(release.load(Path(layout.CURRENT)), runtime)
    await recovery.recover(host)
    host.spawn(host.storage.empty_trash_forever())
    host.spawn(upkeep.follow_policies_forever(host))
    host.spawn(upkeep.collect_forever(host))

    runner = web.AppRunner(
        server.application(host),
        access_log=None,
        auto_decompress=False,
        shutdown_timeout=_FINISH_SECONDS,
    )
    await runner.setup()
    await web.SockSite(runner, listener).start()
    _tell_systemd(b"READY=1")
    log.info("serving release %s", host.release.digest)

    await stopping.wait()
    await runner.cleanup()
    await host.database.settled()
    # Work under way is dropped as a crash would drop it, so there is one way to recover, not
    # two. Unwinding it would run clean-up that does not know what has been committed.
    os._exit(0)


def _tell_systemd(message: bytes) -> None:
    if address := os.environ.pop("NOTIFY_SOCKET", None):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify:
            notify.sendto(message, "\0" + address[1:] if address.startswith("@") else address)
