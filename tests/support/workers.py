"""Stands for systemd, which would run the ingress. The real worker runs in this process."""

import asyncio
import contextlib
import os
from unittest import mock

from fleetspec.contract import layout
from fleetspec.ingress.throttle import Throttle
from fleetspec.ingress.worker import Worker


class FakeSystemd:
    def __init__(self):
        self.parked, self.calls, self.is_running = [], [], False

    def park(self, listener):
        self.parked.append(listener)

    def unpark(self, listener):
        self.parked.remove(listener)

    async def is_active(self, _):
        return self.is_running

    async def is_being_stopped(self, _):
        return False

    async def start(self, _):
        self.is_running = True

    async def stop(self, _):
        self.is_running = False

    async def restart(self, unit):
        self.calls.append(("restart", unit))


@contextlib.contextmanager
def link_socket():
    """Yield the path at which a scheduler that starts in the block listens for its workers."""
    path = f"/tmp/fleetspec-link-{os.urandom(8).hex()}"  # pytest's directories are too long.
    with mock.patch.multiple(layout, INGRESS_SOCKET=path), mock.patch.object(os, "chown"):
        yield path


def start_worker(path, runtime="runtime", workers=1, throttle=None):
    """Return the worker and its task."""
    worker = Worker(path, runtime, workers, throttle or Throttle())
    return worker, asyncio.ensure_future(worker.run())


async def stop_worker(task, path):
    task.cancel()
    await asyncio.wait([task])
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
