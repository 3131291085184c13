"""A worker's side of its link to the scheduler. Leases and held requests outlast that link."""

import asyncio
import contextlib
import itertools
import math
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from fleetspec.contract import ingress as messages
from fleetspec.contract.ingress import Acquire, Answered, Granted, Question, Refused, Settings
from fleetspec.relay.forwarding import Upstream
from fleetspec.relay.link import Link
from fleetspec.relay.rejections import RefusedError, Rejection

HOLD_SECONDS = 120.0

_RECONNECT_SECONDS = 0.05
_MOST_BYTES = 2**30


@dataclass(eq=False, slots=True)
class Lease:
    number: int
    is_sending: bool
    is_passive: bool = False
    outcome: asyncio.Future[None] = field(default_factory=asyncio.Future)
    grant: Granted = Granted()  # noqa: RUF009 (it is frozen)
    granted_at: float = 0.0
    line: socket.socket | None = None  # in the VM's namespace
    upstream: Upstream | None = None
    is_cut: bool = False
    on_cut: Callable[[], None] | None = None

    def cut(self) -> None:
        self.is_cut = True
        if self.on_cut:
            self.on_cut()


class Scheduler:
    def __init__(
        self,
        path: str,
        runtime: str,
        workers: int,
        follow: Callable[[Settings, list[socket.socket]], None],
    ) -> None:
        self._path, self._follow = path, follow
        self._hello = messages.Hello(runtime=runtime, workers=workers)
        self._numbers = itertools.count(1)
        self._link: Link | None = None
        self._is_serving = False  # It has sent its settings over this link.
        self._takes_questions = asyncio.Event()
        self._leases: dict[int, Lease] = {}
        self._wanted: dict[int, Acquire] = {}  # the leases that are not granted yet
        self._questions: dict[int, asyncio.Future[Answered]] = {}
        self._deadline = math.inf  # of the host lease
        self._timer: asyncio.TimerHandle | None = None

    async def stay_linked(self) -> None:
        while True:
            with socket.socket(socket.AF_UNIX) as line:
                line.setblocking(False)
                if line.connect_ex(self._path) == 0:
                    await self._converse(Link(line, messages.ToWorker, self._receive, _MOST_BYTES))
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def acquire(self, wanted: Acquire) -> Lease:
        """Wait until the instance is awake, under this scheduler or the next."""
        number = next(self._numbers)
        lease = self._leases[number] = Lease(number, wanted.sending, wanted.is_passive)
        wanted = self._wanted[number] = replace(wanted, number=number)
        if self._is_serving:
            self._send(wanted)
        try:
            async with asyncio.timeout(None if wanted.is_passive else HOLD_SECONDS):
                await lease.outcome
        except BaseException as error:
            self.release(lease)
            if isinstance(error, TimeoutError):
                raise Rejection("unavailable", detail="it was not awake in time") from None
            raise
        return lease

    def end_sending(self, lease: Lease) -> None:
        lease.is_sending = False
        self._send(messages.Sent(number=lease.number))

    def release(self, lease: Lease) -> None:
        if lease.upstream is not None:
            lease.upstream.abort()  # A close would wait to flush to a guest that does not read.
        elif lease.line:
            lease.line.close()
        self._wanted.pop(lease.number, None)
        if self._leases.pop(lease.number, None):
            self._send(messages.Release(number=lease.number))

    async def ask(self, question: Question, patience: float = HOLD_SECONDS) -> Answered:
        """`patience` is how long to wait for a scheduler that is restarting."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._takes_questions.wait()
        if not self._takes_questions.is_set():
            raise Rejection("unavailable", "the host's scheduler is not running")
        number = next(self._numbers)
        answer = self._questions[number] = asyncio.Future[Answered]()
        self._send(replace(question, number=number))
        try:
            return await answer
        finally:
            del self._questions[number]

    def report(self, message: messages.Replied | messages.Rejected | messages.Load) -> None:
        if self._link:
            self._link.report(message)

    async def _converse(self, link: Link) -> None:
        self._link = link
        for lease in self._leases.values():
            if lease.line and lease.line.fileno() >= 0 and not lease.is_cut:
                number, instance = lease.number, lease.grant.instance
                claim = messages.Claim(number=number, instance=instance, sending=lease.is_sending)
                link.send(claim, lease.line)
        link.send(self._hello)
        try:
            await asyncio.shield(link.ended)
        finally:
            link.close()
            self._link, self._is_serving = None, False
            self._takes_questions.clear()
            for lease in self._leases.values():
                if lease.is_passive and lease.line:  # Its holder asks the next scheduler again.
                    lease.cut()
            for answer in self._questions.values():
                if not answer.done():
                    answer.set_exception(Rejection("restarting"))

    def _send(self, message: messages.ToScheduler) -> None:
        if self._link:
            self._link.send(message)

    def _receive(self, message: messages.ToWorker, sockets: list[socket.socket]) -> None:
        lease, answer = self._leases.get(message.number), self._questions.get(message.number)
        match message:
            case Settings():
                self._follow(message, sockets)
                self._send(messages.Applied(number=message.number))
                self._begin_serving()
            case messages.Deadline():
                self._deadline = math.inf if message.until is None else message.until
                self._enforce_deadline()
            case messages.Closing():
                self._takes_questions.clear()
            case Granted() if lease and not lease.outcome.done():
                del self._wanted[lease.number]
                lease.grant, lease.granted_at = message, time.monotonic()
                lease.line = sockets[0] if sockets else None
                lease.is_cut = bool(sockets) and lease.granted_at >= self._deadline
                lease.outcome.set_result(None)
            case messages.Cut() if lease:
                lease.cut()
            case Refused() if lease and not lease.outcome.done():
                lease.outcome.set_exception(RefusedError(message))
            case Refused() if answer and not answer.done():
                answer.set_exception(RefusedError(message))
            case Answered() if answer and not answer.done():
                answer.set_result(message)
            case _:  # Its caller has left.
                for each in sockets:
                    each.close()

    def _enforce_deadline(self) -> None:
        """Cut the requests to this host's agents in time, even if the scheduler is down."""
        if self._timer:
            self._timer.cancel()
        if (left := self._deadline - time.monotonic()) <= 0:
            for lease in [each for each in self._leases.values() if each.line]:
                lease.cut()
        elif left < math.inf:
            self._timer = asyncio.get_running_loop().call_later(left, self._enforce_deadline)

    def _begin_serving(self) -> None:
        if not self._is_serving:
            self._is_serving = True
            self._takes_questions.set()
            for wanted in self._wanted.values():
                self._send(wanted)
