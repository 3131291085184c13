"""Checks a request's token, and takes the request to an agent, to the API or to approvals."""

import asyncio
import logging
import time

import msgspec
from aiohttp import hdrs, web

from fleetspec.api import server as api
from fleetspec.contract import control
from fleetspec.contract.ingress import Address, AskControl, Rejected, Settings
from fleetspec.ingress import addresses, approvals, browsers, tokens, visits
from fleetspec.ingress.agents import Agents
from fleetspec.ingress.connections import Connections
from fleetspec.ingress.hosts import Hosts
from fleetspec.ingress.peers import Peers
from fleetspec.ingress.scheduler import Scheduler
from fleetspec.ingress.throttle import Throttle
from fleetspec.ingress.tokens import Caller, Tokens
from fleetspec.ingress.visits import Visit
from fleetspec.relay.rejections import RefusedError, Rejection

log = logging.getLogger(__name__)

HEALTH_PATH = "/v1/health"

_HEALTH_SECONDS = 10
_LONGEST_DETAIL = 2000


class Server:
    def __init__(self, scheduler: Scheduler, throttle: Throttle) -> None:
        self._scheduler, self._throttle = scheduler, throttle
        self.connections = Connections(self._handle, self._report)
        self.peers = Peers()
        self._agents = Agents(scheduler, self.peers)
        self._tokens = Tokens({})
        self._per_user: frozenset[tuple[str, str]] = frozenset()
        self._approvers: frozenset[bytes] = frozenset()
        self._visits: set[Visit] = set()
        self._health: asyncio.Task[bool] | None = None
        self._stop_by: float | None = None

    def follow(self, settings: Settings) -> None:
        self._tokens, self._per_user = Tokens(settings.tokens), settings.per_user
        self._approvers = settings.approver_tokens
        self.peers.follow(settings)
        self._agents.spares.clear()
        for each in self._visits:
            if not each.is_still_allowed(self._tokens.access_of(each.caller.token)):
                each.end_within(0, "revoked")

    async def finish(self) -> None:
        """Serve the accepted requests before a stop. Each reply closes its connection."""
        self._stop_by = time.monotonic() + visits.STOP_REPLY_SECONDS
        for each in self._visits:
            each.hurry(visits.STOP_REPLY_SECONDS)
        while time.monotonic() < self._stop_by + visits.STOP_STREAM_SECONDS and (
            self._visits or self.connections.may_soon_ask()
        ):
            await asyncio.sleep(0.02)
        await self.connections.dismiss_all()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        target = request.raw_path
        is_by_id = addresses.is_by_id(target)
        caller = address = None
        try:
            if (response := await self._without_token(request, is_by_id=is_by_id)) is not None:
                response.force_close()  # Such a connection would be cut off soon.
                return response
            token, target = browsers.take_token(target) if is_by_id else ("", target)
            token = tokens.bearer(request.headers.get(hdrs.AUTHORIZATION, "")) or token
            caller = self._throttle.attempt(request.remote, token, self._tokens.identify)
            self.connections.begin_use(request)
            self._throttle.charge(caller.access)
            if request.method == hdrs.METH_CONNECT:
                raise Rejection("invalid", "CONNECT is not relayed; use a WebSocket")
            if is_by_id or not api.serves(target):
                address, target = addresses.resolve(caller.access, target, self._per_user)
            hops = self.peers.hops(request, caller.access.realm)
            return await self._serve(Visit(request, caller, hops), address, target)
        except Rejection as error:
            rejection = error
        except Exception:
            log.exception("the ingress failed")
            rejection = Rejection("interrupted")
        finally:
            if caller:
                self.connections.end_use(request)
        self._report(rejection, request.remote or "", caller, address)
        response = rejection.response()
        if is_by_id:
            browsers.share(response.headers)
        is_stranger = caller is None or rejection.status == 401
        # An unread body would be taken for the next request.
        if is_stranger or not request.content.at_eof() or self._stop_by is not None:
            response.force_close()
        return response

    async def _without_token(
        self, request: web.BaseRequest, *, is_by_id: bool
    ) -> web.Response | None:
        path = request.raw_path.partition("?")[0]
        if path == HEALTH_PATH:
            if self._health is None or self._health.done():  # A flood shares one question.
                self._health = asyncio.create_task(self._is_member())
            ok = await asyncio.shield(self._health)
            headers = {hdrs.SERVER: "fleetspec"}
            return web.json_response({"ok": ok}, status=200 if ok else 503, headers=headers)
        if path in approvals.PATHS:
            parts = (self._scheduler, self._throttle, self._approvers)
            return await approvals.handle(*parts, request, path)
        return browsers.preflight() if is_by_id and browsers.is_preflight(request) else None

    async def _is_member(self) -> bool:
        question = AskControl(actor="", call=control.HEALTH.name, request=b"{}")
        try:
            answer = await self._scheduler.ask(question, _HEALTH_SECONDS)
        except (Rejection, RefusedError):
            return False
        return msgspec.json.decode(answer.body, type=control.Health).standing == "member"

    async def _serve(
        self, visit: Visit, address: Address | None, target: str
    ) -> web.StreamResponse:
        access = visit.caller.access
        try:
            async with visit.limit:
                self._visits.add(visit)
                if self._stop_by is not None:
                    visit.hurry(self._stop_by - time.monotonic())
                if access.expires:
                    visit.end_within(access.expires - time.time(), "revoked")
                if address:
                    return await self._agents.call(visit, address, target)
                visit.ask_for_body()
                hosts = Hosts(self._scheduler, self.peers, visit)
                return await api.answer(visit, access, hosts, is_from_peer=visit.hops > 0)
        except TimeoutError:
            if visit.response is not None:
                return visit.response
            raise visit.rejection() from None
        finally:
            self._visits.discard(visit)

    def _report(
        self,
        rejection: Rejection,
        remote: str,
        caller: Caller | None = None,
        address: Address | None = None,
    ) -> None:
        access = caller.access if caller else None
        rejected = Rejected(
            error=rejection.error,
            status=rejection.status,
            detail=str(rejection)[:_LONGEST_DETAIL].encode(errors="replace").decode(),
            peer=remote.removeprefix("::ffff:"),
            tenant=access.realm if access and not access.role else "",
            actor=access.actor if access else "",
            address=address,
        )
        self._scheduler.report(rejected)
