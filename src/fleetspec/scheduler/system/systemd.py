"""What systemd hands to the scheduler, and what the scheduler tells it."""

import asyncio
import functools
import os
import socket
import subprocess

_FIRST_DESCRIPTOR = 3
_PARKED = "parked-"
_GRACE_SECONDS = 60
_WATCHDOG_SECONDS = 10


class Systemd:
    def __init__(self) -> None:
        # Taken out of the environment, so that no child speaks as the scheduler.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.activated: list[socket.socket] = []  # by socket units
        self.parked: list[socket.socket] = []  # by an earlier scheduler
        names = os.environ.pop("LISTEN_FDNAMES", "").split(":")
        for descriptor, name in enumerate(filter(None, names), _FIRST_DESCRIPTOR):
            passed = socket.socket(fileno=descriptor)
            passed.set_inheritable(False)
            (self.parked if name.startswith(_PARKED) else self.activated).append(passed)

    def ready(self) -> None:
        self._tell("READY=1")

    async def feed_watchdog_forever(self) -> None:
        """If the event loop stalls for the unit's `WatchdogSec`, systemd restarts the scheduler."""
        while True:
            self._tell("WATCHDOG=1")
            await asyncio.sleep(_WATCHDOG_SECONDS)

    async def is_shutting_down(self) -> bool:
        """Return whether the whole host is stopping, and not just this unit."""
        return await _systemctl("is-system-running") == ["stopping"]

    async def is_active(self, unit: str) -> bool:
        return await _systemctl("is-active", unit) == ["active"]

    async def is_being_stopped(self, unit: str) -> bool:
        """Return whether the unit's job is a stop, and not a restart."""
        return "stop" in await _systemctl("list-jobs", "--no-legend", unit)

    async def start(self, unit: str) -> None:
        await _systemctl("start", "--no-block", unit)

    async def restart(self, unit: str) -> None:
        await _systemctl("restart", "--no-block", unit)

    async def stop(self, unit: str) -> None:
        await _systemctl("stop", unit, seconds=35)

    async def ask_for_time_forever(self) -> None:
        while True:
            self._tell(f"EXTEND_TIMEOUT_USEC={_GRACE_SECONDS * 10**6}")
            await asyncio.sleep(_GRACE_SECONDS / 6)

    def park(self, listener: socket.socket) -> None:
        """Have systemd keep the socket open, so that callers queue through a restart."""
        self._tell(f"FDSTORE=1\nFDNAME={_name(listener)}", listener)

    def unpark(self, listener: socket.socket) -> None:
        self._tell(f"FDSTOREREMOVE=1\nFDNAME={_name(listener)}")

    def _tell(self, message: str, *passed: socket.socket) -> None:
        if self._address:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify:
                notify.connect(self._address)
                socket.send_fds(notify, [message.encode()], [each.fileno() for each in passed])


async def _systemctl(*words: str, seconds: float = 10) -> list[str]:
    """Return the words that it prints, or none if it fails to run."""
    run = functools.partial(subprocess.run, capture_output=True, text=True, timeout=seconds)
    try:
        return (await asyncio.to_thread(run, ["systemctl", *words])).stdout.split()
    except (OSError, subprocess.TimeoutExpired):
        return []


def _name(listener: socket.socket) -> str:
    return f"{_PARKED}{os.fstat(listener.fileno()).st_ino}"
