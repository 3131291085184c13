"""A call or a request that is under way, as its caller sees it."""

import asyncio
import math
import traceback

from tests.sim.internals import Refused

PATIENCE_SECONDS = 3600  # This is longer than every timeout of the scheduler.


class Disconnected(Exception):
    """The scheduler crashed, the VM ended or the caller hung up, so the outcome is unknown."""


class Stuck(AssertionError):
    """An operation did not end."""


class Operation:
    def __init__(self, kernel, label, work):
        """`work` is an async function of the scheduler."""
        self._kernel, self._work, self._task = kernel, work, None
        self.label = label
        self.began, self.ended = kernel.now, math.inf
        self.value = self.error = None

    @property
    def done(self):
        return self.ended < math.inf

    @property
    def succeeded(self):
        return self.done and self.error is None

    def wait(self, seconds=PATIENCE_SECONDS):
        """Let time pass until it ends, and return whether it did."""
        return self._kernel.run(seconds, lambda: self.done)

    def result(self, seconds=PATIENCE_SECONDS):
        if not self.wait(seconds):
            raise Stuck(f"{self.label} did not end in {seconds} s; it waits at {self.position()}")
        if self.error:
            raise self.error
        return self.value

    def cancel(self):
        """The caller hangs up, which cancels the handler."""
        if self._task:
            self._task.cancel()
        else:
            self.end(error=Disconnected("the caller hung up"))

    def position(self):
        names, waiting = [], self._task and self._task.get_coro()
        while frame := getattr(waiting, "cr_frame", None):
            names.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
            waiting = waiting.cr_await
        return " > ".join(names) or "the socket of a scheduler that has not started"

    def start(self, loop, scheduler):
        if not self.done:
            self._task = loop.create_task(self._work(scheduler))
            self._task.add_done_callback(self._finish)

    def end(self, value=None, error=None):
        if not self.done:
            self.value, self.error, self.ended = value, error, self._kernel.now
            self._task = None

    def _finish(self, task):
        try:
            self.end(task.result())
        except asyncio.CancelledError:
            self.end(error=Disconnected("the caller hung up"))
        except (Refused, OSError, Disconnected) as error:
            # A real caller does not keep the scheduler's objects alive through a traceback.
            traceback.clear_frames(error.__traceback__)
            error.__context__ = error.__cause__ = None
            self.end(error=error.with_traceback(None))
        except Exception as error:
            self._kernel.errors.append(error)
            self.end(error=error)
