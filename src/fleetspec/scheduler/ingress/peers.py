"""Forwards a request to the host that owns its instance.

A tenant's hosts share a secret, from which each makes the same certificate and the same token.
The certificate proves the owner to the forwarder, and the token the forwarder to the owner, which
also checks the application's own token again.
"""

import datetime
import functools
import hmac
import os
import socket
import ssl
from collections.abc import Mapping

import aiohttp
from aiohttp import hdrs, web
from yarl import URL

from fleetspec.scheduler.ingress.errors import Rejection
from fleetspec.scheduler.relay import forwarding
from fleetspec.scheduler.snapshots.keys import derive
from fleetspec.scheduler.system.errors import describe
from fleetspec.scheduler.system.release import Release

PEER_HEADER = "Fleetspec-Peer"
HOPS_HEADER = "Fleetspec-Hops"
# During a move, a request may pass the new owner, the old one, and the new one again.
MOST_HOPS = 3

_CONNECT_SECONDS = 20  # with the handshake, which a busy owner is slow to answer
_SILENT_SECONDS = 130


class _Identity:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self.name = f"{derive(secret, 'peer-name').hex()[:32]}.fleetspec.invalid"
        self.token = derive(secret, "peer-token").hex()

    @functools.cached_property
    def as_server(self) -> ssl.SSLContext:
        context = _context(ssl.PROTOCOL_TLS_SERVER)
        with open(os.memfd_create("peer"), "wb", buffering=0) as file:
            file.write(b"".join(self._credentials))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    @functools.cached_property
    def as_client(self) -> ssl.SSLContext:
        context = _context(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=self._credentials[0].decode())
        return context

    @functools.cached_property
    def _credentials(self) -> tuple[bytes, bytes]:
        from cryptography import x509  # It takes some MiB, which a single host saves.
        from cryptography.hazmat.primitives import serialization as form
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        key = Ed25519PrivateKey.from_private_bytes(derive(self._secret, "peer-key"))
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, self.name)])
        validity = (datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1))
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), 1, *validity)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(self.name)]), critical=False)
            .sign(key, None)
        )
        private = key.private_bytes(
            form.Encoding.PEM, form.PrivateFormat.PKCS8, form.NoEncryption()
        )
        return certificate.public_bytes(form.Encoding.PEM), private


class Peers:
    def __init__(self) -> None:
        self._identities: dict[str, list[_Identity]] = {}  # by tenant, newest first
        self._by_name: dict[str | None, _Identity] = {}
        self._addresses: Mapping[str, str] = {}
        self._port = 0
        self._session: aiohttp.ClientSession | None = None

    def follow(self, release: Release) -> None:
        config = release.host.peers
        self._addresses, self._port = (config.addresses, config.port) if config else ({}, 0)
        self._identities = {t: list(map(_Identity, keys)) for t, keys in release.peer_keys.items()}
        self._by_name = {each.name: each for own in self._identities.values() for each in own}

    @functools.cached_property
    def listening(self) -> ssl.SSLContext:
        """A caller that names no tenant's certificate is offered none."""

        def choose(
            connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object
        ) -> int | None:
            if name not in self._by_name:
                return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
            connection.context = self._by_name[name].as_server
            return None

        context = _context(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = choose
        return context

    def hops(self, request: web.BaseRequest, tenant: str) -> int:
        """Count the hosts that forwarded a request. Only a peer may use the peers' port."""
        _, port, *_ = request.get_extra_info("sockname") or ("", None)
        if port != self._port:
            return 0
        token = request.headers.get(PEER_HEADER, "").encode(errors="replace")
        known = self._identities.get(tenant, ())
        if not any(hmac.compare_digest(token, each.token.encode()) for each in known):
            raise Rejection("unauthorized", detail="this port is for the tenant's other hosts")
        return len(request.headers.get(HOPS_HEADER, ""))

    async def forward(
        self, exchange: forwarding.Exchange, tenant: str, owner: str, hops: int
    ) -> web.StreamResponse:
        request, cause = exchange.request, "it is lost, or in the middle of a move"
        is_known = owner in self._addresses and hops < MOST_HOPS
        # In a rotation, the owner may not have the newest key yet, or no longer the oldest.
        for identity in self._identities.get(tenant, ()) if is_known else ():
            exchange.headers[hdrs.AUTHORIZATION] = request.headers[hdrs.AUTHORIZATION]
            exchange.headers.update({PEER_HEADER: identity.token, HOPS_HEADER: "+" * (hops + 1)})
            origin = URL.build(scheme="https", host=self._addresses[owner], port=self._port)
            self._session = self._session or forwarding.new_session(socket_factory=_watched)
            way = forwarding.Way(
                self._session,
                URL(f"{origin}{request.raw_path}", encoded=True),
                aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
                {"ssl": identity.as_client, "server_hostname": identity.name},
                is_peer=True,
            )
            try:
                await forwarding.carry(exchange, way)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
                exchange.sent, cause = False, describe(getattr(error, "os_error", error))
                if isinstance(error, aiohttp.ConnectionTimeoutError):
                    break
                continue
            except (aiohttp.ClientError, OSError, ValueError) as error:
                if exchange.response is None:
                    message = f"{owner} broke off: {type(error).__name__}"
                    raise forwarding.Interrupted("unavailable", message) from None
            assert exchange.response is not None
            return exchange.response
        raise Rejection("unavailable", detail=f"its host {owner} is out of reach: {cause}")

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def _watched(address: aiohttp.AddrInfoType) -> socket.socket:
    """An owner that loses its power sends no word, and a reply may rightly take hours."""
    line = socket.socket(*address[:3])
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        line.setsockopt(socket.IPPROTO_TCP, option, _CONNECT_SECONDS)
    # Longer than a request may be held, while its body is not read.
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENT_SECONDS * 1000)
    return line


def _context(protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context
