"""The scheduler's side of its link to one worker of the ingress."""

import asyncio
import socket
from collections.abc import Callable

from fleetspec.contract import api
from fleetspec.contract import ingress as messages
from fleetspec.relay.link import Link
from fleetspec.scheduler.ingress.admission import Admission
from fleetspec.scheduler.ingress.leases import Leases
from fleetspec.scheduler.ingress.questions import Questions
from fleetspec.scheduler.ingress.refusals import RejectionLog, refusal
from fleetspec.scheduler.lifecycle.manager import InstanceManager

_MOST_BYTES = 2**21


class Worker:
    def __init__(
        self,
        manager: InstanceManager,
        connected: socket.socket,
        shared: tuple[Admission, Questions, RejectionLog],
        on_hello: Callable[["Worker"], None],
    ) -> None:
        admission, self._questions, self._rejections = shared
        self._manager, self._on_hello = manager, on_hello
        self.link = Link(connected, messages.ToScheduler, self._receive, _MOST_BYTES)
        self.leases = Leases(manager, admission, self.link)
        self.hello: messages.Hello | None = None
        self.applied = 0  # the number of the settings that it follows
        self.connections = 0
        self.working: set[asyncio.Task[None]] = set()  # its questions that a stop waits for
        # Its messages wait until the scheduler has adopted the VMs. None means that it has.
        self._early: list[tuple[messages.ToScheduler, list[socket.socket]]] | None = []
        self.link.ended.add_done_callback(lambda _: self.leases.release_all())

    def resume(self) -> None:
        early, self._early = self._early or [], None
        for message, sockets in early:
            self._receive(message, sockets)

    def _receive(self, message: messages.ToScheduler, sockets: list[socket.socket]) -> None:
        if isinstance(message, messages.Hello):
            self.hello = message
            self._on_hello(self)
        elif self._early is not None:
            self._early.append((message, sockets))
        else:
            try:
                if not self.link.ended.done():
                    self._handle(message, sockets)
            finally:
                for each in sockets:
                    each.close()

    def _handle(self, message: messages.ToScheduler, sockets: list[socket.socket]) -> None:
        match message:
            case messages.Replied():
                self.leases.count_reply(message)
            case messages.Acquire():
                self.leases.acquire(message)
            case messages.Release():
                self.leases.release(message.number)
            case messages.Sent():
                self.leases.end_sending(message.number)
            case messages.Claim():
                self.leases.claim(message, sockets[0])
            case messages.Rejected():
                self._rejections.note(message)
            case messages.Load():
                self.connections = message.connections
            case messages.Applied():
                self.applied = message.number
            case messages.AskOperation() if message.order.operation == api.EVENTS.name:
                self._manager.tasks.spawn(self._answer(message))  # It only waits.
            case (
                messages.AskOperation()
                | messages.AskControl()
                | messages.AskApproval()
                | messages.AskPeer()
            ):
                self.working.add(task := self._manager.tasks.spawn(self._answer(message)))
                task.add_done_callback(self.working.discard)

    async def _answer(self, question: messages.Question) -> None:
        try:
            self.link.send(await self._questions.answer(question))
        except Exception as error:
            self.link.send(refusal(question.number, error))
