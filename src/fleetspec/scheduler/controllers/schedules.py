"""Delivers each due time of a `wake` schedule once, and makes up the last one that was missed."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Iterator

import msgspec

from fleetspec.contract import guest
from fleetspec.contract.host import AgentConfig
from fleetspec.contract.record import Record
from fleetspec.policy import cron
from fleetspec.scheduler.lifecycle import agent_output, old_supervisors
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError, describe
from fleetspec.scheduler.system.release import Release
from fleetspec.scheduler.telemetry import audit

log = logging.getLogger(__name__)

FILE = "schedules.json"

_TICK_SECONDS = 5
_RETRY_SECONDS = 60
_HOOK_SECONDS = 300
_WAKES_AT_ONCE = 2
_ACTION = "scheduled-wake"


class Progress(Record, frozen=True, kw_only=True):
    """How far one agent's schedule has come on this host."""

    lines: tuple[str, ...]
    since: float  # when the host first saw these lines
    through: float  # the last time that reached every instance


class _Stored(Record, frozen=True, kw_only=True):
    format: int = 1
    agents: dict[str, Progress]


class Schedules:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._path = manager.storage.root / FILE
        self._progress = self._read()
        # For each agent's last round: its due time, its release, and when to repeat it if at all.
        self._rounds: dict[str, tuple[float, Release, float | None]] = {}

    def tick(self, now: float) -> list[asyncio.Task[bool]]:
        """Start a round for each agent whose last due time has not reached every instance."""
        manager, started = self._manager, []
        configs = {
            f"{tenant}/{name}": agent.config
            for (tenant, name), agent in manager.release.agents.items()
            if agent.config.wake
        }
        self._write({name: self._following(config, now) for name, config in configs.items()})
        for name, config in configs.items():
            due = cron.last_due(config.wake, now)
            if due is None or due <= self._progress[name].since:
                continue
            last_due, release, retry_at = self._rounds.get(name, (None, None, None))
            # An instance that arrives from another host changes the release that is served.
            if due != last_due or release is not manager.release or (retry_at and now >= retry_at):
                work = functools.partial(self._round, name, config, due, now, due != last_due)
                started.append(manager.tasks.start_round(f"schedule of {name}", work))
        return started

    async def _round(
        self, name: str, config: AgentConfig, due: float, now: float, is_first: bool
    ) -> None:
        """Wake a few instances at a time, so that the tenant's callers do not queue behind them."""
        manager, progress, release = self._manager, self._progress[name], self._manager.release
        audit.actor.set("schedule")
        users = manager.database.instances_of(config.tenant, config.name) if config.per_user else ()
        keys = iter(config.keys) if config.keys else (r.key for r in users if not r.forked_from)

        async def work(keys: Iterator[str]) -> bool:
            reached = True
            for key in keys:
                await asyncio.sleep(0)
                with contextlib.suppress(OperationError):  # erased, moved or renamed meanwhile
                    instance = await manager.registry.find(f"{name}/{key}")
                    reached &= await _catch_up(manager, instance, progress, due, is_first)
            return reached

        is_done = False
        try:
            is_done = all(await asyncio.gather(*(work(keys) for _ in range(_WAKES_AT_ONCE))))
        finally:
            self._rounds[name] = (due, release, None if is_done else now + _RETRY_SECONDS)
        if is_done and self._progress.get(name) == progress:
            self._write(self._progress | {name: msgspec.structs.replace(progress, through=due)})

    def _following(self, config: AgentConfig, now: float) -> Progress:
        """A new schedule owes no time from before it was applied."""
        for name in (config.name, *config.renamed_from):
            known = self._progress.get(f"{config.tenant}/{name}")
            if known and known.lines == config.wake:
                return known
        return Progress(lines=config.wake, since=now, through=now)

    def _read(self) -> dict[str, Progress]:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=_Stored).agents
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            log.error("%s is unreadable, so missed times are not made up: %s", self._path, error)
            return {}

    def _write(self, progress: dict[str, Progress]) -> None:
        if progress != self._progress:
            self._progress = progress
            try:
                files.replace(self._path, msgspec.json.encode(_Stored(agents=progress)))
            except OSError as error:
                log.error("the progress of schedules was not saved: %s", describe(error))


async def keep_forever(manager: InstanceManager) -> None:
    schedules = Schedules(manager)
    while True:
        schedules.tick(time.time())
        await asyncio.sleep(_TICK_SECONDS - time.time() % _TICK_SECONDS)


async def _catch_up(
    manager: InstanceManager, instance: Instance, progress: Progress, due: float, is_first: bool
) -> bool:
    """Return whether the due time has reached the instance. Only a first failure is audited."""
    row = instance.row
    born = row.created if manager.registry.agent(row).config.per_user else 0.0
    last = row.scheduled if row.scheduled > progress.since else max(progress.through, born)
    if due <= last:
        return True
    try:
        failure = await deliver(manager, instance, due)
    except OperationError as error:
        if is_first:
            text = f"the time {_shown(due)} has not reached it, and is tried again: {error}"
            manager.audit.record(row, _ACTION, audit.Entry(text, "failed"))
        return False
    async with manager.lock(instance) as locked:
        await locked.commit_or_retry(scheduled=due)
    if (before := cron.last_due(progress.lines, due - 1)) and before > last:
        text = f"it missed every time after {_shown(last)}, up to and including {_shown(before)}"
        manager.audit.record(row, _ACTION, audit.Entry(text, "failed"))
    text = f"for {_shown(due)}"
    if failure:
        text += f": {agent_output.report(manager, instance, failure)}"
    manager.audit.record(row, _ACTION, audit.Entry(text, "failed" if failure else "ok"))
    return True


async def deliver(manager: InstanceManager, instance: Instance, due: float) -> str | None:
    """Run the agent's `after_restore` with the reason `schedule`. Return its failure, if any."""
    async with manager.lease(instance, as_use=False) as vm:
        command = instance.agent.config.hooks.after_restore
        if vm.revision:
            request = guest.Schedule(due=due, command=command)
            return (await vm.link.call(guest.SCHEDULE, request, _HOOK_SECONDS)).failure
        if not (command or await old_supervisors.has_callbacks(instance, vm)):
            return None
    # A supervisor of revision 0 takes a reason only with a new generation.
    await manager.sleep(instance)
    instance.wakes_for_schedule = True
    try:
        async with manager.lease(instance, as_use=False):
            return None
    finally:
        instance.wakes_for_schedule = False


def _shown(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(moment))
