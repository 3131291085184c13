"""Runs the agent's processes in one cgroup, so that they are frozen and measured together."""

import contextlib
import os
import re
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fleetspec.guest.filesystem import ROOT
from fleetspec.guest.image import Program

OUTPUT_LIMIT = 2**20
LOG_LIMIT = 2**18

_CGROUP = "/sys/fs/cgroup/agent"
_FREEZE_SECONDS = 20


@dataclass
class Finished:
    status: int
    stdout: bytes
    stderr: bytes
    truncated: bool = False
    timed_out: bool = False


def freeze() -> None:
    _write(f"{_CGROUP}/cgroup.freeze", b"1")
    deadline = time.monotonic() + _FREEZE_SECONDS
    while b"frozen 1" not in _read(f"{_CGROUP}/cgroup.events"):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the agent's processes did not freeze in {_FREEZE_SECONDS} s")
        time.sleep(0.002)


def thaw() -> None:
    _write(f"{_CGROUP}/cgroup.freeze", b"0")


def kill_all() -> None:
    _write(f"{_CGROUP}/cgroup.kill", b"1")
    while b"populated 1" in _read(f"{_CGROUP}/cgroup.events"):
        time.sleep(0.01)


def members() -> Iterator[int]:
    with open(f"{_CGROUP}/cgroup.procs", "rb") as pids:
        yield from map(int, pids)


def cpu_seconds() -> float:
    return int(_read(f"{_CGROUP}/cpu.stat").split()[1]) / 1e6


def spawn(program: Program, stderr: int) -> subprocess.Popen[bytes]:
    command, workdir, user = program.command, program.workdir, program.user

    def enter() -> None:
        _write(f"{_CGROUP}/cgroup.procs", b"0")
        _write("/proc/self/oom_score_adj", b"0")
        os.chroot(ROOT)
        os.chdir(workdir)
        if user.uid or user.gid:
            for output in (1, 2):
                os.fchown(output, user.uid, user.gid)  # so that /dev/stdout opens
            os.setgroups(user.groups)
            os.setgid(user.gid)
            os.setuid(user.uid)

    try:
        return subprocess.Popen(
            command,
            env=program.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            preexec_fn=enter,
            start_new_session=True,
        )
    except subprocess.SubprocessError:
        raise OSError(f"cannot enter the working directory {workdir}") from None
    except OSError as error:
        raise OSError(f"cannot run {command[0]}: {error.strerror}") from None


def run(program: Program, timeout: float) -> Finished:
    """Run a command to its end. A child that it leaves in the background is not waited for."""
    try:
        process = spawn(program, subprocess.PIPE)
    except OSError as error:
        return Finished(127, b"", f"{error}\n".encode())
    assert process.stdout and process.stderr
    output = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
    with process:
        timed_out = not _collect(process.pid, output, time.monotonic() + timeout)
        if timed_out:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
    stdout, stderr = (bytes(text[:OUTPUT_LIMIT]) for text in output.values())
    truncated = any(len(text) > OUTPUT_LIMIT for text in output.values())
    return Finished(status if status >= 0 else 128 - status, stdout, stderr, truncated, timed_out)


def _collect(pid: int, output: dict[int, bytearray], deadline: float) -> bool:
    """Read the pipes until the process ends. Return False if the deadline comes first."""
    ended = os.pidfd_open(pid)
    pipes = list(output)
    try:
        while (left := deadline - time.monotonic()) > 0:
            ready = select.select([ended, *pipes], [], [], left)[0]
            for pipe in set(ready) - {ended}:
                # One read empties a pipe, so nothing written before the end is missed.
                chunk = os.read(pipe, OUTPUT_LIMIT)
                if not chunk:
                    pipes.remove(pipe)
                elif len(output[pipe]) <= OUTPUT_LIMIT:
                    output[pipe] += chunk
            if ended in ready:
                return True
        return False
    finally:
        os.close(ended)


class Log:
    """Buffers the agent's latest output until the host collects it."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._dropped = 0
        self._lock = threading.Lock()

    def add(self, text: bytes) -> None:
        with self._lock:
            self._text += text
            excess = max(0, len(self._text) - LOG_LIMIT)
            self._dropped += excess
            del self._text[:excess]

    def note(self, text: str) -> None:
        self.add(f"fleetspec: {text}\n".encode())

    def tail(self) -> str:
        return self._text[-600:].decode(errors="replace").strip()

    def take(self) -> str:
        with self._lock:
            text = self._text.decode(errors="replace")
            if self._dropped:
                text = f"fleetspec: {self._dropped} bytes of output were dropped\n{text}"
            self._text.clear()
            self._dropped = 0
        return text


class Agent:
    """Runs the agent's main process, and restarts it whenever it ends."""

    def __init__(
        self, program: Callable[[], Program], log: Log, on_exit: Callable[[int, bool], None]
    ) -> None:
        """`on_exit` is given the status, and whether the kernel killed it for lack of memory."""
        self._program = program
        self.exits = 0
        self._log = log
        self._on_exit = on_exit
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()
        self._stopped = threading.Event()
        self._restart_thread = threading.Thread(target=self._keep_running, daemon=True)
        self._restart_thread.start()

    def stop(self, number: int, seconds: float) -> bool:
        """Signal the main process, then the remaining ones. Return False if any was killed."""
        deadline = time.monotonic() + seconds
        with self._starting:
            self._stopped.set()
        if self._process is not None:
            self._process.send_signal(number)
        self._restart_thread.join(seconds)
        if not self._restart_thread.is_alive():
            # A shell that wraps the real program ends without passing the signal on.
            for pid in members():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        while (remaining := list(members())) and time.monotonic() < deadline:
            time.sleep(0.02)
        kill_all()
        return not remaining

    def _keep_running(self) -> None:
        delay = 1.0
        while True:
            started = time.monotonic()
            ending = self._run_once()
            if self._stopped.is_set():
                self._log.note(f"{ending}, for a restart")
                return
            delay = 1.0 if time.monotonic() - started > 60 else min(30.0, delay * 2)
            self._log.note(f"{ending}; starting the agent again in {delay:.0f} s")
            self.exits += 1
            if self._stopped.wait(delay):
                return

    def _run_once(self) -> str:
        kills = _out_of_memory_kills()
        with self._starting:
            if self._stopped.is_set():
                return "the agent was not started"
            try:
                process = self._process = spawn(self._program(), subprocess.STDOUT)
            except OSError as error:
                return str(error)
        copier = threading.Thread(target=self._copy_output, args=(process,), daemon=True)
        copier.start()
        status = process.wait()
        if not self._stopped.is_set():
            was_killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL)
            self._on_exit(status, was_killed and _out_of_memory_kills() > kills)
        copier.join(1)
        return f"the agent ended with status {status}"

    def _copy_output(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout as pipe:
            while chunk := os.read(pipe.fileno(), 65536):
                self._log.add(chunk)


def protect_supervisor() -> None:
    """Exempt the supervisor from the out-of-memory killer, which then picks an agent's process."""
    _write("/proc/self/oom_score_adj", b"-1000")


def _out_of_memory_kills() -> int:
    with open("/proc/vmstat", "rb") as counters:
        found = re.search(rb"^oom_kill (\d+)", counters.read(), re.MULTILINE)
    return int(found[1]) if found else 0


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(4096)


def _write(path: str, value: bytes) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(value)
