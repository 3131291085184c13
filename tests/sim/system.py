"""Points the standard library at the simulation: clocks, entropy, storage, SQLite and webhooks."""

import asyncio
import contextlib
import functools
import gc
import logging
import os
import random
import shutil
import sqlite3
import stat
import time
from pathlib import Path, PurePath
from types import SimpleNamespace
from unittest import mock

import aiohttp

from fleetspec.contract import layout
from tests.sim import bucket, internals, releases

_WRITES = ("INSERT", "UPDATE", "DELETE")
# Paths are immutable, and parsing the same ones again is the largest single cost of a schedule.
_join = functools.lru_cache(2**14, typed=True)(PurePath.__truediv__)


class _Connection(sqlite3.Connection):
    """Tells its host of each write, which the host may refuse."""

    def execute(self, sql, values=(), /):
        if sql.lstrip().startswith(_WRITES):
            self.host.before_write(self.name, sql)
        return super().execute(sql, values)


class _Journal(logging.Handler):
    def __init__(self, simulation):
        super().__init__()
        self._simulation = simulation

    def emit(self, record):
        self._simulation.note(record.getMessage())
        if record.exc_info:  # The scheduler logs a traceback only for what it did not expect.
            self._simulation.kernel.errors.append(record.exc_info[1])


def _chown(path, uid, _):
    """Lending a disk to the spare's uid changes its stamp, however coarse this machine's clock."""
    if uid in layout.SPARE_UIDS:
        status = Path(path).stat()
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 10**9))


@contextlib.contextmanager
def simulated(simulation, seed):
    kernel = simulation.kernel
    connect, chmod, gmtime = sqlite3.connect, os.chmod, time.gmtime

    def host_of(path):
        return simulation.hosts[
            os.fspath(path).removeprefix("file://").removeprefix(workspace).partition("/")[0]
        ]

    def open_database(path, **options):
        connection = connect(path, factory=_Connection, **options)
        connection.host, connection.name = host_of(path), Path(path).name
        connection.host.connections.append(connection)
        return connection

    def disk_usage(path):
        hardware = host_of(path).hardware
        return SimpleNamespace(free=hardware.free_storage, total=hardware.total_storage)

    async def run_program(*command, **_):
        assert command[:2] == ("nice", "find"), f"the simulator cannot run {command}"
        host_of(command[2]).empty_trash(Path(command[2]))
        return SimpleNamespace(wait=lambda: asyncio.sleep(0, 0))

    @contextlib.asynccontextmanager
    async def post(method, _url, *, json, **_):
        simulation.alerts.append(json)
        yield SimpleNamespace(ok=True, status=200, method=method, history=())

    workspace = f"{releases.workspace()}/"
    logger = logging.getLogger("fleetspec")
    replacements = [
        (PurePath, "__truediv__", _join),
        (logging, "_srcfile", None),  # This stops the search for each record's caller.
        (time, "time", kernel.wall_time),
        (time, "time_ns", lambda: int(kernel.wall_time() * 1e9)),
        (time, "monotonic", kernel.monotonic_time),
        (time, "gmtime", lambda at=None: gmtime(kernel.wall_time() if at is None else at)),
        (time, "sleep", lambda _: None),
        (os, "urandom", random.Random(f"entropy {seed}").randbytes),
        (os, "cpu_count", lambda: 4),
        (os, "fsync", lambda _: None),
        # The scheduler runs as root, which may give files away and write to read-only ones.
        (os, "chown", _chown),
        (os, "chmod", lambda path, mode, **options: chmod(path, mode | stat.S_IWUSR, **options)),
        (shutil, "disk_usage", disk_usage),
        (sqlite3, "connect", open_database),
        (asyncio, "create_subprocess_exec", run_program),
        (aiohttp, "request", post),
        (layout, "APPLY_LOCK", f"{workspace}apply.lock"),
        (layout, "RELEASES", str(releases.workspace().with_name("releases"))),
        (internals.failpoints, "handlers", [simulation.reach]),
        (internals.Bucket, "_store", bucket.Client(functools.partial(bucket.send, simulation))),
        (internals.membership, "boot_id", lambda: str(simulation.running_host.boots)),
        (logger, "handlers", [_Journal(simulation)]),
        (logger, "propagate", False),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(internals.without_gateway_socket())
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        # The scheduler holds instances weakly, so a collection at a random moment would show.
        gc.disable()
        gc.freeze()
        stack.callback(gc.enable)
        stack.callback(gc.unfreeze)
        stack.callback(gc.collect)
        yield
