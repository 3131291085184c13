"""Starts the worker process and sends it requests. The worker exits when its input closes."""

import asyncio
import contextlib
import itertools
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from fleetspec.scheduler.stores.records import Store, StoreError
from fleetspec.scheduler.stores.wire import MAX_LINE_BYTES, Operation, Reply, Request

# The worker enforces deadlines itself. These extra seconds cover its start-up; then it is killed.
_GRACE = 60
_START = (
    "import sys; sys.pycache_prefix = sys.argv[1] or None; sys.path[:] = sys.argv[2:]; "
    "from fleetspec.scheduler.stores.worker import main; main()"
)


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process, path: list[str]) -> None:
        self.process = process
        self.path = path
        self.users = 0
        self.retired = False
        self.waiting: dict[int, asyncio.Future[Reply | None]] = {}
        self.timer: asyncio.TimerHandle | None = None
        self.reader = asyncio.create_task(self._read())

    def send(self, request: Request) -> None:
        assert self.process.stdin
        if not self.process.stdin.is_closing():
            self.process.stdin.write(msgspec.json.encode(request) + b"\n")

    def stop(self) -> None:
        assert self.process.stdin
        self.retired = True
        self.process.stdin.close()

    def kill(self) -> None:
        self.retired = True
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()

    async def ask(self, request: Request) -> Any:
        names = ", ".join(store.name for store in request.stores)
        reply = None
        if not self.reader.done():
            answer = self.waiting[request.id] = asyncio.get_running_loop().create_future()
            self.send(request)
            try:
                reply = await asyncio.wait_for(answer, request.seconds + _GRACE)
            except TimeoutError:
                self.kill()
            except asyncio.CancelledError:
                self.send(Request(id=0, operation="cancel", parent_id=request.id))
                raise
            finally:
                del self.waiting[request.id]
        if reply is None:
            raise StoreError("unavailable", names, "the store worker ended or hung; try again")
        if failure := reply.failure:
            raise StoreError(failure.code, failure.store, failure.message)
        return reply.result

    async def _read(self) -> None:
        assert self.process.stdout
        try:
            while (line := await self.process.stdout.readline()).endswith(b"\n"):
                reply = msgspec.json.decode(line, type=Reply)
                if (answer := self.waiting.get(reply.id)) and not answer.done():
                    answer.set_result(reply)
        finally:
            self.stop()
            await self.process.wait()
            for answer in self.waiting.values():
                if not answer.done():
                    answer.set_result(None)


class Link:
    def __init__(self, libraries: Callable[[], Iterable[Path]], idle: float) -> None:
        self._libraries = libraries
        self._idle = idle
        self._workers: list[_Worker] = []  # only the last takes new work
        self._capture_workers: dict[int, _Worker] = {}
        self._starting = asyncio.Lock()
        self._ids = itertools.count(1)
        self.blocked_reason: str | None = None  # if set, every call fails with this message

    async def call(
        self,
        operation: Operation,
        stores: Sequence[Store],
        seconds: float,
        *,
        parent_id: int = 0,
        **arguments: object,
    ) -> Any:
        """Returns the operation's result. With no stores, it returns None and starts no worker."""
        if not stores:
            return None
        request = self._request(
            operation, stores, seconds, arguments=arguments, parent_id=parent_id
        )
        if parent_id:
            return await self._capture_workers[parent_id].ask(request)
        async with self._worker() as worker:
            return await worker.ask(request)

    @contextlib.asynccontextmanager
    async def holding_open(
        self, operation: Operation, stores: Sequence[Store], seconds: float, **arguments: object
    ) -> AsyncIterator[int]:
        """Makes a call whose connections stay open. Yields the `parent_id` for follow-up calls."""
        if not stores:
            yield 0
            return
        request = self._request(operation, stores, seconds, arguments=arguments)
        async with self._worker() as worker:
            self._capture_workers[request.id] = worker
            try:
                await worker.ask(request)
                yield request.id
            finally:
                del self._capture_workers[request.id]
                worker.send(Request(id=0, operation="cancel", parent_id=request.id))

    async def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            await asyncio.wait([worker.reader], timeout=5)
            worker.kill()
            await worker.reader

    def _request(
        self, operation: Operation, stores: Sequence[Store], seconds: float, **fields: Any
    ) -> Request:
        if self.blocked_reason:
            raise StoreError("unavailable", stores[0].name, self.blocked_reason)
        return Request(
            id=next(self._ids), operation=operation, seconds=seconds, stores=tuple(stores), **fields
        )

    @contextlib.asynccontextmanager
    async def _worker(self) -> AsyncIterator[_Worker]:
        async with self._starting:
            worker = await self._current()
        worker.users += 1
        if worker.timer:
            worker.timer.cancel()
        try:
            yield worker
        finally:
            worker.users -= 1
            if not worker.users:
                worker.timer = asyncio.get_running_loop().call_later(self._idle, worker.stop)

    async def _current(self) -> _Worker:
        path = [*sys.path, *map(str, self._libraries())]
        self._workers = [worker for worker in self._workers if not worker.reader.done()]
        if not self._workers or self._workers[-1].retired or self._workers[-1].path != path:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-IS", "-c", _START, sys.pycache_prefix or "", *path),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                limit=MAX_LINE_BYTES,
            )
            self._workers.append(_Worker(process, path))
        return self._workers[-1]
