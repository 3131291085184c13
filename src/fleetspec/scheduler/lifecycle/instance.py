"""One instance while the scheduler is doing something with it."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

from fleetspec.scheduler.lifecycle.callers import Callers
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.refusal import Refused

ROW_FILE = "instance.json"
LOG_FILE = "agent.log"
EARLIER_LOG_FILE = "agent.log.1"

_LOG_BYTES = 2**20


class Instance:
    def __init__(self, row: InstanceRow, directory: Path, *, stored: bool) -> None:
        self.row = row
        self.directory = directory
        self.stored = stored  # an instance has no row and no files until its first start
        self.erased = False  # or gone from this host
        self.moved_to: str | None = None
        self.run: Run | None = None
        self.claim: int | None = None  # the memory set aside for it, while it starts
        self.used = row.used  # ahead of its row, which gets it at the next commit
        self.frozen_at = 0.0  # when this scheduler last froze it for a snapshot
        self.halted = False  # a quarantine has begun, and is not committed yet
        self.awaited: set[str] = set()  # its calls to the gateway that have no news for it
        self.held_callers: Callers | None = None  # while it sleeps on those calls
        self.inspectors = 0  # operators' open `exec` calls
        self.returned = False  # it last woke from a sleep that a memory shortage forced
        self.relays: dict[str, int] = {}  # a drill's loopback port for each store, by name
        self.wakes_for_schedule = False  # its guest is then given the reason `schedule`
        self._lock = asyncio.Lock()
        self._changed = asyncio.Event()

    @property
    def disk(self) -> Path:
        assert self.row.disk is not None
        return self.directory / self.row.disk

    @property
    def is_changing(self) -> bool:
        return self._lock.locked()

    @property
    def quarantined(self) -> bool:
        return self.halted or self.row.quarantined

    @property
    def working_requests(self) -> int:
        """The open requests that no wait on the gateway accounts for."""
        if self.run is None:
            return 0
        callers = self.run.callers
        return max(callers.open - len(self.awaited), callers.sending)

    def release_callers(self) -> None:
        """Hang up on those held through a sleep, once no wake can bring back their other ends."""
        held = self.held_callers
        if held and not (
            held.open and held.kept_for == self.row.sleep and not (self.erased or self.quarantined)
        ):
            self.held_callers = None
            held.hang_up()

    def refuse_if_quarantined(self) -> None:
        if self.quarantined:
            raise Refused(
                "quarantined",
                f"{self.row.name} is quarantined; `fleetspec agent quarantine --release` ends that",
            )

    def admitting(self) -> Run | None:
        run = None if self.quarantined else self.run
        return run if run and run.coherent and not (run.held or run.outdated) else None

    @contextlib.asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        try:
            async with self._lock:
                if self.moved_to:
                    message = f"{self.row.name} has moved to the host {self.moved_to}"
                    raise Refused("misdirected", message, owner=self.moved_to)
                if self.erased:
                    raise Refused("unknown", f"{self.row.name} was erased meanwhile")
                yield
        finally:
            if not self.is_changing:
                self.release_callers()
            self.announce()

    def announce(self) -> None:
        """Tell waiting requests to look again."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def next_change(self) -> None:
        await self._changed.wait()

    def measure(self) -> int:
        """The space that its files take. Blocks shared with a template or a fork count in full."""
        total = 0
        for directory, _, names in os.walk(self.directory):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    total += os.lstat(f"{directory}/{name}").st_blocks * 512
        return total

    def append_log(self, text: str) -> None:
        if not text:
            return
        with contextlib.suppress(OSError):  # a full disk must not stop an agent
            with open(self.directory / LOG_FILE, "ab") as file:
                file.write(text.encode(errors="replace")[-_LOG_BYTES:])
                full = file.tell() >= _LOG_BYTES
            if full:
                (self.directory / LOG_FILE).replace(self.directory / EARLIER_LOG_FILE)

    def read_log(self) -> str:
        paths = (self.directory / name for name in (EARLIER_LOG_FILE, LOG_FILE))
        return "".join(path.read_text("utf-8", "replace") for path in paths if path.exists())
