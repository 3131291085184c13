"""Resets the TCP connections in a restored checkpoint, whose peers are gone and send no reset.

An agent that was waiting for an answer would otherwise wait for ever.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterable

_PIDFD_GETFD = 438
_LISTENING = "0A"
# These are the last digits of an address in 127.0.0.0/8, and ::1, as /proc/net writes them.
_LOOPBACK4, _LOOPBACK6 = "7F", "0" * 24 + "01000000"
_MAPPED = "0" * 16 + "FFFF0000"
_NO_ADDRESS = bytes(16)  # connecting to AF_UNSPEC drops a TCP connection

_libc = ctypes.CDLL(None)


def reset_outside(pids: Iterable[int]) -> None:
    """Reset these processes' connections that leave the VM. The processes must be frozen."""
    sockets = {*_outside("/proc/net/tcp"), *_outside("/proc/net/tcp6")}
    for pid in pids if sockets else ():
        with contextlib.suppress(OSError):  # the process has ended
            _reset_in(pid, sockets)


def _reset_in(pid: int, sockets: set[str]) -> None:
    process = os.pidfd_open(pid)
    try:
        for number in os.listdir(f"/proc/{pid}/fd"):
            if os.readlink(f"/proc/{pid}/fd/{number}") in sockets:
                duplicate = _libc.syscall(_PIDFD_GETFD, process, int(number), 0)
                _libc.connect(duplicate, _NO_ADDRESS, len(_NO_ADDRESS))
                os.close(duplicate)
    finally:
        os.close(process)


def _outside(table: str) -> list[str]:
    try:
        with open(table) as file:
            rows = [line.split() for line in file][1:]
    except FileNotFoundError:
        return []
    return [
        f"socket:[{row[9]}]"
        for row in rows
        if row[3] != _LISTENING and not _is_local(*(end.partition(":")[0] for end in row[1:3]))
    ]


def _is_local(local: str, remote: str) -> bool:
    old = remote.removeprefix(_MAPPED)
    return remote in (local, _LOOPBACK6) or (len(old) == 8 and old.endswith(_LOOPBACK4))
