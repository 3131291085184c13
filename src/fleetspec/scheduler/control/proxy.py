"""Passes one request to an agent, waking it first, and streams the reply back."""

import socket
from contextvars import ContextVar
from urllib.parse import quote, unquote

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from fleetspec.contract import control, layout
from fleetspec.scheduler.lifecycle import waking
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.system.refusal import Refused, describe, harmless

_HOP_BY_HOP = frozenset(
    {"connection", "expect", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
)
_URL_CHARACTERS = "/?%:@!$&'()*+,;=[]"
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=3600)

# Every guest has the same address, so the namespace decides which one is reached.
_destination: ContextVar[Run] = ContextVar("destination")


class Proxy:
    def __init__(self, host: Host) -> None:
        self._host = host
        # For the same reason, no connection and no cookie may outlive its request.
        connector = aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=_socket)
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            timeout=_TIMEOUT,
        )

    async def close(self) -> None:
        await self._session.close()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        target = unquote(request.headers.get(control.TARGET_HEADER, "/"))
        if not target.startswith("/"):
            raise Refused("invalid", f"the path {target[:80]!r} must start with /")
        instance = await self._host.find(unquote(request.headers.get(control.INSTANCE_HEADER, "")))
        async with waking.admitted(self._host, instance) as run:
            row = instance.row
            assert row.boot is not None
            origin = f"http://{layout.GUEST_ADDRESS}:{row.boot.port}"
            _destination.set(run)
            try:
                reply = await self._session.request(
                    request.method,
                    URL(origin + quote(target, safe=_URL_CHARACTERS), encoded=True),
                    headers=_passed_on(request.headers),
                    data=request.content if request.body_exists else None,
                    allow_redirects=False,
                )
            except (aiohttp.ClientError, OSError) as error:
                raise Refused(
                    "unavailable",
                    f"{row.name} did not answer on port {row.boot.port}: "
                    f"{harmless(describe(error))}; see `fleetspec agent logs {row.name}`",
                ) from None
            async with reply:
                headers = _passed_on(reply.headers)
                if row.notice and row.notice.generation == row.generation:
                    headers[control.NOTICE_HEADER] = quote(row.notice.text)
                return await _relay(request, reply, headers)


async def _relay(
    request: web.Request, reply: aiohttp.ClientResponse, headers: CIMultiDict[str]
) -> web.StreamResponse:
    response = web.StreamResponse(status=reply.status, headers=headers)
    try:
        await response.prepare(request)
        async for chunk in reply.content.iter_any():
            await response.write(chunk)
        await response.write_eof()
    except (aiohttp.ClientError, OSError):
        # Too late for a refusal. A broken connection tells the caller that the body is cut.
        if request.transport is not None:
            request.transport.abort()
    return response


def _passed_on(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    """Ours are dropped both ways, so that an agent cannot speak as the scheduler."""
    return CIMultiDict(
        (name, value)
        for name, value in headers.items()
        if name.lower() not in _HOP_BY_HOP and not name.lower().startswith("fleetspec-")
    )


def _socket(_: object) -> socket.socket:
    return _destination.get().namespace.socket()
