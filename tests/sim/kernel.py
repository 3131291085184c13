"""Virtual time, and an asyncio event loop for each simulated process.

All loops share one clock and one queue. When nothing is ready, the clock jumps to the next timer.
Killing a process drops its callbacks, so its tasks never run again, not even their cleanup.
"""

import asyncio
import collections
import contextvars
import heapq
import itertools
import math
import random

import greenlet

# The wall clock's start. It is in the past, so that no real file looks old enough to collect.
EPOCH = 1_700_000_000.0
_SHORTEST_TIMER = 1e-6  # A real clock moves even while code polls it.


class Clock:
    """One machine's clocks."""

    def __init__(self):
        self.skew = 0.0  # of the wall clock
        self.rate = 1.0  # of the monotonic clock; set it before the machine first reads that

    def at(self, now):
        return now * self.rate


class Kernel:
    def __init__(self, seed):
        self.now = 1000.0
        self.random = random.Random(seed)
        self.running = None  # The loop whose callback is running.
        self.errors = []  # Exceptions that nothing handled.
        self.ready = collections.deque()
        self._timers = []
        self._order = itertools.count()
        self._worker = None
        self._interrupted = []
        self._loops = []
        self.loop = self.new_loop()  # For all that is outside the schedulers.

    def new_loop(self):
        self._loops.append(ProcessLoop(self))
        return self._loops[-1]

    def wall_time(self):
        return EPOCH + self.now + (self.running.clock.skew if self.running else 0)

    def monotonic_time(self):
        return self.running.clock.at(self.now) if self.running else self.now

    def latency(self):
        """A seeded duration for one blocking call: a few milliseconds, and seldom much longer."""
        slow = self.random.random() < 0.02
        return self.random.uniform(0.0005, 0.2 if slow else 0.005)

    def add_timer(self, loop, handle):
        heapq.heappush(self._timers, (handle.when(), next(self._order), loop, handle))

    def run(self, seconds, until=lambda: False):
        """Run for that long, or until the condition holds. Return whether it holds."""
        deadline = self.now + seconds
        try:
            # Callbacks run in a greenlet, so that `kill` can abandon one without unwinding it.
            while True:
                self._worker = greenlet.greenlet(self._work)
                self._worker.switch(deadline, until)
                if self._worker.dead:
                    return until()
        finally:
            self._enter(None)

    def kill(self, loop):
        """End a process as SIGKILL would. This does not return if the process itself calls it."""
        loop.alive = False
        if self.running is loop:
            self._interrupted.append((loop, self._worker))
            self._worker.parent.switch()

    def close(self):
        """Unwind every task. Call this only when their cleanup can do no more harm."""
        self._worker = None
        self.ready.clear()
        for loop in self._loops:
            loop.closing = True
        for loop, worker in self._interrupted:
            self._enter(loop)
            worker.throw(asyncio.CancelledError)
        for loop in self._loops:
            loop.alive, loop.paused_until = True, 0.0
            self.ready.extend(loop.dropped)
        for _ in range(100):
            self._timers.clear()
            tasks = [task for loop in self._loops for task in loop.tasks if not task.done()]
            if not tasks:
                break
            for task in tasks:
                task.cancel()
            self.run(0)

    def _work(self, deadline, until):
        ready, timers, worker = self.ready, self._timers, self._worker
        while self._worker is worker:
            if ready:
                loop, handle = ready.popleft()
            elif until():
                return
            elif timers and timers[0][0] <= deadline:
                self.now, _, loop, handle = heapq.heappop(timers)
            else:
                self.now = deadline
                return
            if not loop.alive:
                loop.dropped.append((loop, handle))  # Freeing it could close a coroutine.
            elif loop.paused_until > self.now:
                heapq.heappush(timers, (loop.paused_until, next(self._order), loop, handle))
            elif not handle.cancelled():
                if loop is not self.running:
                    self._enter(loop)
                handle._run()

    def _enter(self, loop):
        self.running = loop
        asyncio._set_running_loop(loop)


class ProcessLoop(asyncio.AbstractEventLoop):
    """An event loop with no threads and no sockets. What it does not simulate raises."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.alive = True
        self.closing = False
        self.clock = Clock()
        self.paused_until = 0.0  # as by SIGSTOP
        self.tasks = {}  # An ordered set, which also keeps a killed process's tasks from the GC.
        self.dropped = []
        self._queues = {}  # When each single-threaded executor has done the jobs that it has.
        self._stalls = {}  # For a task or a job's result, the future that it must wait for.
        self._job = None

    def time(self):
        return self.kernel.now

    def call_soon(self, callback, *args, context=None):
        handle = asyncio.Handle(callback, args, self, context)
        self.kernel.ready.append((self, handle))
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        when = max(when, self.time() + _SHORTEST_TIMER)
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        if when < math.inf:
            self.kernel.add_timer(self, handle)
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        task = asyncio.Task(coro, loop=self, **options)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def run_in_executor(self, executor, func, *args):
        """Run the job after one delay, and hand back its result after another.

        An executor other than the default is a database's writer, whose jobs keep their order.
        As with a thread, cancelling the future does not stop the job.
        """
        future = self.create_future()
        start = max(self.time(), self._queues.get(executor, 0)) + self.kernel.latency()
        end = start + self.kernel.latency()
        if executor is not None:
            self._queues[executor] = end
        if self._stalls and (stall := self._stalls.pop(asyncio.current_task(self), None)):
            self._stalls[future] = stall
        self.call_at(start, self._run_job, future, end, func, args, context=contextvars.Context())
        return future

    async def blocking_call(self):
        """Take as long as one call to another process does."""
        await self.run_in_executor(None, int)

    def stall(self, until):
        """Hold back the result of the running job, or of the running task's next blocking call."""
        self._stalls[self._job or asyncio.current_task(self)] = until

    async def sock_accept(self, sock):
        await self.create_future()  # No fake guest calls the gateway.

    def call_exception_handler(self, context):
        if not self.closing:
            self.kernel.errors.append(context.get("exception") or RuntimeError(context["message"]))

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def _timer_handle_cancelled(self, handle):
        """The kernel skips a cancelled timer when it comes due."""

    def _run_job(self, future, end, func, args):
        self._job = future
        try:
            outcome = (future.set_result, func(*args))
        except Exception as error:
            outcome = (future.set_exception, error)
        self._job = None
        self.call_at(end, self._end_job, future, *outcome)

    def _end_job(self, future, settle, value):
        stall = self._stalls.pop(future, None)
        if stall and not stall.done():
            stall.add_done_callback(lambda _: self.call_soon(self._end_job, future, settle, value))
        elif not future.done():
            settle(value)
