"""Streams the events of a tenant's hosts, as server-sent events."""

import asyncio
import contextlib

import msgspec
from aiohttp import hdrs, web

from fleetspec.api.owners import Session
from fleetspec.contract import api, cursors
from fleetspec.relay.forwarding import Exchange
from fleetspec.relay.rejections import RefusedError, Rejection

RETRY_SECONDS = 5.0

_POLL_SECONDS = 45  # A scheduler answers within 20, with or without events.
_HEADERS = {
    hdrs.SERVER: "fleetspec",
    hdrs.CONTENT_TYPE: "text/event-stream",
    hdrs.CACHE_CONTROL: "no-store",
    "X-Accel-Buffering": "no",
}


class EventStream:
    """Each event's id holds the position on every host, so the stream resumes at any of them."""

    def __init__(self, session: Session, exchange: Exchange) -> None:
        self._session, self._exchange = session, exchange
        self._response = web.StreamResponse(headers=_HEADERS)
        last = exchange.request.headers.get(hdrs.LAST_EVENT_ID) or cursors.encode({})
        try:
            known = cursors.decode(last, dict[str, api.Offset])
        except ValueError:
            raise Rejection("invalid", "Last-Event-ID is not the id of an event") from None
        self._positions = {host: known[host] for host in session.all_hosts if host in known}

    async def run(self) -> web.StreamResponse:
        session = self._session
        # A caller that has the headers misses nothing from then on.
        fresh = [host for host in session.all_hosts if host not in self._positions]
        starts = await asyncio.gather(*(session.ask(h, api.EVENTS, api.Position()) for h in fresh))
        found = zip(fresh, starts, strict=True)
        self._positions |= {host: start.position for host, start in found if start}
        self._exchange.answering(self._response)
        await self._response.prepare(self._exchange.request)
        followers = [asyncio.create_task(self._follow(host)) for host in session.all_hosts]
        try:
            with contextlib.suppress(ConnectionError):
                await self._send()
                await asyncio.gather(*followers)
        finally:
            for follower in followers:
                follower.cancel()
        return self._response

    async def _follow(self, host: str) -> None:
        is_missing = False
        while True:
            position = api.Position(after=self._positions.get(host))
            try:
                batch = await self._session.ask(host, api.EVENTS, position, _POLL_SECONDS)
            except RefusedError:
                batch = None
            if is_missing != (batch is None):
                is_missing = batch is None
                await self._send("host", {"host": host, "missing": is_missing})
            if batch is None:
                await asyncio.sleep(RETRY_SECONDS)
                continue
            for self._positions[host], event in batch.events:
                await self._send(event.type, event)
            self._positions[host] = batch.position
            if not batch.events:
                await self._send()

    async def _send(self, kind: str = "", data: object = None) -> None:
        """A message with only an id keeps the connection alive."""
        lines = f"id: {cursors.encode(self._positions)}\n"
        if kind:
            lines += f"event: {kind}\ndata: {msgspec.json.encode(data).decode()}\n"
        await self._response.write(f"{lines}\n".encode())
