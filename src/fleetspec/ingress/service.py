"""The ingress's first process. It gives up root, and keeps one worker running for each CPU."""

import asyncio
import gc
import logging
import os
import signal
import sys
import time
import traceback

from fleetspec.contract import layout
from fleetspec.ingress.throttle import Throttle
from fleetspec.ingress.worker import Worker

log = logging.getLogger(__name__)

_RESPAWN_SECONDS = 0.5
_WATCHDOG_SECONDS = 120


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """An exception's own text is left out, because it may hold a token or a user's key."""
        kind, _, trace = record.exc_info or (None, None, None)
        lines = [record.getMessage().partition("\n")[0], *traceback.format_tb(trace)]
        return f"<3>{''.join(lines)}{kind.__name__ if kind else ''}"


def main(runtime: str, path: str = layout.INGRESS_SOCKET) -> None:
    """Root was needed only to read the code, which is all imported by now."""
    os.setgroups([])
    os.setgid(layout.INGRESS_UID)
    os.setuid(layout.INGRESS_UID)
    logging.basicConfig()
    logging.root.handlers[0].setFormatter(_Formatter())
    count, throttle, workers = len(os.sched_getaffinity(0)), Throttle(), set[int]()
    # Once glibc has freed a block this large, it keeps as much for reuse. Otherwise it would return
    # each piece of a body to the kernel, and take page faults for the next.
    bytes(2**23)
    gc.freeze()  # The workers then share the pages of what was imported.
    # A handler could run between a fork and the note of its child.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGCHLD})
    while True:
        while len(workers) < count:
            if (pid := os.fork()) == 0:
                sys.exit(asyncio.run(_work(path, runtime, count, throttle)))
            workers.add(pid)
        if signal.sigwait({signal.SIGTERM, signal.SIGCHLD}) == signal.SIGTERM:
            break
        while workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            workers.remove(ended[0])
            log.error("a worker ended with status %d", os.waitstatus_to_exitcode(ended[1]))
        time.sleep(_RESPAWN_SECONDS)
    for pid in workers:
        os.kill(pid, signal.SIGTERM)
    for pid in workers:
        os.waitpid(pid, 0)


async def _work(path: str, runtime: str, count: int, throttle: Throttle) -> None:
    worker, stopping = Worker(path, runtime, count, throttle), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(worker.run())
        tasks.create_task(_feed_watchdog())
        await stopping.wait()
        await worker.finish()
        os._exit(0)


async def _feed_watchdog() -> None:
    """The alarm kills a worker whose event loop has stalled."""
    while True:
        signal.alarm(_WATCHDOG_SECONDS)
        await asyncio.sleep(_WATCHDOG_SECONDS / 12)
