"""Charges a VM for the kernel thread that runs its legacy timer.

KVM starts that thread in the root cgroup, so a guest with a fast timer would escape its CPU limit.
The thread is named for Firecracker's process id, which is 1 in every jail. VMs are therefore
created one at a time, and each is given the thread that appeared meanwhile.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path

log = logging.getLogger(__name__)

_KERNEL_THREADS = Path("/proc/2/task/2/children")
_NAME = b"kvm-pit/1\n"
_creation = asyncio.Lock()


@contextlib.asynccontextmanager
async def adopted_by(cgroup: Path) -> AsyncIterator[None]:
    """Move the timer thread of the VM that the block creates into the cgroup."""
    async with _creation:
        before = _kernel_threads()
        yield
        threads = [pid for pid in _kernel_threads() - before if _is_timer(pid)]
    if len(threads) == 1:
        # Changing a thread's cgroup waits for every CPU, which can take longer than a wake.
        asyncio.get_running_loop().run_in_executor(None, _move, threads[0], cgroup)
    else:
        # Another VM's thread would keep this cgroup from being removed.
        log.warning("%s: found %d new timer threads, and moved none", cgroup.name, len(threads))


def _kernel_threads() -> set[str]:
    try:
        return set(_KERNEL_THREADS.read_text().split())
    except FileNotFoundError:  # The host is a container, which does not see them.
        return set()


def _is_timer(pid: str) -> bool:
    try:
        return Path("/proc", pid, "comm").read_bytes() == _NAME
    except OSError:  # It has ended.
        return False


def _move(pid: str, cgroup: Path) -> None:
    try:
        (cgroup / "cgroup.procs").write_text(pid)
    except OSError as error:
        if _is_timer(pid):
            log.warning("%s: its timer thread was not moved: %s", cgroup.name, error)
