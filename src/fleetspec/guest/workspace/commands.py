"""A command that the host started, on pipes or on a terminal."""

import contextlib
import fcntl
import os
import select
import signal
import struct
import subprocess
import termios
import threading
import time
from collections.abc import Callable

from fleetspec.guest import processes
from fleetspec.guest.workspace.context import Context
from fleetspec.guest.workspace.errors import Refusal, refusal_of
from fleetspec.guest.workspace.frames import Message
from fleetspec.guest.workspace.guard import Guard
from fleetspec.guest.workspace.sessions import KEPT_BYTES, PIECE, Session, Sessions

CANNOT_RUN, NOT_ALLOWED = 127, 126

_REAPING_SECONDS = 2.0
_END_OF_FILE = b"\x04"


class Command(Session):
    kind = "process"

    def __init__(self, request: Message, context: Context, on_change: Callable[[], None]) -> None:
        super().__init__(request["id"], attached=not request["background"])
        self.has_begun = False
        self.refusal: Refusal | None = None
        self.patience = max(self.patience, request["timeout"] or 0)
        self._request, self._context, self._on_change = request, context, on_change
        self._directory = context.path(request["cwd"] or "")
        self._guard, self._created = Guard(context), time.time()
        self._process: subprocess.Popen[bytes] | None = None
        self._ended = threading.Event()
        self._timed_out = False
        self._input: int | None = None
        self._terminal: int | None = None
        self._streams: dict[int, str] = {}

    @property
    def keeps_awake(self) -> bool:
        wanted = self._request["keep_awake"]
        wanted = not self._request["terminal"] if wanted is None else wanted
        return bool(wanted and self._process and not self._ended.is_set())

    def describe(self) -> Message:
        request = self._request
        return {
            "id": self.id,
            "pid": self._process.pid if self._process else None,
            "state": "ended" if self.exit else "running" if self.has_begun else "waiting",
            "command": request["command"],
            "env": request["env"],
            "cwd": self._directory,
            "tag": request["tag"],
            "terminal": bool(request["terminal"]),
            "created": self._created,
            "exit": self.exit,
        }

    def start(self, seconds: float) -> None:
        """Raise if it is refused within that time. An approval may take longer."""
        threading.Thread(target=self._run, daemon=True).start()
        with self.changed:
            self.changed.wait_for(lambda: self.has_begun or self.exit, seconds)
        if self.refusal:
            raise self.refusal

    def send_signal(self, number: int) -> None:
        """Signal its process group. A command that still waits for approval is withdrawn."""
        with self.changed:
            if self._process is None:
                return self._guard.cancel()
        if not self._ended.is_set():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
            self._ended.wait(_REAPING_SECONDS if number == signal.SIGKILL else 0)
        return None

    def resize(self, size: Message) -> None:
        with self.changed:
            if self._terminal is None:
                raise Refusal("conflict", "the process has no terminal, or it has ended")
            window = struct.pack("HHHH", size["rows"], size["columns"], 0, 0)
            fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, window)

    def close(self) -> None:
        super().close()
        self.send_signal(signal.SIGHUP if self._terminal else signal.SIGKILL)

    def write(self, data: bytes) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.has_begun or self.exit)
            if self._input is None:
                raise Refusal("conflict", "the process's input is closed; start it with `stdin`")
            own = os.dup(self._input)  # The process may end, and its descriptors close, meanwhile.
        try:
            left, poll = memoryview(data), select.poll()
            poll.register(own, select.POLLOUT)
            while left:
                if self._ended.is_set():
                    raise BrokenPipeError
                poll.poll(1000)
                with contextlib.suppress(BlockingIOError):
                    left = left[os.write(own, left) :]
        except OSError:
            raise Refusal("conflict", "the process no longer reads its input") from None
        finally:
            os.close(own)

    def close_input(self) -> None:
        if self._request["terminal"]:
            return self.write(_END_OF_FILE)
        with self.changed:
            self.changed.wait_for(lambda: self.has_begun or self.exit)
            return self._drop_input()

    def _drop_input(self) -> None:
        if self._input is not None and self._terminal is None:
            os.close(self._input)
        self._input = None

    def _run(self) -> None:
        request, status = self._request, NOT_ALLOWED
        shown = {name: request[name] for name in ("command", "env", "stdin")}
        shown |= {"cwd": self._directory, "uid": self._context.user.uid}
        try:
            self._guard.begin("run", shown | {"terminal": bool(request["terminal"])})
            status = CANNOT_RUN
            with self.changed:
                self._process, self.has_begun = self._spawn(), True
                self._on_change()
                self.changed.notify_all()
        except Exception as error:
            self.refusal = refusal_of(error, f"cannot run {request['command'][0]}")
            self._guard.end(str(self.refusal))
            return self.finish({"status": status, "error": str(self.refusal)})
        status = self._follow(self._process)
        self._guard.end({"status": status})
        ending = {"status": 128 - status, "signal": -status} if status < 0 else {"status": status}
        self.finish({**ending, "timed_out": self._timed_out})
        return self._discard_the_rest()

    def _spawn(self) -> subprocess.Popen[bytes]:
        request, user, directory = self._request, self._context.user, self._directory
        if not os.path.isdir(directory):
            raise Refusal("invalid", f"the working directory {directory} does not exist")

        def enter() -> None:
            processes.expose_to_memory_killer()
            if request["terminal"]:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            processes.become(user, (0, 1, 2) if self._input is not None else (1, 2))
            os.chdir(directory)

        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(self._close_descriptors)
            stdin, stdout, stderr = self._open_streams(theirs)
            try:
                process = subprocess.Popen(
                    request["command"],
                    env=self._context.env | request["env"],
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    preexec_fn=enter,
                    start_new_session=True,
                )
            except subprocess.SubprocessError:
                raise Refusal("denied", f"its user cannot enter {directory}") from None
            on_failure.pop_all()
        return process

    def _open_streams(self, theirs: contextlib.ExitStack) -> list[int]:
        """Return the child's three descriptors, which `theirs` closes."""
        if size := self._request["terminal"]:
            self._terminal, child = os.openpty()
            theirs.callback(os.close, child)
            self._input, self._streams = self._terminal, {self._terminal: "terminal"}
            os.set_blocking(self._terminal, False)
            self.resize(size)
            return [child] * 3
        ends = [subprocess.DEVNULL]
        if self._request["stdin"]:
            ends[0], self._input = os.pipe()
            theirs.callback(os.close, ends[0])
            os.set_blocking(self._input, False)
        for stream in ("stdout", "stderr"):
            ours, child = os.pipe()
            theirs.callback(os.close, child)
            os.set_blocking(ours, False)
            self._streams[ours] = stream
            ends.append(child)
        return ends

    def _follow(self, process: subprocess.Popen[bytes]) -> int:
        """Copy the output until the process ends. A child in the background is not waited for."""
        ended, tell = os.pipe()
        threading.Thread(target=self._reap, args=(process, tell), daemon=True).start()
        poll = select.poll()
        for each in (ended, *self._streams):
            poll.register(each, select.POLLIN)
        while ended not in (ready := dict(poll.poll())):
            for source in ready:
                if self._copy(source) is None:
                    poll.unregister(source)
        os.close(ended)
        for source in self._streams:
            left = KEPT_BYTES  # No pipe holds more, and a child may write for ever.
            while left > 0 and (length := self._copy(source)):
                left -= length
        return process.returncode

    def _reap(self, process: subprocess.Popen[bytes], tell: int) -> None:
        """It has a thread of its own, since the copying may be waiting for a slow reader."""
        with open(os.pidfd_open(process.pid), "rb", buffering=0) as exited:
            poll, timeout = select.poll(), self._request["timeout"]
            poll.register(exited, select.POLLIN)
            if not poll.poll(timeout and timeout * 1000):
                self._timed_out = True
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        self._ended.set()
        self._on_change()
        os.close(tell)

    def _copy(self, source: int) -> int | None:
        """Return how much there was to copy, or None at the end of the stream."""
        try:
            data = os.read(source, PIECE)
        except BlockingIOError:
            return 0
        except OSError:  # A terminal ends with an error.
            return None
        if data and not self.exit:
            self.append(self._streams[source], data)
        return len(data) or None

    def _discard_the_rest(self) -> None:
        """A child that was left in the background would die if its output were closed."""
        with self.changed:
            self._drop_input()
        poll, remaining = select.poll(), set() if self._terminal else set(self._streams)
        for each in remaining:
            poll.register(each, select.POLLIN)
        while remaining:
            for source, _ in poll.poll():
                if self._copy(source) is None:
                    poll.unregister(source)
                    remaining.remove(source)
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        with self.changed:
            self._drop_input()
            self._terminal = None
            while self._streams:
                os.close(self._streams.popitem()[0])


def count_holds(sessions: Sessions) -> int:
    return sum(
        isinstance(each, Command) and each.keeps_awake for each in sessions.of_kind("process")
    )
