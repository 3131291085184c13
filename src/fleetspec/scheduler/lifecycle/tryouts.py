"""Starts a changed agent once for the health gate, and throws the instance away.

The instance is a drill with a blank disk and no stores, so it has no egress, services or schedule,
and uses none of its tenant's budget. Many sound agents cannot start like that. A failure therefore
counts against the agent only if it did not try to use what the instance lacks.
"""

import asyncio
import contextlib
from pathlib import Path

import msgspec

from fleetspec.contract import guest, layout
from fleetspec.contract.control import Nothing
from fleetspec.contract.tryout import TriedOut, Tryout
from fleetspec.policy.warm import why_a_callback_is_needed
from fleetspec.scheduler.lifecycle import (
    disks,
    erasing,
    journal,
    loading,
    room,
    templates,
    watching,
)
from fleetspec.scheduler.lifecycle.groups import places
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.state.rows import GroupState
from fleetspec.scheduler.system.refusal import Refused, describe
from fleetspec.scheduler.system.release import Agent
from fleetspec.scheduler.system.storage import new_id

PROCESSES = Path("/proc")

_ANSWER_SECONDS = 60
_OUTPUT_CHARACTERS = 2000
# The instance's log is erased with it, and the reply carries the end of that log instead.
_LOG_POINTER = " (see `fleetspec agent logs`)"


async def try_out(host: Host, request: Tryout) -> TriedOut:
    key = f"tryout-{new_id()[:8]}"
    instance = host.conceive(request.tenant, request.agent, key, scratch=True, reason="drill")
    agent = host.agent(instance.row)
    async with journal.audited(host, None, "try-out") as entry:
        try:
            async with instance.changing():
                result = await _judge(host, instance, agent)
                has_run = instance.run is not None
                refusal = await _missing_callback(agent, instance)
        finally:
            async with instance.changing():
                await erasing.erase(host, instance)
        if refusal:
            result = TriedOut(verdict="failed", cause=refusal)
        elif result.verdict == "failed" and has_run and await _runs_for_real(host, agent):
            cause = "it starts on an existing instance's disk, but not on a blank one"
            result = TriedOut(verdict="unproven", cause=cause)
        # The cause can quote the agent, so it stays out of the journal too.
        entry.detail = f"{request.tenant}/{request.agent}: {result.verdict}"
        entry.outcome = "failed" if result.verdict == "failed" else "ok"
    return result


async def _judge(host: Host, instance: Instance, agent: Agent) -> TriedOut:
    try:
        await _start(host, instance, agent)
        failure = instance.row.problems.get("wake")
    except (Refused, OSError) as error:
        failure = describe(error)
        lacks_room = isinstance(error, OSError) or error.code in ("unavailable", "limited")
        # A full host must still take the apply that frees it.
        if lacks_room and not (instance.run and instance.run.booted):
            return TriedOut(verdict="unproven", cause=_masked(agent, failure))
    if failure is None:
        return TriedOut(verdict="coherent")
    failure = failure.replace(_LOG_POINTER, "")
    if run := instance.run:
        if lacked := _lacked(agent, instance, run):
            cause = f"it did not start without {lacked}, which a scratch instance lacks"
            return TriedOut(verdict="unproven", cause=cause)
        with contextlib.suppress(Refused):
            await watching.observe(host, instance, run, 1.0)  # collects its log
    output = _masked(agent, instance.read_log())[-_OUTPUT_CHARACTERS:]
    return TriedOut(verdict="failed", cause=_masked(agent, failure), output=output)


async def _start(host: Host, instance: Instance, agent: Agent) -> None:
    config = agent.config
    host.require_space("a scratch instance (`storage.reserve`)", host.reserve())
    async with room.claim(host, instance):
        await host.store(instance)
        if config.group:
            # It is given its prompts and variables, but no store is made for it or opened to it.
            pins = places.declared_pins(agent, instance.row)
            await host.commit(instance, group=GroupState(pins=pins))
        # The bake of a warm template would open the agent's egress.
        warm = config.boot.start == "warm" and not config.egress
        template = await templates.obtain(host, instance, agent, config.boot.disk, warm=warm)
        await disks.give_disk(host, instance, host.storage.templates / template.id / layout.DISK)
        source = loading.from_template(host, template, config.boot)
        await loading.load(host, instance, "drill", lambda _: asyncio.sleep(0, source))


async def _missing_callback(agent: Agent, instance: Instance) -> str | None:
    """What the bake of a warm template would say. An agent with egress was started without one."""
    refusal = why_a_callback_is_needed(agent.config)
    if refusal is None or (run := instance.admitting()) is None:
        return None
    registered = await run.vm.link.call(guest.CALLBACKS, Nothing(), _ANSWER_SECONDS)
    return None if registered.after_restore else refusal


def _lacked(agent: Agent, instance: Instance, run: Run) -> str | None:
    """What a real instance has, and this one may have failed for want of."""
    real = msgspec.structs.replace(instance.row, reason="start")
    if len(places.stores(agent, real)) > len(places.stores(agent, instance.row)):
        return "its shared stores"  # A drill is not even given their variables.
    if agent.config.services and run.called_gateway:
        return "its services"
    destinations = (*agent.config.egress, *places.destinations(agent, real))
    # The kernel's own IPv6 traffic hides whether the agent dialled an IPv6 address.
    if destinations and (_sent_ipv4(run) or any(each.startswith("[") for each in destinations)):
        return "its egress or stores"
    return None


def _sent_ipv4(run: Run) -> bool:
    """Whether the guest looked up a name or dialled, by the counters of its network namespace."""
    try:
        lines = (PROCESSES / f"{run.vm.process.pid}/net/snmp").read_text().splitlines()
    except OSError:
        return False  # The VM has ended, which no lack of a network explains.
    names, counts = (line.split() for line in lines if line.startswith("Ip:"))
    return int(counts[names.index("InReceives")]) > 0


async def _runs_for_real(host: Host, agent: Agent) -> bool:
    """Whether an instance that was awake has come up on this release, with its own files."""
    staged = host.release.directory.stat().st_ctime
    for instance in list(host.in_hand.values()):
        if instance.row.scratch or host.declared(instance.row) is not agent:
            continue
        while instance.is_changing:
            await instance.next_change()
        row = instance.row
        if instance.admitting() and row.boot == agent.config.boot and row.since > staged:
            return True
    return False


def _masked(agent: Agent, text: str) -> str:
    values = (value.strip().decode(errors="replace") for value in agent.secrets.values())
    for value in sorted(filter(None, values), key=len, reverse=True):
        text = text.replace(value, "[secret]")
    return text
