"""Checks a request's token, and takes it to an agent, to one of the APIs or to the console."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import hdrs, web

from fleetspec.api import server as api
from fleetspec.console import files as console
from fleetspec.contract import access as accesses
from fleetspec.contract import actions, control, transit
from fleetspec.contract.ingress import Address, AskControl, AskPeer, Rejected, Settings
from fleetspec.e2b import errors as e2b_errors
from fleetspec.e2b import server as e2b
from fleetspec.e2b import targets
from fleetspec.ingress import addresses, approvals, browsers, tokens, visits
from fleetspec.ingress.agents import Agents
from fleetspec.ingress.connections import Connections
from fleetspec.ingress.hosts import Hosts
from fleetspec.ingress.peers import Peers
from fleetspec.ingress.scheduler import Scheduler
from fleetspec.ingress.throttle import Throttle
from fleetspec.ingress.tokens import Caller, Tokens
from fleetspec.ingress.visits import Visit
from fleetspec.ingress.workspaces import Workspaces
from fleetspec.relay.rejections import RefusedError, Rejection

log = logging.getLogger(__name__)

HEALTH_PATH = "/v1/health"

_HEALTH_SECONDS = 10
_LONGEST_DETAIL = 2000
_NEEDS_TRAFFIC_TOKEN = "this port needs the traffic access token"


class Server:
    def __init__(self, scheduler: Scheduler, throttle: Throttle) -> None:
        self._scheduler, self._throttle = scheduler, throttle
        self.connections = Connections(self._handle, self._report)
        self.peers = Peers()
        self._agents = Agents(scheduler, self.peers)
        self._tokens = Tokens({})
        self._per_user: frozenset[tuple[str, str]] = frozenset()
        self._approvers: frozenset[bytes] = frozenset()
        self._public: dict[str, accesses.Access] = {}  # by tenant
        self._visits: set[Visit] = set()
        self._health: asyncio.Task[bool] | None = None
        self._stop_by: float | None = None

    def follow(self, settings: Settings) -> None:
        self._public = {tenant: accesses.of_public(tenant) for tenant in settings.public_tenants}
        of_peers = {
            tokens.digest_of(identity.token): self._public[tenant]
            for tenant in self._public.keys() & settings.realms.keys()
            for identity in settings.realms[tenant].identities
        }
        self._tokens, self._per_user = Tokens(settings.tokens | of_peers), settings.per_user
        self._approvers = settings.approver_tokens
        self.peers.follow(settings)
        self._agents.spares.clear()
        self._agents.shares_leases = not settings.traces
        for each in self._visits:
            token, realm = each.caller.token, each.caller.access.realm
            now = self._tokens.access_of(token) if token else self._public.get(realm)
            if not each.is_still_allowed(now):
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
        if sandbox_target := targets.of(request):
            return await self._handle_e2b(request, sandbox_target)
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
            visit = Visit(request, caller, self.peers.hops(request, caller.access.realm))
            if address:
                return await self._serve(
                    visit, functools.partial(self._agents.call, visit, address, target)
                )
            return await self._serve(visit, functools.partial(self._answer_api, visit))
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
        return self._closing_if_need_be(request, response, is_stranger=caller is None)

    async def _handle_e2b(
        self, request: web.BaseRequest, target: targets.Target
    ) -> web.StreamResponse:
        """A caller without a token may be at a public port of any tenant that has some."""
        callers, rejection = list[Caller](), Rejection("forbidden", _NEEDS_TRAFFIC_TOKEN)
        try:
            e2b.refuse_signed_url(request, target)
            if target.is_port and not target.token:
                callers = [Caller(each, "") for each in self._public.values()]
            else:
                callers = [
                    self._throttle.attempt(request.remote, target.token, self._tokens.identify)
                ]
            for caller in callers:
                try:
                    return await self._serve_e2b(request, target, caller)
                except Rejection as error:
                    if (rejection := error).error not in ("unknown", "unauthorized"):
                        break
        except Rejection as error:
            rejection = error
        except Exception:
            log.exception("the ingress failed")
            rejection = Rejection("interrupted")
        self._report(rejection, request.remote or "", next(iter(callers), None))
        response = e2b_errors.response(rejection, target, request)
        return self._closing_if_need_be(
            request, response, is_stranger=not (callers and target.token)
        )

    async def _serve_e2b(
        self, request: web.BaseRequest, target: targets.Target, caller: Caller
    ) -> web.StreamResponse:
        self.connections.begin_use(request)
        try:
            self._throttle.charge(caller.access)
            hops = self.peers.hops(request, caller.access.realm)
            visit = Visit(request, caller, hops, is_bearer=False)
            work = functools.partial(e2b.answer, visit, target, caller.access, *self._ways(visit))
            return await self._serve(visit, work)
        finally:
            self.connections.end_use(request)

    async def _answer_api(self, visit: Visit) -> web.StreamResponse:
        visit.ask_for_body()
        ways, access = self._ways(visit), visit.caller.access
        return await api.answer(visit, access, *ways, is_from_peer=visit.hops > 0)

    def _ways(self, visit: Visit) -> tuple[Hosts, Workspaces]:
        hosts = Hosts(self._scheduler, self.peers, visit)
        return hosts, Workspaces(self._scheduler, self._agents, visit)

    def _closing_if_need_be(
        self, request: web.BaseRequest, refusal: web.Response, *, is_stranger: bool
    ) -> web.Response:
        is_unread = not request.content.at_eof()  # That body would be taken for the next request.
        if is_stranger or refusal.status == 401 or is_unread or self._stop_by is not None:
            refusal.force_close()
        return refusal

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
        if path == actions.APPROVALS_PATH:
            return await approvals.handle(self._scheduler, self._throttle, self._approvers, request)
        if path == transit.PEER_PATH:
            return await self._answer_peer(request)
        if request.method == hdrs.METH_GET and (file := console.find(path)):
            return web.Response(body=file.content, headers={"Server": "fleetspec", **file.headers})
        return browsers.preflight() if is_by_id and browsers.is_preflight(request) else None

    async def _answer_peer(self, request: web.BaseRequest) -> web.Response:
        """The tenant is in the query, so that no stranger's body is read."""
        self.peers.require_peer(request, tenant := request.query.get("tenant", ""))
        try:
            question = msgspec.json.decode(await request.read(), type=transit.PeerQuestion)
            asked = AskPeer(question=msgspec.structs.replace(question, tenant=tenant))
            return web.Response(body=(await self._scheduler.ask(asked, _HEALTH_SECONDS)).body)
        except (ValueError, RefusedError) as error:
            raise Rejection("unavailable", detail=f"a peer's question failed: {error}") from None

    async def _is_member(self) -> bool:
        question = AskControl(actor="", call=control.HEALTH.name, request=b"{}")
        try:
            answer = await self._scheduler.ask(question, _HEALTH_SECONDS)
        except (Rejection, RefusedError):
            return False
        return msgspec.json.decode(answer.body, type=control.Health).standing == "member"

    async def _serve(
        self, visit: Visit, work: Callable[[], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        access = visit.caller.access
        try:
            async with visit.limit:
                self._visits.add(visit)
                if self._stop_by is not None:
                    visit.hurry(self._stop_by - time.monotonic())
                if access.expires:
                    visit.end_within(access.expires - time.time(), "revoked")
                return await work()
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
