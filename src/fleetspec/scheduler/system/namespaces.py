"""Linux namespaces and mounts, which Python 3.11 does not wrap. They act on the calling thread."""

import asyncio
import contextlib
import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

NETWORK = 0x40000000
MOUNTS = 0x00020000

_OWN_ROOT = 0x200  # CLONE_FS
_OPEN_TREE, _MOVE_MOUNT = 428, 429  # system calls
_AT_FDCWD, _TREE_CLONE, _FROM_DESCRIPTOR = -100, 0x1, 0x4
_BIND = 0x1000
_INERT = 0x2 | 0x4 | 0x8  # nosuid, nodev, noexec
_SLAVE_TREE = 0x80000 | 0x4000

_libc = ctypes.CDLL(None, use_errno=True)
_Result = TypeVar("_Result")


async def in_own_thread(work: Callable[[], _Result]) -> _Result:
    """Run work that changes its thread's namespaces, on a thread that ends with it."""
    executor = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(executor.submit(work))
    finally:
        executor.shutdown(wait=False)


def unshare(kinds: int) -> None:
    _check(_libc.unshare(kinds), "unshare")
    if kinds & MOUNTS:
        _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_SLAVE_TREE), None), "/")


def enter(descriptor: int, kind: int) -> None:
    _check(_libc.setns(descriptor, kind), "setns")


def bind(source: Path, target: Path) -> None:
    os.close(os.open(target, os.O_CREAT | os.O_EXCL))
    _check(_libc.mount(bytes(source), bytes(target), None, ctypes.c_ulong(_BIND), None), source)


def bind_into(pid: int, sources: dict[str, Path]) -> None:
    """Mount files under these names in another process's root. The thread stays in that root."""
    with contextlib.ExitStack() as opened:
        mounts = {}
        for name, source in sources.items():
            mount = _libc.syscall(_OPEN_TREE, _AT_FDCWD, bytes(source), _TREE_CLONE | os.O_CLOEXEC)
            _check(mount, source)
            opened.callback(os.close, mount)
            mounts[f"/{name}".encode()] = mount
        unshare(_OWN_ROOT)
        enter(opened.enter_context(open(f"/proc/{pid}/ns/mnt", "rb")).fileno(), MOUNTS)
        for target, mount in mounts.items():
            os.close(os.open(target, os.O_CREAT | os.O_EXCL))
            moved = _libc.syscall(_MOVE_MOUNT, mount, b"", _AT_FDCWD, target, _FROM_DESCRIPTOR)
            _check(moved, target)


def mount_tmpfs(target: Path, size: int, uid: int) -> None:
    target.mkdir()
    options = f"size={size},nr_inodes=16,huge=never,mode=700,uid={uid}".encode()
    _check(_libc.mount(b"tmpfs", bytes(target), b"tmpfs", ctypes.c_ulong(_INERT), options), target)


def _check(result: int, subject: object) -> None:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), str(subject))
