"""Listens to each guest that has a risk policy. The socket says who calls; no header does."""

import asyncio
import contextlib
import socket
import time
from asyncio import StreamReader, StreamWriter
from dataclasses import dataclass, field

import msgspec

from fleetspec.contract import wire
from fleetspec.contract.actions import UNSENT
from fleetspec.contract.wire import Attempt
from fleetspec.scheduler.actions import book, monitor
from fleetspec.scheduler.actions.errand import ABANDONED, Denied
from fleetspec.scheduler.applications.receipts import Receipts
from fleetspec.scheduler.gateway import answers, routing
from fleetspec.scheduler.gateway.call import Call
from fleetspec.scheduler.gateway.cancellation import Cancellations
from fleetspec.scheduler.gateway.upstream import Upstream
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.vm import link

# These limits apply to each instance.
MOST_CALLS = 32
MOST_BODY_BYTES = 2 * wire.MAX_BODY_BYTES
CALLS_EACH_SECOND = 50
# A running guest that has not asked again by now has forgotten the call.
UNHEARD_SECONDS = 120

FINISH_SECONDS = 20

_ARRIVING_SECONDS = 120
_MOST_CONNECTIONS = 2 * MOST_CALLS

_Tasks = set[asyncio.Task[None]]


@dataclass
class _OpenCalls:
    calls: dict[str, Call] = field(default_factory=dict)
    body_bytes: int = 0


