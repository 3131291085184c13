"""Gives the agent's processes the namespaces that a container runtime would.

The root is set by `pivot_root`, because the kernel refuses user namespaces in a chroot, and
Chromium's sandbox and bubblewrap need them. Hooks and `agent exec` join the running agent.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from fleetspec.guest.filesystem import ROOT

_MOUNTS, _PROCESS_IDS = 0x20000, 0x20000000  # CLONE_NEWNS and CLONE_NEWPID
_DETACH = 0x2
_ALL_PRIVATE = ctypes.c_ulong(0x4000 | 0x40000)
_PIVOT_ROOT = 155  # on x86-64

_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def for_child(beside: int | None, *, as_first: bool) -> Iterator[int | None]:
    """Choose the PID namespace of this thread's next child: a new one, or that of a process.

    It yields what the child must pass to `enter`.
    """
    with contextlib.ExitStack() as stack:
        own = os.open("/proc/self/ns/pid", os.O_RDONLY)
        stack.callback(os.close, own)
        stack.callback(_libc.setns, own, _PROCESS_IDS)
        neighbour = None
        if as_first:
            _check(_libc.unshare(_PROCESS_IDS))
        elif beside is not None:
            with contextlib.suppress(OSError):  # That process has just ended.
                neighbour = os.pidfd_open(beside)
                stack.callback(os.close, neighbour)
                _check(_libc.setns(neighbour, _PROCESS_IDS))
        yield neighbour


def enter(neighbour: int | None) -> None:
    """Move a new child into the agent's root, and share the mounts of a neighbour that lives."""
    if neighbour is not None and _libc.setns(neighbour, _MOUNTS) == 0:
        return
    _check(_libc.unshare(_MOUNTS))
    _check(_libc.mount(None, b"/", None, _ALL_PRIVATE, None))
    os.chdir(ROOT)
    _check(_libc.mount(b"proc", b"proc", b"proc", ctypes.c_ulong(0), None))
    _check(_libc.syscall(ctypes.c_long(_PIVOT_ROOT), b".", b"."))
    _check(_libc.umount2(b".", _DETACH))
    os.chdir("/")


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
