"""Takes a request to its instance: leases it, and relays to its VM or to the host that owns it."""

from aiohttp import web
from msgspec.structs import replace

from fleetspec.api import owners
from fleetspec.contract.api import Named
from fleetspec.contract.ingress import Acquire, Address, Replied
from fleetspec.contract.workspace import Purpose
from fleetspec.ingress.hosts import Hosts
from fleetspec.ingress.peers import Peers
from fleetspec.ingress.scheduler import Lease, Scheduler
from fleetspec.ingress.spares import Spares
from fleetspec.ingress.visits import Visit
from fleetspec.relay import forwarding
from fleetspec.relay.forwarding import Failure, Way
from fleetspec.relay.rejections import RefusedError, Rejection

_TRACEPARENT = "traceparent"
_TOLD = ("invalid", "unknown", "quarantined", "limited")


class Agents:
    def __init__(self, scheduler: Scheduler, peers: Peers) -> None:
        self._scheduler, self._peers = scheduler, peers
        self.spares = Spares(scheduler)
        self.shares_leases = True

    async def call(self, visit: Visit, address: Address, target: str) -> web.StreamResponse:
        visit.agent, key = address.agent, (address, visit.caller.access.actor, visit.hops)
        spare = None if visit.is_sending else self.spares.take(key)
        lease, is_reusable = spare or await self.acquire(visit, address), False
        is_wanted = self.shares_leases and self.spares.is_wanted(key)
        way = Way(target, keep_alive=bool(spare) or is_wanted)
        lease.on_cut = lambda: visit.end_within(0, "cut")
        try:
            response = await self._relay(visit, lease, way)
            # Some servers close a connection after an error, and do not say so.
            is_reusable = way.keep_alive and response.status < 500 and not lease.is_sending
        except Failure as failure:
            if spare:
                self.spares.distrust(key)
            if visit.stalled:
                raise Rejection("stalled") from None
            self._scheduler.report(Replied(number=lease.number, status=None))
            where = lease.grant.owner or f"its port {lease.grant.port}"
            error = "interrupted" if visit.sent else "unavailable"
            raise Rejection(error, detail=f"{where} gave no reply: {failure}") from None
        finally:
            if lease.is_cut and visit.response is None:
                self._scheduler.report(Replied(number=lease.number, status=None))
            lease.on_cut = None
            self.spares.give_back(key, lease, is_reusable=is_reusable)
        return response

    async def relay_if_elsewhere(self, visit: Visit, address: Address) -> web.StreamResponse | None:
        if not self._peers.hosts_of(visit.caller.access.realm):
            return None
        lease = await self.acquire(visit, address, only_locates=True)
        try:
            return await self._relay(visit, lease, Way("")) if lease.grant.owner else None
        except Failure as failure:
            error = "stalled" if visit.stalled else "interrupted" if visit.sent else "unavailable"
            raise Rejection(error, detail=f"{lease.grant.owner} gave no reply: {failure}") from None
        finally:
            self._scheduler.release(lease)

    async def acquire(
        self,
        visit: Visit,
        address: Address,
        purpose: Purpose | None = None,
        *,
        only_locates: bool = False,
    ) -> Lease:
        access, parent = visit.caller.access, visit.headers.get(_TRACEPARENT, "")[:64]
        wanted = Acquire(
            address=address,
            actor=access.actor,
            agents=access.agents,
            reaches_forks=access.role is not None,
            sending=visit.is_sending and not purpose,
            purpose=purpose,
            only_locates=only_locates,
            traceparent=parent if parent.isascii() else "",
        )
        try:
            try:
                return await self._scheduler.acquire(wanted)
            except RefusedError as error:
                # A host has routes only for its own tenants, and none for ids.
                may_be_elsewhere = (address.id or access.role) and not visit.hops
                if not (error.refused.code == "unknown" and may_be_elsewhere):
                    raise
            hosts = Hosts(self._scheduler, self._peers, visit)
            session = owners.Session(hosts, access, address.tenant, address.id)
            owner = await owners.locate(session, Named(agent=address.agent, key=address.key))
            elsewhere = owner if owner != hosts.here else None
            return await self._scheduler.acquire(replace(wanted, owner=elsewhere))
        except RefusedError as error:
            refused = error.refused
            if refused.code == "unauthorized":
                raise Rejection("forbidden", "this port needs the traffic access token") from None
            is_told = refused.code in _TOLD or (refused.code == "conflict" and refused.public)
            kind = refused.code if is_told else "unavailable"
            raise Rejection(kind, refused.public, detail=refused.message) from None

    async def _relay(self, visit: Visit, lease: Lease, way: Way) -> web.StreamResponse:
        grant = lease.grant
        if lease.is_cut:
            raise Rejection("unavailable", detail="its VM ended")
        if grant.owner:
            lease.upstream = await self._peers.prepare(visit, grant.owner, lease.upstream)
            way.target, way.is_peer = visit.request.raw_path, True
        else:
            assert lease.line is not None
            if lease.upstream is None:
                lease.upstream = await forwarding.connect_to_guest(lease.line, grant.port)
            way.silence, way.notice = forwarding.SILENT_SECONDS + grant.patience, grant.notice
            if grant.traceparent:
                visit.headers[_TRACEPARENT] = grant.traceparent

        def report(status: int, agent_seconds: float) -> None:
            seconds = {"agent_seconds": agent_seconds, "total_seconds": visit.seconds()}
            self._scheduler.report(Replied(number=lease.number, status=status, **seconds))

        way.on_reply, way.on_sent = report, lambda: self._scheduler.end_sending(lease)
        visit.ask_for_body()
        return await forwarding.carry(visit, lease.upstream, way)
