"""The API's routes for processes and files. Each method answers the operation of its name."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import hdrs, web

from fleetspec.api.workspace import streams
from fleetspec.api.workspace.guest import Workspace
from fleetspec.contract import api, workspace
from fleetspec.contract.workspace import Batch, Done, Entry, Kind, Process
from fleetspec.relay import lines
from fleetspec.relay.forwarding import Exchange
from fleetspec.relay.rejections import Rejection

_KEEP_ALIVE_SECONDS = 20
_change = msgspec.json.Decoder(workspace.Change)


@dataclasses.dataclass(frozen=True)
class Handlers:
    exchange: Exchange
    place: Workspace
    session: str  # the process or the watch that the path names
    receipt: api.Receipt | None

    async def start_process(self, wanted: workspace.NewProcess) -> Process:
        return await self._call("start", Process, wanted, id=self._new_id())

    async def list_processes(self, _: api.Input) -> workspace.Processes:
        return await self.place.call("processes", workspace.Processes)

    async def read_process(self, _: api.Input) -> Process:
        return await self.place.call("describe", Process, id=self.session)

    async def stream_output(self, _: api.Input) -> web.StreamResponse:
        try:
            return await self._stream("process", _output)
        finally:
            self.place.tidy("detach", id=self.session, force=False)

    async def send_input(self, feed: workspace.Feed) -> None:
        pieces = streams.pieces_of(self.exchange.request.content, patience=None)
        await self.place.feed(self.session, pieces, close=feed.close)

    async def send_signal(self, signal: workspace.Signal) -> None:
        await self._call("signal", Done, signal, id=self.session)

    async def resize(self, size: workspace.Size) -> None:
        await self._call("resize", Done, size, id=self.session)

    async def download(self, wanted: workspace.Place) -> web.StreamResponse:
        return await streams.download(self.exchange, self._as(wanted.user), wanted.path)

    async def upload(self, wanted: workspace.NewFile) -> Entry:
        request = self.exchange.request
        if hdrs.CONTENT_ENCODING in request.headers:
            raise Rejection("invalid", "a file is stored as it is sent; drop `Content-Encoding`")
        fields: dict[str, Any] = {"path": wanted.path, "mode": wanted.mode, "attributes": {}}
        return await self._as(wanted.user).upload(streams.pieces_of(request.content), **fields)

    async def remove(self, wanted: workspace.Place) -> None:
        await self._call("remove", Done, wanted)

    async def stat(self, wanted: workspace.Place) -> Entry:
        return await self._call("stat", Entry, wanted)

    async def list_files(self, wanted: workspace.Listing) -> workspace.Entries:
        return await self._call("list", workspace.Entries, wanted)

    async def make_directory(self, wanted: workspace.NewFile) -> Entry:
        return await self._call("make_directory", Entry, wanted)

    async def move(self, wanted: workspace.Move) -> Entry:
        return await self._call("move", Entry, wanted)

    async def watch(self, wanted: workspace.NewWatch) -> workspace.Watch:
        return await self._call("watch", workspace.Watch, wanted, id=self._new_id())

    async def stream_changes(self, _: api.Input) -> web.StreamResponse:
        return await self._stream("watch", changes)

    async def unwatch(self, _: api.Input) -> None:
        await self.place.call("forget", Done, kind="watch", id=self.session)

    def _new_id(self) -> str:
        """A repeat gets the same id, for which the guest starts nothing again."""
        receipt = self.receipt
        return f"{receipt.key[:8]}{receipt.request[:8]}" if receipt else workspace.new_id()

    def _as(self, user: str) -> Workspace:
        return dataclasses.replace(self.place, users=(user,))

    async def _call(
        self, op: str, reply: type[api.Reply], given: api.Input, **also: Any
    ) -> api.Reply:
        fields = msgspec.structs.asdict(given)
        return await self._as(fields.pop("user", "")).call(op, reply, **fields, **also)

    async def _stream(
        self, kind: Kind, convert: Callable[[Batch, bytes], object]
    ) -> web.StreamResponse:
        """Only the first read wakes the instance. An error after it is an event of its own."""
        cursor = self.exchange.request.headers.get(hdrs.LAST_EVENT_ID, "")
        if not cursor.isascii():
            raise Rejection("invalid", "Last-Event-ID is not the id of an event")
        batch, data = await self.place.read(kind, self.session, cursor)

        async def send(batch: Batch, data: bytes) -> None:
            if data or batch.dropped or batch.exit:
                said = msgspec.json.encode(convert(batch, data))
                await response.write(b"id: %s\ndata: %s\n\n" % (batch.cursor.encode(), said))

        async with streams.replying(self.exchange, "text/event-stream") as response:
            try:
                await send(batch, data)
                if not batch.exit:
                    rest = self.place.follow(kind, self.session, batch.cursor)
                    with streams.keeping_alive(response, b":\n\n", _KEEP_ALIVE_SECONDS):
                        async with contextlib.aclosing(rest):
                            async for batch, data in rest:
                                await send(batch, data)
            except Rejection as error:
                said = {"status": error.status, "error": error.error, "message": error.message}
                await response.write(b"event: error\ndata: %s\n\n" % msgspec.json.encode(said))
        return response


def changes(batch: Batch, data: bytes) -> workspace.Changes:
    try:
        found = _change.decode_lines(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        raise lines.malformed() from None
    error = (batch.exit.error or "the watch was removed") if batch.exit else None
    return workspace.Changes(changes=found, dropped=bool(batch.dropped), error=error)


def _output(batch: Batch, data: bytes) -> workspace.Output:
    return workspace.Output(chunks=batch.chunks(data), dropped=batch.dropped, exit=batch.exit)
