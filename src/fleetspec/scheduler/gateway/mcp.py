"""MCP over streamable HTTP. An agent's session outlives the server's, which a sleep may end."""

import contextlib
import re
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from fleetspec import __version__
from fleetspec.contract.actions import Intent
from fleetspec.contract.record import Record
from fleetspec.contract.wire import Head
from fleetspec.scheduler.actions.errand import Denied, Reply

SESSION = "mcp-session-id"
LAST_EVENT = "last-event-id"

_MOST_SESSIONS = 4096
_VERSION = "mcp-protocol-version"
_JSON = ("content-type", "application/json")
_POSTING = (_JSON, ("accept", "application/json, text/event-stream"))

Exchange = contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]
Request = Callable[[str, Iterable[tuple[str, str]], bytes], Exchange]


class _Envelope(Record, frozen=True):
    id: str | int | None = None
    method: str | None = None


class Sessions:
    def __init__(self) -> None:
        # The server's id of each renewed session. A session that drops out is renewed again.
        self._renewed: OrderedDict[tuple[str, str | None, str], str] = OrderedDict()

    @contextlib.asynccontextmanager
    async def exchange(
        self, instance_id: str, intent: Intent, given: Iterable[tuple[str, str]], request: Request
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers, method = dict(given), intent.method or "GET"
        theirs = headers.get(SESSION, "")
        name = (instance_id, intent.service, theirs)
        if theirs:
            headers[SESSION] = self._renewed.get(name, theirs)
        async with request(method, headers.items(), intent.body) as response:
            # This is how a server says that it has no such session, and so has done nothing.
            if not (theirs and method == "POST" and response.status == 404):
                yield response
                return
        headers[SESSION] = self._renewed[name] = await _begin(intent, headers, request)
        while len(self._renewed) > _MOST_SESSIONS:
            self._renewed.popitem(last=False)
        async with request(method, headers.items(), intent.body) as response:
            yield response


@contextlib.asynccontextmanager
async def redirected(
    service: str, address: URL, request: Callable[[URL], Exchange], masked: Callable[[str], str]
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Follow a redirect only if it adds or removes a final slash, since credentials go along."""
    for may_follow in (True, False):
        async with request(address) as response:
            if response.status not in (301, 302, 307, 308) or "Location" not in response.headers:
                yield response
                return
            target = address.join(URL(response.headers["Location"]))
        # A server behind a proxy often names the wrong scheme and port, so those are kept.
        places = {(url.host, url.raw_path.rstrip("/")) for url in (address, target)}
        if not may_follow or len(places) > 1:
            break
        address = address.with_path(target.raw_path, encoded=True, keep_query=True)
    shown = masked(str(target.with_query(None).with_fragment(None)))[:200]
    raise Denied("unreachable", f"{service} redirects to {shown}; correct its `url` in the spec")


def awaits_result(intent: Intent) -> bool:
    """Whether the message is a request, or resumes the reply to one."""
    envelope = _envelope(intent.body)
    return _resumes(intent) or None not in (envelope.id, envelope.method)


def resumption(intent: Intent, last_event: str) -> Intent:
    about_body = ("content-type", "mcp-method", "mcp-name")
    headers = {name: value for name, value in intent.headers if name not in about_body}
    headers |= {"accept": "text/event-stream", LAST_EVENT: last_event}
    return msgspec.structs.replace(intent, method="GET", headers=tuple(headers.items()), body=b"")


def has_method(message: bytes) -> bool:
    return _envelope(message).method is not None


def request_id(body: bytes) -> str | int | None:
    return _envelope(body).id


def refuse_standing(intent: Intent) -> None:
    """A stream that never ends would look like a wait, and put a working agent to sleep."""
    listens = intent.method == "GET" and not _resumes(intent)
    if listens or _envelope(intent.body).method == "subscriptions/listen":
        raise Denied("unsupported", "the gateway passes on no standing stream from a server")


def readdressed(reply: Reply, wanted: str | int | None) -> Reply:
    """Return a recorded reply with the id of the request that it now answers."""
    for text in (reply.body, *re.findall(rb"^data:(.*)", reply.body, re.MULTILINE)):
        with contextlib.suppress(ValueError, RecursionError):
            message = msgspec.json.decode(text, type=dict[str, Any])
            if "method" not in message and message.get("id", wanted) != wanted:
                body = msgspec.json.encode(message | {"id": wanted})
                return Reply(head=Head(status=200, headers=(_JSON,)), body=body)
    return reply


def _resumes(intent: Intent) -> bool:
    return intent.method == "GET" and bool(dict(intent.headers).get(LAST_EVENT))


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
        async with request("POST", _POSTING, msgspec.json.encode(first)) as response:
            session = response.headers.get(SESSION) if response.ok else None
            await response.content.readany()
        if session:
            known = (*_POSTING, (SESSION, session), (_VERSION, version))
            async with request("POST", known, msgspec.json.encode(second)):
                return session
    raise Denied("unreachable", f"{intent.service} ended its session, and would not begin another")
