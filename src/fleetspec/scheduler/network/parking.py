"""Carries a VM's open connections from one scheduler to the next.

A relay holds no bytes of its own, so the sockets are all there is to keep. A sleeping process
holds them meanwhile. If nobody collects them, it ends, and they are reset.
"""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from fleetspec.contract.record import Record

_KEEP_SECONDS = 180
_PIDFD_GETFD = 438

_libc = ctypes.CDLL(None, use_errno=True)


class Progress(Record, frozen=True, kw_only=True):
    """How far a connection has got. The defaults serve for a ticket that does not say."""

    used_at: float = 0.0  # by the monotonic clock, which all processes share
    awaits_reply: bool = True
    owes_hello: bool = False  # Nothing is relayed until its TLS hello has been checked.


class Joined(NamedTuple):
    ends: tuple[int, str, int]  # the guest's port, and the address and port that it dialled
    names: list[str]
    progress: Progress
    sockets: tuple[socket.socket, ...]  # the guest's and the server's


class _Parked(Record, frozen=True, kw_only=True):
    ends: tuple[int, str, int]
    names: list[str]
    progress: Progress = Progress()
    sockets: list[tuple[int, int]]  # each one's descriptor and inode


class _Ticket(Record, frozen=True, kw_only=True):
    format: int = 1
    keeper: int
    connections: list[_Parked]


def park(connections: list[Joined], ticket: Path, shelter: Callable[[int], None]) -> None:
    """Pass the sockets to a keeper process, which `shelter` moves out of the scheduler's cgroup."""
    parked = []
    for ends, names, progress, sockets in connections:
        numbers = [(sock.fileno(), os.fstat(sock.fileno()).st_ino) for sock in sockets]
        parked.append(_Parked(ends=ends, names=names, progress=progress, sockets=numbers))
    keeper = subprocess.Popen(
        ["sleep", str(_KEEP_SECONDS)],
        pass_fds=[descriptor for each in parked for descriptor, _ in each.sockets],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    ticket.write_bytes(msgspec.json.encode(_Ticket(keeper=keeper.pid, connections=parked)))
    shelter(keeper.pid)


def collect(ticket: Path) -> list[Joined]:
    """Take the parked connections. There are none if their keeper process is gone."""
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as on_failure:
        found = msgspec.json.decode(ticket.read_bytes(), type=_Ticket)
        ticket.unlink()
        with open(os.pidfd_open(found.keeper), "rb", buffering=0) as keeper:
            connections = []
            for each in found.connections:
                taken = (on_failure.enter_context(_take(keeper.fileno(), *s)) for s in each.sockets)
                connections.append(Joined(each.ends, each.names, each.progress, tuple(taken)))
            signal.pidfd_send_signal(keeper.fileno(), signal.SIGKILL)
        on_failure.pop_all()
        return connections
    return []


def _take(keeper: int, descriptor: int, inode: int) -> socket.socket:
    copy = _libc.syscall(_PIDFD_GETFD, keeper, descriptor, 0)
    if copy < 0:
        raise OSError(ctypes.get_errno(), "pidfd_getfd")
    if os.fstat(copy).st_ino != inode:
        os.close(copy)
        raise ValueError("another process has the keeper's id")
    sock = socket.socket(fileno=copy)
    sock.setblocking(False)
    return sock
