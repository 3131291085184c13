"""Putting busy agents to sleep before the host's storage or memory runs out, and waking them later.

A full volume fails every tenant's writes, and the kernel kills a VM when memory runs out. A sleep
loses only the agent's open connections, so it is the smaller harm.
"""

import asyncio
import contextlib
import logging
import time
import weakref
from collections.abc import Awaitable, Callable

from fleetspec.contract.wording import counted
from fleetspec.policy import budgets
from fleetspec.scheduler.lifecycle import displacement, journal, room, sleeping, waking
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.system.refusal import Refused

log = logging.getLogger(__name__)

# A guest that has taken less than this since the shortage began is left running.
GROWTH_BYTES = 2**20

_LOOK_SECONDS = 1
_RETURN_SECONDS = 5
_DRAIN_SECONDS = 0.5
_RETRY_SECONDS = 15
# A guest that is slow to save delays the next one for no longer than this.
_SAVE_SECONDS = 10


def begin(host: Host) -> None:
    shedder = Shedder(host)
    steps = {
        shedder.relieve_storage: _LOOK_SECONDS,
        shedder.relieve_memory: _LOOK_SECONDS,
        shedder.bring_back: _RETURN_SECONDS,
    }
    for step, seconds in steps.items():
        host.spawn(_repeat(step, seconds))


async def _repeat(step: Callable[[], Awaitable[object]], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await step()
        except (Refused, OSError) as error:
            log.error("%s", error)


class Shedder:
    def __init__(self, host: Host) -> None:
        self._host = host
        # What each guest had taken of the volume before the shortage.
        self._baselines: weakref.WeakKeyDictionary[Run, int] = weakref.WeakKeyDictionary()
        self._retry_at: weakref.WeakKeyDictionary[Run, float] = weakref.WeakKeyDictionary()

    async def relieve_storage(self) -> list[asyncio.Task[None]]:
        """Starts the sleep of every growing guest at once, since one that waits goes on writing."""
        host = self._host
        free, reserve = host.storage.free_and_total()[0], host.reserve()
        if free >= reserve:
            self._baselines.clear()
            return []
        sleeps = []
        for instance, run in self._candidates():
            try:
                taken = _storage_taken(host, instance, run)
            except OSError:
                continue  # Its VM has just ended.
            if free >= reserve // 2:
                self._baselines[run] = taken
            is_growing = taken - self._baselines.setdefault(run, taken) >= GROWTH_BYTES
            is_spared = instance.inspectors and free >= reserve // 4
            if is_growing and not is_spared:
                sleeps.append(self._displace(instance, run, displacement.STORAGE))
        return sleeps

    async def relieve_memory(self) -> None:
        """Saves one guest at a time, the largest first, so that no more sleep than must."""
        while budgets.is_out_of_memory(*self._host.vmm.memory()):
            if not (candidates := self._candidates()):
                return
            instance, run = max(candidates, key=lambda c: displacement.resident_bytes(c[0]))
            saving = self._displace(instance, run, displacement.MEMORY)
            await asyncio.wait([saving], timeout=_SAVE_SECONDS)

    async def bring_back(self) -> None:
        """They were working, so no request may come to wake them."""
        for instance in displacement.displaced(self._host):
            # After a failed wake, `status` has the cause and the next request tries again.
            with contextlib.suppress(Refused):
                if "wake" not in instance.row.problems and room.is_free(self._host, instance):
                    async with waking.admitted(self._host, instance, as_use=False):
                        pass

    def _candidates(self) -> list[tuple[Instance, Run]]:
        now = time.monotonic()
        return [
            (instance, run)
            for instance in list(self._host.in_hand.values())
            if (run := instance.run)
            and run.booted
            and self._host.declared(instance.row)
            and not (instance.is_changing or instance.quarantined or instance.row.scratch)
            and now >= self._retry_at.get(run, now)
        ]

    def _displace(self, instance: Instance, run: Run, cause: str) -> asyncio.Task[None]:
        self._retry_at[run] = time.monotonic() + _RETRY_SECONDS
        return self._host.spawn(_displace(self._host, instance, run, cause))


async def _displace(host: Host, instance: Instance, run: Run, cause: str) -> None:
    async with instance.changing():
        if instance.run is not run or instance.quarantined:
            return
        run.held = True
        if instance.working_requests:
            await asyncio.sleep(_DRAIN_SECONDS)
        cut = counted(instance.working_requests, "open request")
        await sleeping.sleep(host, instance, run, cause)
        text = f"the host ran {cause} and put the agent to sleep, cutting its connections and {cut}"
        earlier, generation = instance.row.notice, instance.row.generation + 1
        # A notice that no caller has had yet, such as one of lost memory, must still reach them.
        untold = earlier.text if earlier and earlier.generation == generation else ""
        told = "; ".join(dict.fromkeys(filter(None, (*untold.split("; "), text))))
        await host.note(instance, notice=journal.notice(told, generation))
    journal.record(host, instance.row, "displace", journal.Entry(text, "failed"))
    host.spawn(host.alerts.send(host.release, "agent displaced", instance.row.name, text))


def _storage_taken(host: Host, instance: Instance, run: Run) -> int:
    """A count that rises when the guest takes space on the volume."""
    if not host.storage.reflinks:
        return instance.disk.stat().st_blocks * 512
    # Overwriting a block that is shared with a template takes space without growing the file.
    return run.vm.process.written_bytes()
