"""Answers one VM's requests to its write log, one at a time."""

import asyncio
import contextlib
import logging
import time

import msgspec

from fleetspec.contract import guest, write_log
from fleetspec.contract.write_log import Entry, Reply, Request
from fleetspec.policy import log_history
from fleetspec.scheduler.lifecycle import log_places
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.snapshots.log_files import Batch
from fleetspec.scheduler.system import failpoints
from fleetspec.scheduler.system.errors import OperationError, describe

log = logging.getLogger(__name__)

_REPLY_SECONDS = 60
_ENTRY_OVERHEAD = 64  # bytes in a reply


class LogRequests:
    def __init__(self, manager: InstanceManager, instance: Instance, vm: RunningVm) -> None:
        self._manager, self._instance, self._vm = manager, instance, vm
        self._next: Request | None = None  # A guest that asks anew has given up its last request.
        self._reply: Reply | None = None
        self._is_serving = False
        self._newest: Batch | None = None
        self._replicated: int | None = None  # the last entry that the bucket is known to have
        vm.link.on_log_request = self._receive

    def _receive(self, message: bytes) -> None:
        self._next = msgspec.json.decode(message, type=Request)
        if not self._is_serving:
            self._is_serving = True
            self._manager.tasks.spawn(self._serve())

    async def _serve(self) -> None:
        try:
            while request := self._next:
                if not (self._reply and self._reply.id == request.id):
                    self._reply = await self._answer(request)
                if self._next and self._next.id == request.id:
                    self._next = None
                with contextlib.suppress(OperationError):  # The guest asks again.
                    await self._vm.link.call(guest.LOG_REPLY, self._reply, _REPLY_SECONDS)
        finally:
            self._is_serving = False

    async def _answer(self, request: Request) -> Reply:
        instance = self._instance
        try:
            async with instance.write_log.lock:
                if instance.vm is not self._vm:
                    raise OperationError.public("unavailable", "its VM has ended")
                after = instance.row.log_index if request.after is None else request.after
                if request.entries:
                    return Reply(id=request.id, index=await self._append(request, after))
                return await asyncio.to_thread(self._read, request, after)
        except (OperationError, OSError) as error:
            public = error.for_applications if isinstance(error, OperationError) else ""
            if not public:
                log.warning("the write log of %s: %s", instance.row.name, describe(error))
            is_damaged = isinstance(error, OperationError) and error.code == "damaged"
            cause = "is damaged; restore a checkpoint" if is_damaged else "cannot be reached now"
            return Reply(id=request.id, error=public or f"the write log {cause}")

    async def _append(self, request: Request, after: int) -> int:
        manager, instance = self._manager, self._instance
        files, key = instance.write_log, instance.vault().key
        if self._newest is None and files.last > after:
            self._newest = await asyncio.to_thread(lambda: next(files.read(files.last - 1, key)))
        if self._newest and self._newest.id == request.id:
            return self._newest.last  # An earlier VM or scheduler did not get its reply through.
        last = log_places.end(instance)
        if log_history.between(after, last, instance.row.log_jumps):
            raise OperationError.public("conflict", "a replay is owed; append again after it")
        manager.registry.require_membership()
        policy = await self._make_room(sum(map(len, request.entries)))
        batch = Batch(
            id=request.id,
            first=last + 1,
            previous=files.last,
            at=time.time(),
            entries=request.entries,
        )
        if policy.durable == "bucket" and not instance.row.scratch and manager.hooks.backup:
            known, self._replicated = self._replicated, None
            await manager.hooks.backup.replicate_log(instance, batch, known)
            self._replicated = batch.last
            failpoints.reach("log.replicated")
        await asyncio.to_thread(files.add, [batch], key)
        self._newest = batch
        failpoints.reach("log.written")
        manager.registry.require_membership()
        return batch.last

    async def _make_room(self, size: int) -> write_log.LogPolicy:
        manager, instance = self._manager, self._instance
        files, policy = instance.write_log, instance.agent.config.write_log
        if policy is None:
            raise OperationError.public("conflict", "this agent no longer has a `write_log`")
        if size > write_log.MAX_BATCH_BYTES:
            raise OperationError.public("invalid", "these entries are too large")
        manager.require_space("a write log's entry", manager.reserve() // 2)
        if files.size + size > policy.max:
            await asyncio.to_thread(files.trim, instance.row.log_index, policy.max - size)
        if files.size + size > policy.max:
            message = "the write log is full; raise `write_log.max`, or take checkpoints more often"
            raise OperationError.public("limited", message)
        return policy

    def _read(self, request: Request, after: int) -> Reply:
        last, entries, size = log_places.end(self._instance), list[Entry](), 0
        for batch in log_places.owed(self._instance, after, last):
            for index, text in enumerate(batch.entries, batch.first):
                size += len(text) + _ENTRY_OVERHEAD
                if entries and size > write_log.MAX_BATCH_BYTES:
                    return Reply(id=request.id, index=entries[-1].index, entries=tuple(entries))
                entries.append(Entry(index=index, time=batch.at, entry=text))
        return Reply(id=request.id, index=last, entries=tuple(entries))
