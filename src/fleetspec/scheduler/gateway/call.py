"""A guest's call and its reply, which outlast any connection and any sleep of the agent."""

import asyncio
import tempfile
import time

import msgspec

from fleetspec.contract import wire
from fleetspec.contract.actions import Intent
from fleetspec.contract.wire import Attempt, Head
from fleetspec.scheduler.actions import monitor
from fleetspec.scheduler.actions.errand import ABANDONED, Denied, Reply
from fleetspec.scheduler.gateway.cancellation import Cancellations
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager

_PIECE = 2**16


class Call:
    def __init__(
        self,
        manager: InstanceManager,
        instance: Instance,
        attempt: Attempt,
        cancellations: Cancellations,
    ) -> None:
        self.instance, self.attempt, self.cancellations = instance, attempt, cancellations
        self.abandoned = self.finished = False
        self.listener: asyncio.StreamWriter | None = None
        self.unheard_since = time.monotonic()
        self.size = 0
        self._manager = manager
        self._head: Head | None = None
        # The file has no name, so nothing of it outlives the call.
        self._spool = tempfile.SpooledTemporaryFile(_PIECE, dir=str(manager.storage.root))  # noqa: SIM115
        self._withheld = self._broken = self._has_news = self._is_known = False
        self._released = 0  # how many bytes of a withheld event stream may pass
        self._changed = asyncio.Event()
        self._rousing: asyncio.Task[None] | None = None

    @property
    def is_under_way(self) -> bool:
        """Whether the agent may have seen some of a reply."""
        return self.attempt.offset is not None or (self._head is not None and not self._withheld)

    @property
    def status(self) -> int | None:
        return self._head.status if self._head and not self._broken else None

    def begin(self, head: Head, *, withhold: bool = False) -> None:
        self._head, self._withheld, self.size = head, withhold, 0
        self._spool.truncate(0)
        self._changed_by(news=False)

    def write(self, piece: bytes, *, news: bool = True) -> None:
        if piece and not self._spool.closed:
            self._spool.seek(self.size)
            self.size += self._spool.write(piece)
            self._changed_by(news=news and not self._withheld)

    def release_events(self, *, news: bool) -> None:
        """Let a withheld stream pass as far as it is written, from its first message on."""
        if news or self._released:
            self._released = self.size
            self._changed_by(news=news)

    def whole(self, limit: int) -> Reply | None:
        if self._head is None or self.size > limit:
            return None
        return Reply(head=self._head, body=self._read(0, self.size))

    def finish(self, reply: Reply | None = None, *, broken: bool = False) -> None:
        if reply and self._released:
            # The stream has begun, so the gateway's answer takes the place of its result.
            self.size = self._released
            self.write(b"data: %s\n\n" % reply.body)
        elif reply:
            self.begin(reply.head)
            self.write(reply.body)
        elif broken and self._withheld:
            self.size = self._released
        self.finished, self._broken, self._withheld = True, broken, False
        self._changed_by(news=True)

    def close(self) -> None:
        self.disown()
        self._spool.close()

    def disown(self) -> None:
        """Assume that the agent does not know of this call, until it asks again."""
        self._is_known = False
        if self.size > self._released:
            self._released = 0  # The result has come, so a restored agent is asked nothing again.
        self.hang_up()

    def abandon(self) -> None:
        self.abandoned = True
        self.disown()

    def hang_up(self) -> None:
        if self.listener:
            self.listener.transport.abort()
        self.listener, self.unheard_since = None, time.monotonic()
        self._changed_by(news=False)

    def given_up(self, intent: Intent) -> str | None:
        return ABANDONED if self.abandoned else self.cancellations.why(self, intent)

    async def until_asked(self, *, coherent: bool) -> None:
        while not (self.abandoned or self.instance.erased):
            vm = self.instance.admitting() if coherent else self.instance.vm
            if vm and self.listener and not self.instance.quarantined:
                return
            self._rouse()
            changes = (self._changed.wait(), self.instance.next_change())
            waits = [asyncio.ensure_future(change) for change in changes]
            try:
                await asyncio.wait(waits, timeout=5, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()
        raise Denied("not_run", ABANDONED)

    def attach(self, writer: asyncio.StreamWriter) -> None:
        self.hang_up()
        self.listener, self._is_known, self.abandoned = writer, True, False
        self._changed_by(news=False)

    async def deliver(self, writer: asyncio.StreamWriter, offset: int | None) -> None:
        """Send the reply from `offset` on, as it arrives."""
        while not self.finished and (self._head is None or (self._withheld and not self._released)):
            await self._changed.wait()
        sent = offset or 0
        if self._head:
            _frame(writer, msgspec.json.encode(self._head))
        while sent < self.size or not self.finished:
            if sent < (end := self._released if self._withheld else self.size):
                _frame(writer, piece := self._read(sent, min(_PIECE, end - sent)))
                sent += len(piece)
                await writer.drain()
            else:
                self._has_news = False
                self._account()
                await self._changed.wait()
        writer.write(wire.LENGTH.pack(wire.BROKEN if self._broken else 0))

    def _read(self, offset: int, length: int) -> bytes:
        self._spool.seek(offset)
        return self._spool.read(length)

    def _changed_by(self, *, news: bool) -> None:
        self._has_news |= news
        if news and self._is_known and (vm := self.instance.vm):
            vm.last_busy = time.monotonic()
        if self._has_news and (self.listener is None or self.instance.is_locked):
            self._rouse()
        self._account()
        self._changed.set()
        self._changed = asyncio.Event()

    def _account(self) -> None:
        awaited, vm = self.instance.awaited, self.instance.vm
        if not self._is_known or self._has_news:
            awaited.discard(self.attempt.id)
        elif self.attempt.id not in awaited:
            awaited.add(self.attempt.id)
            if vm and not vm.began_waiting.done():
                vm.began_waiting.set_result(None)
        self._manager.metering.mark(self.instance)

    def _rouse(self) -> None:
        if self._is_known and (self._rousing is None or self._rousing.done()):
            self._rousing = self._manager.tasks.spawn(monitor.rouse(self._manager, self.instance))


def _frame(writer: asyncio.StreamWriter, content: bytes) -> None:
    writer.write(wire.LENGTH.pack(len(content)) + content)
