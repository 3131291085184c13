"""Makes requests of an instance's workspace, and follows its output through sleeps."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Coroutine
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from fleetspec.contract import workspace
from fleetspec.contract.workspace import Batch, Done, Entry, Kind, Purpose
from fleetspec.relay.lines import Lease, Line, Lost
from fleetspec.relay.rejections import Rejection

_Result = TypeVar("_Result")

# A guest answers a `read` within 20 s, unless it is frozen for a snapshot.
_READ_SECONDS = 90
_RETRY_SECONDS = 0.2
_MOST_FAILURES = 10  # in a row, while the instance is awake
_TIDYING_SECONDS = 60

_tidying: set[asyncio.Task[None]] = set()


@dataclass(frozen=True)
class Workspace:
    lease: Lease
    purpose: Purpose
    users: tuple[str, ...] = ("",)  # the first that exists is taken; "" is the agent's own

    def request(self, op: str, **fields: Any) -> dict[str, Any]:
        return {"op": op, "users": self.users, "guarded": not self.purpose.is_operator, **fields}

    @contextlib.asynccontextmanager
    async def asking(self, op: str, data: bytes = b"", **fields: Any) -> AsyncIterator[Line]:
        """Wake the instance and send a request, whose answer is then on the line."""
        request = self.request(op, **fields)
        async with self.lease(workspace.purpose_of(request, self.purpose)) as line:
            await line.send(request, data)
            yield line

    async def call(self, op: str, reply: type[_Result], /, **fields: Any) -> _Result:
        async with self.asking(op, **fields) as line:
            return (await line.receive(reply))[0]

    async def read(self, kind: Kind, session: str, cursor: str) -> tuple[Batch, bytes]:
        """Return the output that is there now."""
        async with self.asking("read", kind=kind, id=session, cursor=cursor, wait=False) as line:
            batch, length = await line.receive(Batch)
            return batch, await line.exactly(length)

    async def follow(
        self, kind: Kind, session: str, cursor: str
    ) -> AsyncGenerator[tuple[Batch, bytes], None]:
        """Yield output until its end. This neither wakes the instance nor keeps it awake."""
        async with Channel(self, is_passive=True) as channel:
            while True:
                fields: dict[str, Any] = {
                    "kind": kind,
                    "id": session,
                    "cursor": cursor,
                    "wait": True,
                }
                batch, data = await channel.insist("read", Batch, seconds=_READ_SECONDS, **fields)
                yield batch, data
                if batch.exit:
                    return
                if batch.cursor == cursor:  # A guest that never waits must not have us spin.
                    await asyncio.sleep(_RETRY_SECONDS)
                cursor = batch.cursor

    async def feed(self, process: str, pieces: AsyncIterable[bytes], *, close: bool) -> None:
        """The instance is woken for each piece, so a caller that waits does not keep it awake."""
        async for piece in pieces:
            await self.call("input", Done, data=piece, id=process, offset=None, close=False)
        if close:
            await self.call("input", Done, id=process, offset=None, close=True)

    async def upload(self, pieces: AsyncIterable[bytes], **fields: Any) -> Entry:
        """The file gets its name only if the pieces end without an error."""
        async with self.asking("put", **fields) as line:
            await line.receive(Done)
            # The guest speaks early only to refuse, as when its disk is full.
            answer = asyncio.create_task(line.receive(Entry))
            try:
                async for piece in pieces:
                    if answer.done():
                        break
                    for at in range(0, len(piece), workspace.PIECE_BYTES):
                        await line.send(None, piece[at : at + workspace.PIECE_BYTES])
                else:
                    await line.send({"end": True})
                return (await answer)[0]
            finally:
                if not answer.cancel():
                    answer.exception()

    def tidy(self, op: str, **fields: Any) -> None:
        """Tell the guest that a caller has left. It notices by itself in the end."""

        async def tell() -> None:
            with contextlib.suppress(Rejection, TimeoutError):
                async with asyncio.timeout(_TIDYING_SECONDS), Channel(self, is_passive=True) as own:
                    await own.insist(op, Done, **fields)

        _keep(tell())


class Channel:
    """A line that is opened when it is needed, and again after it was lost."""

    def __init__(self, place: Workspace, *, is_passive: bool) -> None:
        self._place, self._purpose = place, replace(place.purpose, is_passive=is_passive)
        self._held = contextlib.AsyncExitStack()
        self._line: Line | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def open(self) -> Line:
        if self._line is None or self._line.is_cut:
            await self.close()
            self._line = await self._held.enter_async_context(self._place.lease(self._purpose))
        return self._line

    async def close(self) -> None:
        self._line = None
        await self._held.aclose()

    async def insist(
        self,
        op: str,
        reply: type[_Result],
        /,
        data: bytes = b"",
        seconds: float | None = None,
        **fields: Any,
    ) -> tuple[_Result, bytes]:
        """Make a request that is safe to repeat, until it is answered."""
        failures = 0
        while True:
            line = None
            try:
                line = await self.open()
                async with asyncio.timeout(seconds):
                    await line.send(self._place.request(op, **fields), data)
                    result, length = await line.receive(reply)
                    return result, await line.exactly(length)
            except (Lost, TimeoutError):
                failures = 0 if line and line.is_cut else failures + 1
                await self.close()
                if failures >= _MOST_FAILURES:
                    raise Lost("the instance's workspace does not answer") from None
                await asyncio.sleep(_RETRY_SECONDS * failures)


def _keep(work: Coroutine[None, None, None]) -> None:
    _tidying.add(task := asyncio.create_task(work))
    task.add_done_callback(_tidying.discard)
