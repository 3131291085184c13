"""Carries out a request once, and gives its repeats the first reply."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable

from fleetspec.contract.api import Answer, Receipt
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.rows import ReceiptRow
from fleetspec.scheduler.system.errors import OperationError

# It returns the id of the instance whose erasure deletes the receipt, if any, and the reply.
Work = Callable[[], Awaitable[tuple[str, Answer]]]


class Receipts:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager, self._database = manager, manager.database
        self._running: dict[str, tuple[Receipt, asyncio.Task[Answer]]] = {}

    def has(self, receipt: Receipt | None) -> bool:
        key = receipt.key if receipt else ""
        return key in self._running or self._database.receipt(key) is not None

    def begin(
        self, receipt: Receipt | None, work: Work, *, is_repeatable: bool
    ) -> Awaitable[Answer]:
        """Start the work unless it has been. It goes on whether or not the result is awaited.

        Work that a crash interrupted runs again only if it `is_repeatable`.
        """
        if receipt is None:
            return self._spawn(None, work)
        if running := self._running.get(receipt.key):
            _require_same(running[0].request, receipt)
            return running[1]
        if stored := self._database.receipt(receipt.key):
            _require_same(stored.request, receipt)
            if stored.answer:
                (done := asyncio.Future[Answer]()).set_result(stored.answer)
                return done
            if not is_repeatable:
                raise OperationError(
                    "conflict",
                    "the host restarted during this request, which may have had its effect; "
                    "look at the instance, and use a new key to ask again",
                )
        self._running[receipt.key] = (receipt, task := self._spawn(receipt, work))
        task.add_done_callback(lambda _: self._running.pop(receipt.key))
        return task

    def _spawn(self, receipt: Receipt | None, work: Work) -> asyncio.Task[Answer]:
        task = asyncio.create_task(self._run(receipt, work), context=contextvars.copy_context())
        self._manager.tasks.running.add(task)
        task.add_done_callback(self._manager.tasks.running.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # It is audited.
        return task

    async def _run(self, receipt: Receipt | None, work: Work) -> Answer:
        if receipt is None:
            return (await work())[1]
        await self._database.save_receipt(receipt.key, "", ReceiptRow(request=receipt.request))
        try:
            instance, answer = await work()
        except OperationError:
            await self._database.forget_receipt(receipt.key)
            raise
        row = ReceiptRow(request=receipt.request, answer=answer)
        await self._database.save_receipt(receipt.key, instance, row)
        return answer


def _require_same(request: str, receipt: Receipt) -> None:
    if request != receipt.request:
        message = "this Idempotency-Key came with another request; use a new key for each"
        raise OperationError("conflict", message)
