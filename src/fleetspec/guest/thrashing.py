"""Ends an agent that has outgrown its memory, which the kernel can take many minutes to do.

A guest has no swap, so the kernel makes room by dropping program code, and then reads it again.
As long as that frees any memory, the kernel kills nothing, and the agent and supervisor stall.
"""

import ctypes
import os
import select
import threading
import time

_WINDOW_SECONDS = 10
# The kernel reports each window in which processes waited for memory half of the time.
_TRIGGER = f"some {_WINDOW_SECONDS * 10**6 // 2} {_WINDOW_SECONDS * 10**6}\0".encode()
_WINDOWS_IN_A_ROW = 3
_MIN_AVAILABLE_FRACTION = 0.1
_LOCK_PAGES_AS_USED = 1 | 2 | 4  # MCL_CURRENT, MCL_FUTURE and MCL_ONFAULT


class Detector:
    """Detects lasting stalls. It ignores short peaks, and heavy reading with memory to spare."""

    def __init__(self) -> None:
        self._count, self._last = 0, 0.0

    def is_thrashing(self, now: float, available: float) -> bool:
        """Called for each report, with the fraction of memory that is available."""
        earlier = self._count if now - self._last < 3 * _WINDOW_SECONDS else 0
        self._count, self._last = earlier + 1 if available < _MIN_AVAILABLE_FRACTION else 0, now
        if self._count < _WINDOWS_IN_A_ROW:
            return False
        self._count = 0
        return True


def watch() -> None:
    """Starts a thread that sleeps until the kernel reports a stall."""
    # Lock the supervisor's pages, or the kernel would evict the code of the watching thread too.
    if ctypes.CDLL(None, use_errno=True).mlockall(_LOCK_PAGES_AS_USED):
        raise OSError(ctypes.get_errno(), "the supervisor's memory cannot be locked")
    pressure = os.open("/proc/pressure/memory", os.O_RDWR | os.O_NONBLOCK)
    os.write(pressure, _TRIGGER)
    threading.Thread(target=_watch, args=(pressure,), daemon=True).start()


def _watch(pressure: int) -> None:
    reports, detector = select.poll(), Detector()
    reports.register(pressure, select.POLLPRI)
    while reports.poll():
        if detector.is_thrashing(time.monotonic(), _available()):
            with open("/proc/sysrq-trigger", "wb", buffering=0) as request:
                request.write(b"f")  # runs the kernel's out-of-memory killer once


def _available() -> float:
    with open("/proc/meminfo", "rb") as lines:
        sizes = {name: int(size) for name, size, *_ in map(bytes.split, lines)}
    return sizes[b"MemAvailable:"] / sizes[b"MemTotal:"]
