"""MCP over streamable HTTP. An agent's session outlives the server's, which a sleep may end."""

import contextlib
import re
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import aiohttp
import msgspec

from fleetspec import __version__
from fleetspec.contract.actions import Intent
from fleetspec.contract.record import Record
from fleetspec.contract.wire import Head
from fleetspec.scheduler.actions.errand import Denied, Reply

SESSION = "mcp-session-id"

_MOST_SESSIONS = 4096
_VERSION = "mcp-protocol-version"
_JSON = ("content-type", "application/json")
_POSTING = (_JSON, ("accept", "application/json, text/event-stream"))

Exchange = contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]
Request = Callable[[Iterable[tuple[str, str]], bytes], Exchange]


class _Envelope(Record, frozen=True):
    id: str | int | None = None
    method: str | None = None


class Sessions:
    def __init__(self) -> None:
        # The server's id for each that was begun again. One that is forgotten is begun again too.
        self._renewed: OrderedDict[tuple[str, str | None, str], str] = OrderedDict()

    @contextlib.asynccontextmanager
    async def exchange(
        self, instance_id: str, intent: Intent, given: Iterable[tuple[str, str]], request: Request
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = dict(given)
        theirs = headers.get(SESSION, "")
        name = (instance_id, intent.service, theirs)
        if theirs:
            headers[SESSION] = self._renewed.get(name, theirs)
        async with request(headers.items(), intent.body) as response:
            # This is how a server says that it has no such session, and so has done nothing.
            if not (theirs and intent.method == "POST" and response.status == 404):
                yield response
                return
        headers[SESSION] = self._renewed[name] = await _begin(intent, headers, request)
        while len(self._renewed) > _MOST_SESSIONS:
            self._renewed.popitem(last=False)
        async with request(headers.items(), intent.body) as response:
            yield response


def request_id(body: bytes) -> str | int | None:
    return _envelope(body).id


def refuse_standing(intent: Intent) -> None:
    """A stream that never ends would look like a wait, and put a working agent to sleep."""
    if intent.method == "GET" or _envelope(intent.body).method == "subscriptions/listen":
        raise Denied("unsupported", "the gateway passes on no standing stream from a server")


def readdressed(reply: Reply, wanted: str | int | None) -> Reply:
    """A recorded answer, for a request that may have another id."""
    for text in (reply.body, *re.findall(rb"^data:(.*)", reply.body, re.MULTILINE)):
        with contextlib.suppress(ValueError, RecursionError):
            message = msgspec.json.decode(text, type=dict[str, Any])
            if "method" not in message and message.get("id", wanted) != wanted:
                body = msgspec.json.encode(message | {"id": wanted})
                return Reply(head=Head(status=200, headers=(_JSON,)), body=body)
    return reply


def _envelope(body: bytes) -> _Envelope:
    try:
        return msgspec.json.decode(body, type=_Envelope)
    except (ValueError, RecursionError):
        return _Envelope()


async def _begin(intent: Intent, headers: dict[str, str], request: Request) -> str:
    version = headers.get(_VERSION, "2025-03-26")
    client = {"name": "fleetspec", "version": __version__}
    hello = {"protocolVersion": version, "capabilities": {}, "clientInfo": client}
    first = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": hello}
    second = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    with contextlib.suppress(aiohttp.ClientError, OSError):
        async with request(_POSTING, msgspec.json.encode(first)) as response:
            session = response.headers.get(SESSION) if response.ok else None
            await response.content.readany()
        if session:
            known = (*_POSTING, (SESSION, session), (_VERSION, version))
            async with request(known, msgspec.json.encode(second)):
                return session
    raise Denied("unreachable", f"{intent.service} ended its session, and would not begin another")
