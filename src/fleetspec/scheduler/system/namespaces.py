"""Linux namespaces and mounts, which Python 3.11 does not wrap. They act on the calling thread."""

import asyncio
import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

NETWORK = 0x40000000
MOUNTS = 0x00020000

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


def mount_tmpfs(target: Path, size: int, uid: int) -> None:
    target.mkdir()
    options = f"size={size},nr_inodes=16,huge=never,mode=700,uid={uid}".encode()
    _check(_libc.mount(b"tmpfs", bytes(target), b"tmpfs", ctypes.c_ulong(_INERT), options), target)


def _check(result: int, subject: object) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), str(subject))
