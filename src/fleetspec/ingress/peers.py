"""Reaches the other hosts of a tenant or an operator.

Such a realm's hosts share a secret, from which each makes the same certificate and the same token.
The certificate proves the owner to the forwarder, and the token the forwarder to the owner, which
also checks the caller's own token again.
"""

import asyncio
import functools
import hmac
import socket
import ssl
from collections.abc import Iterator, Mapping

import aiohttp
import msgspec
from aiohttp import hdrs, web
from yarl import URL

from fleetspec.contract import control
from fleetspec.contract.ingress import PEER_HEADER, Identity, Realm, Refused, Settings
from fleetspec.ingress.tokens import Caller
from fleetspec.ingress.visits import Visit
from fleetspec.relay import forwarding, tls
from fleetspec.relay.forwarding import Upstream
from fleetspec.relay.rejections import RefusedError, Rejection

HOPS_HEADER = "Fleetspec-Hops"
# During a move, a request may pass the new owner, the old one, and the new one again.
MOST_HOPS = 3

_CONNECT_SECONDS = 20  # with the handshake, which a busy owner is slow to answer
_SILENT_SECONDS = 130
_NO_REALM = Realm(identities=(), hosts=())


class Peers:
    def __init__(self) -> None:
        self.here = ""
        self._realms: Mapping[str, Realm] = {}
        self._by_name: dict[str | None, Identity] = {}
        self._addresses: Mapping[str, str] = {}
        self._port = 0
        self._session: aiohttp.ClientSession | None = None

    def follow(self, settings: Settings) -> None:
        self.here, self._realms = settings.host, settings.realms
        self._addresses, self._port = settings.peer_addresses, settings.peer_port
        realms = self._realms.values()
        self._by_name = {each.name: each for realm in realms for each in realm.identities}

    def hosts_of(self, realm: str) -> tuple[str, ...]:
        return self._realms.get(realm, _NO_REALM).hosts

    @functools.cached_property
    def listening(self) -> ssl.SSLContext:
        """A caller that names no realm's certificate is offered none."""

        def choose(
            connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object
        ) -> int | None:
            if name not in self._by_name:
                return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
            connection.context = _as_server(self._by_name[name])
            return None

        context = tls.for_peers(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = choose
        return context

    def hops(self, request: web.BaseRequest, realm: str) -> int:
        """Count the hosts that forwarded a request. Only a peer may use the peers' port."""
        _, port, *_ = request.get_extra_info("sockname") or ("", None)
        if port != self._port:
            return 0
        token = request.headers.get(PEER_HEADER, "").encode(errors="replace")
        known = self._realms.get(realm, _NO_REALM).identities
        if not any(hmac.compare_digest(token, each.token.encode()) for each in known):
            raise Rejection("unauthorized", detail="this port is for the fleet's other hosts")
        return max(1, len(request.headers.get(HOPS_HEADER, "")))

    def require_peer(self, request: web.BaseRequest, realm: str) -> None:
        if not self.hops(request, realm):
            raise Rejection("unauthorized", detail="only the fleet's other hosts may ask this")

    async def prepare(self, visit: Visit, owner: str, upstream: Upstream | None) -> Upstream:
        """Connect to the owner unless `upstream` has, and give the request a peer's headers."""
        if upstream is None:
            upstream = await self._connect(visit, owner)
        assert upstream.transport is not None
        identity = self._by_name[upstream.transport.get_extra_info("ssl_object").server_hostname]
        headers = _headers(visit.caller, identity, visit.hops)
        if not visit.is_bearer:
            del headers[hdrs.AUTHORIZATION]
        visit.headers.update(headers)
        return upstream

    async def post(self, caller: Caller, host: str, path: str, body: bytes) -> bytes:
        """Put a question to another host's scheduler."""
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_new_socket),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        for identity in self._identities(caller, host, 0):
            url = URL.build(scheme="https", host=self._addresses[host], port=self._port, path=path)
            try:
                async with self._session.post(
                    url,
                    data=body,
                    headers=_headers(caller, identity, 0),
                    ssl=tls.trusting(identity.certificate),
                    server_hostname=identity.name,
                    allow_redirects=False,
                ) as reply:
                    return _accepted(host, reply, await reply.read())
            except aiohttp.ConnectionTimeoutError:
                break
            except aiohttp.ClientConnectorError:
                continue
            except (aiohttp.ClientError, OSError, ValueError):
                message = f"the host {host} broke off, and may have carried out the request"
                raise Rejection("interrupted", message) from None
        raise Rejection("unavailable", f"the host {host} is out of reach")

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _identities(self, caller: Caller, host: str, hops: int) -> Iterator[Identity]:
        """In a rotation, the other host may not have the newest yet, or no longer the oldest."""
        if host in self._addresses and hops < MOST_HOPS:
            yield from self._realms.get(caller.access.realm, _NO_REALM).identities

    async def _connect(self, visit: Visit, owner: str) -> Upstream:
        cause = "it is lost, or in the middle of a move"
        for identity in self._identities(visit.caller, owner, visit.hops):
            secure = {"ssl": tls.trusting(identity.certificate), "server_hostname": identity.name}
            try:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    upstream = await forwarding.connect(
                        self._addresses[owner], self._port, **secure
                    )
            except OSError as error:
                cause = error.strerror or type(error).__name__
                if isinstance(error, TimeoutError):
                    break
            else:
                assert upstream.transport is not None
                _watch(upstream.transport.get_extra_info("socket"))
                return upstream
        raise Rejection("unavailable", detail=f"its host {owner} is out of reach: {cause}")


def _headers(caller: Caller, identity: Identity, hops: int) -> dict[str, str]:
    """A host asks with its own token on behalf of a caller at a public port, who has none."""
    own = {PEER_HEADER: identity.token, HOPS_HEADER: "+" * (hops + 1)}
    return {hdrs.AUTHORIZATION: f"Bearer {caller.token or identity.token}", **own}


def _accepted(host: str, reply: aiohttp.ClientResponse, body: bytes) -> bytes:
    if reply.status == 200:
        return body
    error = reply.headers.get(control.REFUSED_HEADER)
    if error == control.BY_SCHEDULER:
        raise RefusedError(msgspec.json.decode(body, type=Refused))
    if error in ("forbidden", "limited", "restarting"):
        raise Rejection(error, msgspec.json.decode(body, type=dict[str, str])["message"])
    # As during a rollout, it may not know the token or the route yet.
    raise Rejection("unavailable", f"the host {host} answered with status {reply.status}")


@functools.lru_cache(maxsize=1024)
def _as_server(identity: Identity) -> ssl.SSLContext:
    context = tls.for_peers(ssl.PROTOCOL_TLS_SERVER)
    return tls.with_certificate(context, identity.certificate, identity.key)


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    _watch(line := socket.socket(*address[:3]))
    return line


def _watch(line: socket.socket) -> None:
    """An owner that loses its power sends no word, and a reply may rightly take hours."""
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        line.setsockopt(socket.IPPROTO_TCP, option, _CONNECT_SECONDS)
    # Longer than a request may be held, while its body is not read.
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENT_SECONDS * 1000)
