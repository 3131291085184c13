"""The schedulers that one caller can reach: this host's over the link, and others as peers."""

import msgspec

from fleetspec.api import routes
from fleetspec.contract.access import Minted
from fleetspec.contract.api import Answer, Order
from fleetspec.contract.ingress import AskControl, AskOperation
from fleetspec.ingress import tokens
from fleetspec.ingress.peers import Peers
from fleetspec.ingress.scheduler import Scheduler
from fleetspec.ingress.visits import Visit


class Hosts:
    def __init__(self, scheduler: Scheduler, peers: Peers, visit: Visit) -> None:
        self._scheduler, self._peers = scheduler, peers
        self._caller, self._actor = visit.caller, visit.caller.access.actor
        self.here = peers.here
        self.others = () if visit.hops else peers.hosts_of(visit.caller.access.realm)

    async def order(self, host: str, order: Order) -> Answer:
        if host != self.here:
            body = msgspec.json.encode(order)
            answer = await self._peers.post(self._caller, host, routes.ORDER_PATH, body)
            return msgspec.json.decode(answer, type=Answer)
        answered = await self._scheduler.ask(AskOperation(actor=self._actor, order=order))
        return Answer(status=answered.status, body=answered.body)

    async def control(self, host: str, call: str, request: bytes) -> bytes:
        if host != self.here:
            path = routes.CONTROL_PATH.format(host=host, call=call)
            return await self._peers.post(self._caller, host, path, request)
        question = AskControl(actor=self._actor, call=call, request=request)
        return (await self._scheduler.ask(question)).body

    def mint(self, instance: str, expires: int, scope: Minted) -> str:
        return tokens.mint(self._caller, instance, expires, scope)
