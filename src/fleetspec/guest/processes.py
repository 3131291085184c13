"""Runs the agent's processes in one cgroup, so that they are frozen and measured together."""

import contextlib
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass

from fleetspec.guest import namespaces
from fleetspec.guest.image import Program, User

OUTPUT_LIMIT = 2**20

_CGROUP = "/sys/fs/cgroup/agent"
_MAIN = f"{_CGROUP}/main"  # the main process and its descendants, without hooks and commands
_FREEZE_SECONDS = 20
_SIGTIMEDWAIT = b"128 "  # on x86-64


@dataclass
class Finished:
    status: int
    stdout: bytes
    stderr: bytes
    truncated: bool = False
    timed_out: bool = False

    @property
    def last_words(self) -> str:
        return (self.stderr or self.stdout)[-300:].decode(errors="replace").strip() or "no output"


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
    _kill(_CGROUP)


def kill_main() -> None:
    _kill(_MAIN)


def members() -> Iterator[int]:
    for cgroup in (_MAIN, _CGROUP):
        with open(f"{cgroup}/cgroup.procs", "rb") as pids:
            yield from map(int, pids)


def own_ids() -> set[str]:
    """The ids by which the processes know themselves, which differ in a PID namespace."""
    return {_status(pid).get("NSpid", "").rpartition("\t")[2] for pid in members()}


def handles(pid: int, number: int) -> bool:
    """Whether a process catches a signal, blocks it to read it later, or now waits for signals."""
    status = _status(pid)
    mask = int(status.get("SigCgt", "0"), 16) | int(status.get("SigBlk", "0"), 16)
    with contextlib.suppress(OSError):
        return bool(mask >> number - 1 & 1) or _read(f"/proc/{pid}/syscall")[:4] == _SIGTIMEDWAIT
    return False


def cpu_seconds() -> float:
    return int(_read(f"{_CGROUP}/cpu.stat").split()[1]) / 1e6


def spawn_main(program: Program) -> subprocess.Popen[bytes]:
    """Start the main process. That of a container image is process 1, as s6-overlay requires."""
    with namespaces.for_child(None, as_first=program.is_container) as neighbour:
        return _spawn(program, subprocess.STDOUT, _MAIN, neighbour)


def spawn_command(program: Program, beside: int | None) -> subprocess.Popen[bytes]:
    with namespaces.for_child(beside, as_first=False) as neighbour:
        return _spawn(program, subprocess.PIPE, _CGROUP, neighbour)


def _spawn(
    program: Program, stderr: int, cgroup: str, neighbour: int | None
) -> subprocess.Popen[bytes]:
    command, workdir, user = program.command, program.workdir, program.user

    def enter() -> None:
        _write(f"{cgroup}/cgroup.procs", b"0")
        expose_to_memory_killer()
        namespaces.enter(neighbour)
        os.chdir(workdir)
        become(user, (1, 2))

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


def join_agent() -> None:
    _write(f"{_CGROUP}/cgroup.procs", b"0")


def become(user: User, streams: tuple[int, ...]) -> None:
    if user.uid or user.gid:
        for stream in streams:
            os.fchown(stream, user.uid, user.gid)  # so that /dev/stdout opens
        os.setgroups(user.groups)
        os.setgid(user.gid)
        os.setuid(user.uid)


def run(program: Program, timeout: float, beside: int | None) -> Finished:
    """Run a command to its end. A child that it leaves in the background is not waited for."""
    try:
        process = spawn_command(program, beside)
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
    ended, poll = os.pidfd_open(pid), select.poll()
    for descriptor in (ended, *output):
        poll.register(descriptor, select.POLLIN)
    try:
        while (left := deadline - time.monotonic()) > 0:
            ready = {descriptor for descriptor, _ in poll.poll(left * 1000)}
            for pipe in ready - {ended}:
                # One read empties a pipe, so nothing written before the end is missed.
                chunk = os.read(pipe, OUTPUT_LIMIT)
                if not chunk:
                    poll.unregister(pipe)
                elif len(output[pipe]) <= OUTPUT_LIMIT:
                    output[pipe] += chunk
            if ended in ready:
                return True
        return False
    finally:
        os.close(ended)


def protect_supervisor() -> None:
    """Exempt the supervisor from the out-of-memory killer, which then picks an agent's process."""
    _write("/proc/self/oom_score_adj", b"-1000")


def expose_to_memory_killer() -> None:
    _write("/proc/self/oom_score_adj", b"0")


def out_of_memory_kills() -> int:
    with open("/proc/vmstat", "rb") as counters:
        found = re.search(rb"^oom_kill (\d+)", counters.read(), re.MULTILINE)
    return int(found[1]) if found else 0


def _kill(cgroup: str) -> None:
    _write(f"{cgroup}/cgroup.kill", b"1")
    while b"populated 1" in _read(f"{cgroup}/cgroup.events"):
        time.sleep(0.01)


def _status(pid: int) -> dict[str, str]:
    """The fields of a process's status, or none if it has ended."""
    try:
        lines = _read(f"/proc/{pid}/status").decode(errors="replace").splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(4096)


def _write(path: str, value: bytes) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(value)