class Gateway:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._upstream = Upstream(manager)
        self._cancellations = Cancellations(manager)
        self._receipts = Receipts(manager)
        self._by_instance: dict[str, _OpenCalls] = {}

    async def finish(self) -> None:
        """Wait for the actions that are being sent, so that a restart leaves no outcome unknown."""
        deadline = time.monotonic() + FINISH_SECONDS
        while time.monotonic() < deadline and any(
            action.state == "dispatching" and not action.in_guest
            for action in self._manager.ledger.open.values()
        ):
            await asyncio.sleep(0.05)

    def attach(self, instance: Instance, vm: RunningVm) -> None:
        """Listen to a new or adopted VM whose guest has a gateway."""
        row = instance.row
        for call in list(self._open(instance).calls.values()):
            call.unheard_since = time.monotonic()
            if call.instance is not instance:
                self._drop(call)  # The instance has been on another host since.
            elif row.reason != "wake":
                # After a restore or a new start, the ledger must answer the call.
                self._drop(call) if call.finished else call.disown()
        if row.reason == "start":
            self._manager.tasks.spawn(monitor.forget_calls(self._manager, instance, row.since))
        listener = link.listen(vm.jail.gateway_socket, vm.uid, _MOST_CONNECTIONS)
        self._manager.tasks.spawn(self._listen(instance, vm, listener))

    async def _listen(self, instance: Instance, vm: RunningVm, listener: socket.socket) -> None:
        serving: _Tasks = set()
        accepting = asyncio.create_task(self._accept(instance, vm, listener, serving))
        while not (await asyncio.wait([vm.process.ended], timeout=UNHEARD_SECONDS / 4))[0]:
            for call in list(self._open(instance).calls.values()):
                if not (call.listener or instance.admitting()):
                    call.unheard_since = time.monotonic()
                elif not call.listener and time.monotonic() - call.unheard_since > UNHEARD_SECONDS:
                    self._abandon(call)
        for task in (accepting, *serving):
            task.cancel()
        await asyncio.wait([accepting, *serving])
        listener.close()
        while instance.is_locked:
            await instance.next_change()
        if instance.vm is None:
            for call in list(self._open(instance).calls.values()):
                if instance.erased or call.attempt.id not in instance.row.awaited_calls:
                    self._abandon(call)
            self._tidy(instance)

    async def _accept(
        self, instance: Instance, vm: RunningVm, listener: socket.socket, serving: _Tasks
    ) -> None:
        loop, due = asyncio.get_running_loop(), 0.0
        while True:
            # A second's worth may come at once. The rest wait in the guest's own backlog.
            due = max(due, loop.time() - 1) + 1 / CALLS_EACH_SECOND
            await asyncio.sleep(due - loop.time())
            with contextlib.suppress(OSError):
                connection, _ = await loop.sock_accept(listener)
                if len(serving) >= _MOST_CONNECTIONS:
                    connection.close()
                    continue
                task = self._manager.tasks.spawn(self._serve(instance, vm, connection))
                serving.add(task)
                task.add_done_callback(serving.discard)

    async def _serve(self, instance: Instance, vm: RunningVm, connection: socket.socket) -> None:
        vm.called_gateway = True
        reader, writer = await asyncio.open_unix_connection(
            sock=connection, limit=wire.MAX_LINE_BYTES
        )
        try:
            with contextlib.suppress(OSError, EOFError, ValueError, RecursionError):
                async with asyncio.timeout(_ARRIVING_SECONDS):
                    attempt = msgspec.json.decode(await reader.readline(), type=Attempt)
                    # An older generation asks again once it has been handed the new one.
                    if instance.vm is not vm or attempt.generation != instance.row.generation:
                        return
                    call = await self._find(instance, attempt, reader)
                await self._converse(call, attempt.offset, reader, writer)
        finally:
            writer.close()

    async def _find(self, instance: Instance, attempt: Attempt, reader: StreamReader) -> Call:
        own = self._open(instance)
        fits = len(own.calls) < MOST_CALLS and own.body_bytes + attempt.length <= MOST_BODY_BYTES
        if known := own.calls.get(attempt.id):
            await _skip(reader, attempt.length)
            return known
        call = Call(self._manager, instance, attempt, self._cancellations)
        if not fits:
            await _skip(reader, attempt.length)
            if attempt.repeat:  # The call may have been sent, so it must not be refused.
                raise ValueError("it will ask again")
            limits = f"{MOST_CALLS} calls or {MOST_BODY_BYTES >> 20} MiB"
            denied = Denied("limited", f"this instance has {limits} open", retry_after=1)
            call.finish(answers.denial(denied))
            return call
        own.body_bytes += attempt.length
        try:
            body = await reader.readexactly(attempt.length)
        except BaseException:
            own.body_bytes -= attempt.length
            raise
        if own.calls.setdefault(attempt.id, call) is call:
            self._manager.tasks.spawn(self._answer(own, call, body))
        else:
            own.body_bytes -= attempt.length
        return own.calls[attempt.id]

    async def _answer(self, own: _OpenCalls, call: Call, body: bytes) -> None:
        try:
            await routing.answer(self._manager, self._upstream, self._receipts, call, body)
        finally:
            own.body_bytes -= len(body)
        if call.abandoned:
            self._drop(call)

    async def _converse(
        self, call: Call, offset: int | None, reader: StreamReader, writer: StreamWriter
    ) -> None:
        call.attach(writer)
        delivering = self._manager.tasks.spawn(call.deliver(writer, offset))
        try:
            if await reader.read(1) in (wire.RECEIVED, wire.ABANDONED):
                self._abandon(call)
        finally:
            delivering.cancel()
            if call.listener is writer:
                call.hang_up()
            await asyncio.gather(delivering, return_exceptions=True)

    def _abandon(self, call: Call) -> None:
        """Give up a call that its agent has left. An action that is being sent goes on."""
        call.abandon()
        if call.finished:
            self._drop(call)
        elif action := self._manager.ledger.of_call(call.instance.row.id, call.attempt.id):
            manager = self._manager
            manager.tasks.spawn(book.move(manager, action, UNSENT, "withdrawn", ABANDONED))

    def _drop(self, call: Call) -> None:
        call.close()
        calls = self._open(call.instance).calls
        if calls.get(call.attempt.id) is call:
            del calls[call.attempt.id]
        self._tidy(call.instance)

    def _open(self, instance: Instance) -> _OpenCalls:
        return self._by_instance.setdefault(instance.row.id, _OpenCalls())

    def _tidy(self, instance: Instance) -> None:
        if instance.vm is None and not self._open(instance).calls:
            del self._by_instance[instance.row.id]


async def _skip(reader: StreamReader, length: int) -> None:
    while length:
        length -= len(await reader.readexactly(min(length, 2**16)))
