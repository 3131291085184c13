"""The process in which drivers run. It serves requests concurrently, until its input ends."""

import asyncio
import contextlib
import logging
import os
import sys
from pathlib import Path
from typing import Any

import msgspec

from fleetspec.scheduler.stores import batches, naming
from fleetspec.scheduler.stores.batches import Batch
from fleetspec.scheduler.stores.driver import Point
from fleetspec.scheduler.stores.records import Captured, StoreError
from fleetspec.scheduler.stores.wire import MAX_LINE_BYTES, Failure, Reply, Request

# After this many seconds, an abandoned capture releases its snapshot and locks.
_MAX_CAPTURE_SECONDS = 3600


class _Server:
    def __init__(self) -> None:
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._points: dict[int, list[tuple[Batch, Point]]] = {}

    async def serve(self) -> None:
        lines = asyncio.StreamReader(limit=MAX_LINE_BYTES)
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), sys.stdin
        )
        while (line := await lines.readline()).endswith(b"\n"):
            request = msgspec.json.decode(line, type=Request)
            if request.operation != "cancel":
                self._start(request)
            elif task := self._tasks.get(request.parent_id):
                task.cancel()
        for task in self._tasks.values():
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=2)

    def _start(self, request: Request) -> None:
        self._tasks[request.id] = asyncio.create_task(self._answer(request))
        self._tasks[request.id].add_done_callback(lambda _: self._tasks.pop(request.id))

    async def _answer(self, request: Request) -> None:
        try:
            async with contextlib.AsyncExitStack() as resources:
                _send(await self._reply(request, resources))
                if request.id in self._points:
                    await asyncio.sleep(_MAX_CAPTURE_SECONDS)
        finally:
            self._points.pop(request.id, None)

    async def _reply(self, request: Request, resources: contextlib.AsyncExitStack) -> Reply:
        try:
            with batches.translating_errors(request.stores):
                return Reply(id=request.id, result=await self._dispatch(request, resources))
        except StoreError as error:
            failure = Failure(code=error.code, store=error.store, message=error.message)
            return Reply(id=request.id, failure=failure)

    async def _dispatch(self, request: Request, resources: contextlib.AsyncExitStack) -> object:
        operation, arguments = request.operation, request.arguments
        if operation in ("fix", "copy"):
            return await self._continue_capture(request)
        # Importing drivers does not count toward the deadline.
        found = batches.by_driver(request.stores)
        deadline = batches.Deadline(request.seconds)
        results: Any = {}
        if operation == "connect":
            directory = Path(arguments["directory"])
            files = {s.name: directory / f"{naming.tag(s.name)}.capture" for s in request.stores}
            points = []
            for batch in found:
                opening = resources.enter_async_context(batch.driver.point(files))
                points.append((batch, await batch.run(opening, deadline)))
            self._points[request.id] = points
            return None
        for batch in found:
            results = await batch.run(_run_operation(batch, request, results), deadline)
        return results

    async def _continue_capture(self, request: Request) -> object:
        if (points := self._points.get(request.parent_id)) is None:
            message = "the capture expired; try again"
            raise StoreError("unavailable", request.stores[0].name, message)
        deadline = batches.Deadline(request.seconds)
        if request.operation == "copy":
            copies: dict[str, Captured] = {}
            for batch, point in points:
                copies |= await batch.run(point.copy(), deadline)
            return copies
        # The stores are fixed concurrently, because the VM stays paused until all are done.
        fixing = [
            asyncio.create_task(batch.run(point.fix(request.arguments["settle"]), deadline))
            for batch, point in points
        ]
        try:
            notes = await asyncio.gather(*fixing)
        finally:
            for task in fixing:
                task.cancel()
        return [f"{b.name}: {note}" for (b, _), note in zip(points, notes, strict=True) if note]


async def _run_operation(batch: Batch, request: Request, results: Any) -> object:
    driver, arguments = batch.driver, request.arguments
    match request.operation:
        case "grant":
            schemas = await driver.grant(**arguments)
            return results | {store.name: schemas or [] for store in batch.stores}
        case "marks":
            store, marks = batch.stores[0], await batch.module.marks(batch.stores[0])
            ids = {user: naming.instance_of(store, user) for user in marks}
            return {instance: marks[user] for user, instance in ids.items() if instance}
        case "erase" | "discard":
            await getattr(driver, request.operation)()
        case "stage" | "switch":
            captures = batch.captures(arguments["captures"])
            await getattr(driver, request.operation)(captures, arguments["token"])
        case "fingerprints":
            async with driver.point({}) as point:
                await point.fix(0)
                return results | {name: c.fingerprint for name, c in (await point.copy()).items()}
        case "vectors":
            return await batch.module.vector_columns(batch.stores[0])
        case "diff":
            before, after = Path(arguments["before"]), Path(arguments["after"])
            return await asyncio.to_thread(batch.module.diff, before, after, arguments["limit"])
    return None


def _send(reply: Reply) -> None:
    line = msgspec.json.encode(reply) + b"\n"
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


def main() -> None:
    logging.disable()  # A library's log messages could contain a URL.
    asyncio.new_event_loop().run_until_complete(_Server().serve())
    os._exit(0)  # A normal exit would wait for a running diff's thread.
