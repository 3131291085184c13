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
from fleetspec.scheduler.stores.wire import LONGEST_LINE, Failure, Reply, Request

# A capture whose caller never ends it would hold its snapshot and locks for ever.
_LONGEST_CAPTURE = 3600


class _Server:
    def __init__(self) -> None:
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._points: dict[int, list[tuple[Batch, Point]]] = {}

    async def serve(self) -> None:
        lines = asyncio.StreamReader(limit=LONGEST_LINE)
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), sys.stdin
        )
        while (line := await lines.readline()).endswith(b"\n"):
            request = msgspec.json.decode(line, type=Request)
            if request.operation != "cancel":
                self._start(request)
            elif task := self._tasks.get(request.about):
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
            async with contextlib.AsyncExitStack() as held:
                _send(await self._reply(request, held))
                if request.id in self._points:
                    await asyncio.sleep(_LONGEST_CAPTURE)
        finally:
            self._points.pop(request.id, None)

    async def _reply(self, request: Request, held: contextlib.AsyncExitStack) -> Reply:
        try:
            with batches.explained(request.stores):
                return Reply(id=request.id, result=await self._carry_out(request, held))
        except StoreError as error:
            failure = Failure(code=error.code, store=error.store, message=error.message)
            return Reply(id=request.id, failure=failure)

    async def _carry_out(self, request: Request, held: contextlib.AsyncExitStack) -> object:
        operation, arguments = request.operation, request.arguments
        if operation in ("fix", "copy"):
            return await self._advance(request)
        found = batches.of(request.stores)  # this imports, which is not the store's time
        deadline = batches.Deadline(request.seconds)
        results: Any = {}
        if operation == "connect":
            directory = Path(arguments["directory"])
            files = {s.name: directory / f"{naming.tag(s.name)}.capture" for s in request.stores}
            points = []
            for batch in found:
                opening = held.enter_async_context(batch.driver.point(files))
                points.append((batch, await batch.run(opening, deadline)))
            self._points[request.id] = points
            return None
        for batch in found:
            results = await batch.run(_operate(batch, request, results), deadline)
        return results

    async def _advance(self, request: Request) -> object:
        if (points := self._points.get(request.about)) is None:
            raise StoreError(
                "unavailable", request.stores[0].name, "the capture expired; try again"
            )
        deadline = batches.Deadline(request.seconds)
        if request.operation == "copy":
            copies: dict[str, Captured] = {}
            for batch, point in points:
                copies |= await batch.run(point.copy(), deadline)
            return copies
        # All at once, since the VM is paused meanwhile.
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


async def _operate(batch: Batch, request: Request, so_far: Any) -> object:
    driver, arguments = batch.driver, request.arguments
    match request.operation:
        case "grant":
            schemas = await driver.grant(arguments["password"], arguments["keep_sessions"])
            return so_far | {store.name: schemas or [] for store in batch.stores}
        case "fence" | "erase" | "discard":
            await getattr(driver, request.operation)()
        case "stage" | "switch":
            captures = batch.captures(arguments["captures"])
            await getattr(driver, request.operation)(captures, arguments["token"])
        case "fingerprints":
            async with driver.point({}) as point:
                await point.fix(0)
                return so_far | {name: c.fingerprint for name, c in (await point.copy()).items()}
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
    logging.disable()  # a library's messages could hold a URL
    asyncio.new_event_loop().run_until_complete(_Server().serve())
    os._exit(0)  # without waiting for a diff's thread
