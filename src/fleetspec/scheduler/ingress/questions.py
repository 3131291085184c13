"""Answers the ingress's questions. A worker is not root, so it gets only some control calls."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from fleetspec.contract import api, control
from fleetspec.contract.actions import Shown
from fleetspec.contract.ingress import (
    Answered,
    AskApproval,
    AskControl,
    AskOperation,
    AskPeer,
    Question,
)
from fleetspec.policy import roles
from fleetspec.scheduler.control.calls import Calls
from fleetspec.scheduler.lifecycle import agent_output
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.telemetry import audit

if TYPE_CHECKING:
    from fleetspec.scheduler.applications.orders import Orders


class Questions:
    def __init__(self, manager: InstanceManager, calls: Calls) -> None:
        self._manager, self._calls = manager, calls
        self._open = Counter[str]()

    @functools.cached_property
    def _orders(self) -> "Orders":
        from fleetspec.scheduler.applications.orders import Orders

        return Orders(self._manager, self._calls.erase_copies)

    async def answer(self, question: Question) -> Answered:
        status = 200
        match question:
            case AskOperation():
                audit.actor.set(question.actor)
                with self._slot(question.order.tenant):
                    done = await self._orders.carry_out(question.order)
                status, body = done.status, done.body
            case AskControl():
                audit.actor.set(question.actor)
                with self._slot(question.actor):
                    body = msgspec.json.encode(await self._control(question))
            case AskPeer():
                body = msgspec.json.encode(await self._calls.answer_peer(question.question))
            case AskApproval():
                shown = await self._hear_approver(question)
                listed = [{**msgspec.structs.asdict(each), "seen": each.seen} for each in shown]
                body = msgspec.json.encode(listed)
        return Answered(number=question.number, status=status, body=body)

    @contextlib.contextmanager
    def _slot(self, holder: str) -> Iterator[None]:
        if self._open[holder] >= api.MAX_OPEN_CALLS:
            message = f"{holder} has {api.MAX_OPEN_CALLS} calls open on a host; try again"
            raise OperationError("limited", message)
        self._open[holder] += 1
        try:
            yield
        finally:
            self._open -= Counter([holder])

    async def _control(self, question: AskControl) -> object:
        call = roles.CALLS[question.call]
        request = msgspec.json.decode(question.request, type=call.request)
        reply = await getattr(self._calls, call.name)(request)
        if isinstance(reply, control.Logs):  # Unlike root, its reader cannot have the secrets.
            instance = await self._manager.registry.find_by_name_or_id(request.instance)
            text = agent_output.masked(instance.declared, reply.text, keep_lines=True)
            return msgspec.structs.replace(reply, text=text)
        return reply

    async def _hear_approver(self, question: AskApproval) -> list[Shown]:
        from fleetspec.scheduler.actions import approvers, decisions

        if not question.token:
            return await self._calls.approver(approvers.read_signed(question.statement))
        seats = approvers.by_token(self._manager.release, question.token)
        return await decisions.hear(self._manager, seats, approvers.read(question.statement))
