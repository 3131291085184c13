"""Serves an ingress that runs in the scheduler's own process."""

import contextlib
from collections.abc import AsyncIterator

from fleetspec.contract.actions import Shown
from fleetspec.scheduler.ingress.addresses import Address
from fleetspec.scheduler.ingress.backend import Forward, NotAnApprover
from fleetspec.scheduler.ingress.server import Ingress
from fleetspec.scheduler.relay.forwarding import Relay
from fleetspec.scheduler.telemetry import audit
from fleetspec.scheduler.wiring import Scheduler


def new_ingress(scheduler: Scheduler) -> Ingress:
    return Ingress(LocalBackend(scheduler, Relay()))


class LocalBackend:
    def __init__(self, scheduler: Scheduler, relay: Relay) -> None:
        self._manager, self._calls, self._relay = scheduler.manager, scheduler.calls, relay

    def is_member(self) -> bool:
        return self._manager.registry.membership == "member"

    @contextlib.asynccontextmanager
    async def lease(self, address: Address, client: str) -> AsyncIterator[Forward]:
        audit.actor.set(f"client:{client}")
        instance = await self._manager.registry.route(address.tenant, address.agent, address.key)
        async with self._manager.lease(instance) as vm:
            row, tally = instance.row, self._manager.tallies.for_requests(instance)
            yield lambda exchange, target: self._relay.forward(exchange, row, vm, target, tally)

    def conceal(self, name: str, text: str) -> tuple[str, str]:
        pseudonyms = self._manager.audit.pseudonyms
        return pseudonyms.alias(name), pseudonyms.conceal(text, name)

    def check_approver(self, token: bytes) -> None:
        from fleetspec.scheduler.actions import approvers

        try:
            approvers.by_token(self._manager.release, token)
        except approvers.Stranger as error:
            raise NotAnApprover(str(error)) from None

    async def answer_approver(self, token: bytes, body: bytes) -> list[Shown]:
        from fleetspec.scheduler.actions import approvers, decisions

        try:
            if not token:
                return await self._calls.approver(approvers.read_signed(body))
            seats = approvers.by_token(self._manager.release, token)
            return await decisions.hear(self._manager, seats, approvers.read(body))
        except approvers.Stranger as error:
            raise NotAnApprover(str(error)) from None
