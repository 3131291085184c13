"""Runs the agent's main process, starts it again whenever it ends, and stops it in order."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable

from fleetspec.guest import processes
from fleetspec.guest.image import Program
from fleetspec.guest.log import Log

# The agent is crash-looping after this many exits with no start between them,
EXITS_WITHOUT_A_START = 2
# or after this many in a row, each within STEADY_SECONDS of its start.
EARLY_EXITS = 3
STEADY_SECONDS = 60
_CANNOT_RUN = 127


class MainProcess:
    def __init__(
        self,
        program: Callable[[], Program],
        log: Log,
        on_exit: Callable[[int, bool], None],
        on_recovery: Callable[[], None],
        *,
        may_end: bool,
    ) -> None:
        """`on_exit` is given the status, and whether the kernel killed it for lack of memory.

        An agent that serves no port `may_end`: it needs no command, and is done at status 0.
        """
        self._program, self._may_end = program, may_end
        self._log = log
        self._on_exit, self._on_recovery = on_exit, on_recovery
        self._exits = self._early_exits = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._is_first = False  # It is process 1 of its own PID namespace.
        self._starting = threading.Lock()
        self._stopped = threading.Event()
        self._restart_thread = threading.Thread(target=self._keep_running, daemon=True)
        if program().command or not may_end:
            self._restart_thread.start()

    @property
    def pid(self) -> int | None:
        process = self._process
        return process.pid if process and process.returncode is None else None

    @property
    def is_crash_looping(self) -> bool:
        return self._exits >= EXITS_WITHOUT_A_START or self._early_exits >= EARLY_EXITS

    def note_ready(self) -> None:
        self._exits = 0

    def stop(self, number: int, seconds: float) -> bool:
        """Signal the main process, then the remaining ones. Return False if any was killed."""
        deadline = time.monotonic() + seconds
        with self._starting:
            self._stopped.set()
        # The kernel drops a signal that process 1 does not handle, so that process is only killed.
        pid = self.pid
        deaf = pid if pid and self._is_first and not processes.handles(pid, number) else None
        if self._process and not deaf:
            self._process.send_signal(number)
            self._restart_thread.join(seconds)
        if deaf or not self._restart_thread.is_alive():
            # A shell that wraps the real program does not pass the signal on.
            for pid in processes.members():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        while (remaining := set(processes.members()) - {deaf}) and time.monotonic() < deadline:
            time.sleep(0.02)
        processes.kill_all()
        return not remaining

    def _keep_running(self) -> None:
        delay = 1.0
        while True:
            started = time.monotonic()
            ending, status, out_of_memory = self._run_once()
            if self._stopped.is_set():
                self._log.note(f"{ending}, for a restart")
                return
            if self._may_end and not status:
                return
            was_steady = time.monotonic() - started > STEADY_SECONDS
            delay = 1.0 if was_steady else min(30.0, delay * 2)
            self._log.note(f"{ending}; starting the agent again in {delay:.0f} s")
            self._early_exits = 0 if was_steady else self._early_exits + 1
            self._on_exit(status, out_of_memory)
            self._exits += 1
            if self._stopped.wait(delay):
                return

    def _run_once(self) -> tuple[str, int, bool]:
        """Return how it ended in words, its status, and whether it ran out of memory."""
        kills = processes.out_of_memory_kills()
        with self._starting:
            if self._stopped.is_set():
                return "the agent was not started", 0, False
            try:
                program = self._program()
                process = processes.spawn_main(program)
            except OSError as error:
                return str(error), _CANNOT_RUN, False
            self._process, self._is_first = process, program.is_container
        copier = threading.Thread(target=self._copy_output, args=(process,), daemon=True)
        copier.start()
        if self.is_crash_looping:
            self._watch_for_recovery(process)
        status = process.wait()
        if not self._stopped.is_set() and (status or not self._may_end):
            processes.kill_main()  # A worker that outlived it would keep the port.
        copier.join(1)
        was_killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL)
        out_of_memory = was_killed and processes.out_of_memory_kills() > kills
        return f"the agent ended with status {status}", status, out_of_memory

    def _watch_for_recovery(self, process: subprocess.Popen[bytes]) -> None:
        try:
            process.wait(STEADY_SECONDS)
        except subprocess.TimeoutExpired:
            self._exits = self._early_exits = 0
            self._on_recovery()

    def _copy_output(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout as pipe:
            while chunk := os.read(pipe.fileno(), 65536):
                self._log.add(chunk)
