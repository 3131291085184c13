"""Serves applications: checks a request's token and address, leases its instance and relays it."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Iterator

from aiohttp import HttpVersion11, hdrs, web

from fleetspec.scheduler.ingress import addresses, approvals, tls
from fleetspec.scheduler.ingress.addresses import Address
from fleetspec.scheduler.ingress.admission import Admission
from fleetspec.scheduler.ingress.backend import Backend
from fleetspec.scheduler.ingress.clients import Client, Clients
from fleetspec.scheduler.ingress.connections import Connections
from fleetspec.scheduler.ingress.errors import Rejection
from fleetspec.scheduler.ingress.peers import Peers
from fleetspec.scheduler.ingress.throttle import Throttle
from fleetspec.scheduler.relay.forwarding import Exchange, Interrupted
from fleetspec.scheduler.system import logs, metrics
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.ports import Listener
from fleetspec.scheduler.system.release import Release

log = logging.getLogger(__name__)

HEALTH_PATH = "/v1/health"
HOLD_SECONDS = 120.0
# New callers wait while the scheduler stops, so these are short.
STOP_REPLY_SECONDS = 20.0
STOP_STREAM_SECONDS = 5.0


class _Visit(Exchange):
    def __init__(self, request: web.BaseRequest, client: Client, address: Address) -> None:
        super().__init__(request)
        for credential in (hdrs.AUTHORIZATION, hdrs.PROXY_AUTHORIZATION):
            self.headers.popall(credential, None)
        self.client, self.address = client, address
        self.limit = asyncio.timeout(None)
        self.revoked = False
        self._stopping = False
        self._arrived = time.monotonic()

    def answering(self, response: web.StreamResponse) -> None:
        super().answering(response)
        tenant, agent = self.address.tenant, self.address.agent
        metrics.REPLIES.labels(tenant, agent, f"{response.status // 100}xx").inc()
        metrics.REPLY_SECONDS.labels(tenant).observe(time.monotonic() - self._arrived)
        if self._stopping:
            response.force_close()
            self.end_within(STOP_STREAM_SECONDS)

    def hurry(self, seconds_left: float) -> None:
        self._stopping = True
        self.end_within(seconds_left if self.response is None else STOP_STREAM_SECONDS)

    def end_within(self, seconds: float) -> None:
        when, planned = asyncio.get_running_loop().time() + seconds, self.limit.when()
        if not self.limit.expired() and (planned is None or when < planned):
            self.limit.reschedule(when)


class Ingress:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._admission = Admission(backend)
        self._throttle = Throttle()
        self._connections = Connections(self._handle)
        self.peers = Peers()
        self._clients = Clients({})
        self._certificate: tls.Certificate | None = None
        self._per_user: set[tuple[str, str]] = set()
        self._visits: set[_Visit] = set()
        self._logged: dict[tuple[str, str], float] = {}
        self._stop_by: float | None = None

    def listeners(self, release: Release) -> list[Listener]:
        config, peers = release.host.ingress, release.host.peers
        listeners = (
            [Listener("ingress", config.address, config.port, self._welcome)] if config else []
        )
        if peers:
            listeners.append(Listener("ingress", None, peers.port, self._welcome_peer, "peer_port"))
        return listeners

    @contextlib.contextmanager
    def following(self, release: Release, *, is_reload: bool = True) -> Iterator[None]:
        config = release.host.ingress
        clients = Clients(release.callers if config else {})
        certificate = tls.load(release.directory) if config and config.tls else None
        # A certificate that expired while in use must block neither a start nor other changes.
        in_use = self._certificate.expires if self._certificate else None
        if is_reload and certificate and in_use != certificate.expires < time.time():
            day = time.strftime("%Y-%m-%d", time.gmtime(certificate.expires))
            message = f"`ingress.tls.cert` expired on {day}; give a current one"
            raise OperationError("invalid", message)
        yield
        self._clients, self._certificate = clients, certificate
        if config:
            self._connections.keep_alive = config.keep_alive
        self._per_user = {name for name, agent in release.agents.items() if agent.config.per_user}
        routed = (name for name, route in release.host.routes.items() if route.per_user)
        self._per_user |= {(name.partition("/")[0], name.partition("/")[2]) for name in routed}
        self.peers.follow(release)
        metrics.CERTIFICATE_EXPIRY.set(certificate.expires if certificate else 0)
        for visit in self._visits:
            if not clients.still_allow(visit.client, visit.address.agent):
                visit.revoked = True
                visit.end_within(0)

    async def finish(self) -> None:
        """Serve the accepted requests before a stop. Each reply closes its connection."""
        began = time.monotonic()
        self._stop_by = began + STOP_REPLY_SECONDS
        for visit in self._visits:
            visit.hurry(STOP_REPLY_SECONDS)
        while time.monotonic() < self._stop_by + STOP_STREAM_SECONDS and (
            self._visits or self._connections.may_soon_ask()
        ):
            await asyncio.sleep(0.02)
        await self._connections.dismiss_all()

    def _welcome(self, accepted: socket.socket) -> None:
        certificate = self._certificate
        self._connections.welcome(accepted, certificate.context if certificate else None)

    def _welcome_peer(self, accepted: socket.socket) -> None:
        self._connections.welcome(accepted, self.peers.listening)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.raw_path.partition("?")[0]
        if path == HEALTH_PATH:
            ok = self._backend.is_member()
            healthy = web.json_response(
                {"ok": ok}, status=200 if ok else 503, headers={hdrs.SERVER: "fleetspec"}
            )
            healthy.force_close()
            return healthy
        client = address = None
        try:
            if path in approvals.PATHS:
                answer = await approvals.handle(self._backend, self._throttle, request, path)
                answer.force_close()  # The connection has no client token, so it is cut off soon.
                return answer
            credential = request.headers.get(hdrs.AUTHORIZATION, "")
            with self._throttle.attempt(request.remote, credential):
                client = self._clients.identify(credential)
            with self._connections.in_use(request):
                _authorize(client, request.raw_path)
                if request.method == hdrs.METH_CONNECT:
                    raise Rejection("invalid", "CONNECT is not relayed; use a WebSocket")
                address, target = addresses.parse(request.raw_path, self._per_user)
                return await self._serve(_Visit(request, client, address), target)
        except Rejection as error:
            rejection = error
        except Exception:
            log.exception("the ingress failed")
            rejection = Rejection("interrupted")
        self._report(rejection, request.remote or "", client, address)
        response = rejection.response()
        is_stranger = client is None or rejection.status == 401
        # An unread body would be taken for the next request.
        if is_stranger or request.body_exists or self._stop_by is not None:
            response.force_close()
        return response

    async def _serve(self, visit: _Visit, target: str) -> web.StreamResponse:
        try:
            async with visit.limit, asyncio.timeout(HOLD_SECONDS) as holding:
                self._visits.add(visit)
                if self._stop_by is not None:
                    visit.hurry(self._stop_by - time.monotonic())
                hops = self.peers.hops(visit.request, visit.address.tenant)
                try:
                    async with self._admission.lease(visit.address, visit.client.name) as forward:
                        holding.reschedule(None)
                        _ask_for_body(visit.request)
                        return await forward(visit, target)
                except OperationError as error:
                    if error.owner is None:
                        raise
                    owner = error.owner
                holding.reschedule(None)  # The owning host applies the time limit.
                _ask_for_body(visit.request)
                with self._admission.slot(visit.address):
                    return await self.peers.forward(visit, visit.address.tenant, owner, hops)
        except Interrupted as error:
            kind = "stalled" if visit.stalled else "interrupted"
            raise Rejection(kind, detail="" if visit.stalled else str(error)) from None
        except OperationError as error:
            raise Rejection.of(error) from None
        except TimeoutError:
            if visit.response is not None:
                return visit.response
            if visit.revoked:
                raise Rejection("unauthorized", detail="its token was withdrawn") from None
            if visit.sent:
                raise Rejection("restarting") from None
            raise Rejection("unavailable", detail="it was not awake in time") from None
        finally:
            self._visits.discard(visit)

    def _report(
        self, rejection: Rejection, remote: str, client: Client | None, address: Address | None
    ) -> None:
        tenant = client.tenant if client else ""
        metrics.REFUSALS.labels(tenant, rejection.error).inc()
        # A flood of these would make the journal drop the lines that matter.
        kind, now = (tenant, rejection.error), time.monotonic()
        if now < self._logged.get(kind, 0) + 1:
            return
        self._logged[kind] = now
        name, detail = self._backend.conceal(address.name if address else "", str(rejection))
        peer = remote.removeprefix("::ffff:")
        about = logs.fields(
            action="request",
            outcome="failed",
            error=rejection.error,
            tenant=tenant,
            agent=address and address.agent,
            instance=name,
            actor=client and f"client:{client.name}",
            peer=peer,
        )
        words = (name or "-", peer, rejection.status, rejection.error, detail)
        log.warning("request %s from %s: %d %s. %s", *words, extra=about)


def _authorize(client: Client, raw_path: str) -> None:
    """This looks nothing up, so that the answer is the same whether or not the target exists."""
    tenant, agent, _ = addresses.split(raw_path)
    if tenant != client.tenant:
        raise Rejection("unauthorized", detail="the path names another tenant")
    if not client.may_call(agent):
        raise Rejection("forbidden")


def _ask_for_body(request: web.BaseRequest) -> None:
    """The body is asked for this late so that a refused caller has sent none of it."""
    expected = request.headers.get(hdrs.EXPECT, "").lower()
    if expected == "100-continue" and request.version == HttpVersion11 and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
