"""Owns the scheduler's background tasks, and restarts the loops among them when they fail."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from fleetspec.scheduler.system.errors import OperationError, describe, harmless

log = logging.getLogger(__name__)

_LONGEST_BACKOFF = 60
_REPORTED_SECONDS = 600

_Result = TypeVar("_Result")
_Item = TypeVar("_Item")


class Tasks:
    def __init__(self) -> None:
        self.running: set[asyncio.Task[Any]] = set()
        self._failures: dict[str, tuple[float, str]] = {}  # each loop's last: when, and why
        self._rounds: dict[str, asyncio.Task[bool]] = {}  # those under way, by name

    def spawn(
        self, work: Coroutine[Any, Any, object], context: contextvars.Context | None = None
    ) -> asyncio.Task[Any]:
        """Run work in the background. Without a context, it is audited as the scheduler's own."""
        task = asyncio.create_task(work, context=context or contextvars.Context())
        self.running.add(task)
        task.add_done_callback(self.running.discard)
        task.add_done_callback(_log_failure)
        return task

    def supervise(self, name: str, loop: Callable[[], Awaitable[object]]) -> None:
        """Run a loop until it returns, and restart it with backoff whenever it raises."""
        self.spawn(self._supervise(name, loop))

    def repeat(self, name: str, step: Callable[[], Awaitable[object]], seconds: float) -> None:
        """Supervise a loop that waits `seconds` before each step."""

        async def loop() -> None:
            while True:
                await asyncio.sleep(seconds)
                await step()

        self.supervise(name, loop)

    def start_round(self, name: str, work: Callable[[], Awaitable[object]]) -> asyncio.Task[bool]:
        """Run one round of a recurring job in the background, unless its last is under way."""
        if name not in self._rounds:
            self._rounds[name] = self.spawn(self._attempt(name, work))
            self._rounds[name].add_done_callback(lambda _: self._rounds.pop(name))
        return self._rounds[name]

    def problems(self) -> list[str]:
        """Return a line for `status` about each loop or round that has failed lately."""
        since = time.monotonic() - _REPORTED_SECONDS
        self._failures = {name: last for name, last in self._failures.items() if last[0] > since}
        return [
            f"its {name} failed and was restarted: {why}; see `journalctl -u fleetspec-scheduler`"
            for name, (_, why) in self._failures.items()
        ]

    async def _attempt(self, name: str, work: Callable[[], Awaitable[object]]) -> bool:
        try:
            await work()
        except Exception as error:
            log.error("the %s failed: %s", name, describe(error), exc_info=_if_unexpected(error))
            self._failures[name] = (time.monotonic(), harmless(describe(error)))
            return False
        return True

    async def _supervise(self, name: str, loop: Callable[[], Awaitable[object]]) -> None:
        backoff = 0.5
        while True:
            started = time.monotonic()
            if await self._attempt(name, loop):
                return
            ran_long = time.monotonic() - started > _REPORTED_SECONDS
            backoff = 1 if ran_long else min(_LONGEST_BACKOFF, backoff * 2)
            await asyncio.sleep(backoff)


async def uninterrupted(work: Coroutine[Any, Any, _Result]) -> _Result:
    """Finish the work even if the caller is cancelled, and only then let the cancellation pass."""
    task, cancellation = asyncio.create_task(work), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        _log_failure(task)
        raise cancellation
    return task.result()


async def for_each(
    items: Iterable[_Item], work: Callable[[_Item], Awaitable[object]], at_once: int
) -> None:
    """Work on several items at a time. After a failure, finish what has begun, and then raise."""
    remaining, errors = iter(items), list[Exception]()

    async def worker() -> None:
        try:
            for item in remaining:
                await work(item)
                if errors:
                    return
        except Exception as error:
            errors.append(error)

    await (worker() if at_once == 1 else asyncio.gather(*(worker() for _ in range(at_once))))
    if errors:
        raise errors[0]


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("%s", error, exc_info=_if_unexpected(error))


def _if_unexpected(error: BaseException) -> BaseException | None:
    return None if isinstance(error, OperationError | OSError) else error
