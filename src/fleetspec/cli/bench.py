"""`fleetspec host bench`."""

import contextlib
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec

from fleetspec.cli import completion, display, exports, queries
from fleetspec.cli.host_names import HostName, named_host
from fleetspec.cli.options import HERE, AsJson, FleetPath, option
from fleetspec.contract import control
from fleetspec.contract.bench import (
    MOST_CYCLES,
    MOST_INSTANCES,
    MOST_SECONDS,
    Figures,
    Request,
    Results,
    Timing,
)
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.spec import Agent, Fleet
    from fleetspec.ssh.control import Control

_MOST_KINDS = 3
# The request's time does not bound a bake, nor the first start, sleep and wake.
_SPARE_SECONDS = 1800
_PROBE = "(empty VM)"


def bench(
    name: HostName,
    agent: Annotated[
        list[str] | None,
        option("TENANT/AGENT", "May be repeated.", "--agent", autocompletion=completion.agents),
    ] = None,
    instances: Annotated[
        int, option("N", "The most that are awake at once.", min=1, max=MOST_INSTANCES)
    ] = 8,
    cycles: Annotated[int, option("N", "Sleeps and wakes.", min=1, max=MOST_CYCLES)] = 20,
    seconds: Annotated[
        int,
        option("N", "For each agent. A slow host does less.", min=1, max=MOST_SECONDS),
    ] = 60,
    out: Annotated[Path | None, option("FILE", "Write the figures for `simulate --bench`.")] = None,
    fleet: FleetPath = HERE,
    as_json: AsJson = False,
) -> None:
    """Measure how fast a host starts, saves and wakes your agents, and how many it can hold.

    Without --agent, it takes one agent of each of the three commonest images and sizes on the host,
    or else an empty VM. It holds the host's lock, and runs scratch instances, which it erases, also
    if you interrupt it. They have no egress, services or stores, use no budget, and take at most
    half of the spare memory. No real instance is read or put to sleep, but they share the CPU and
    the disk, so choose a quiet hour. `cost` counts the time under drills.

    BOOT is a new instance's start from its template, and WAKE is that of a recent sleeper. Both end
    when the agent is coherent. Times are medians, with the slowest in brackets. A scratch instance
    wakes as a drill does, with a readiness check and the `reseed` hook, which a real wake skips.
    It has served no request, so a real one's memory and snapshot are larger.

    ROOM FOR says how many more instances fit: awake and idle, awake with all their `memory` in use,
    and asleep. It keeps a tenth of the memory and `storage.reserve` free. It leaves out the CPU,
    the kernel's own memory for each VM, and checkpoints.
    """
    from fleetspec.rollout.hostlock import HostLock
    from fleetspec.spec.problems import shown, suggest
    from fleetspec.ssh.connection import Connection
    from fleetspec.ssh.control import Control

    loaded = queries.load(fleet)
    host, known = named_host(loaded, name), {each.id for each in loaded.agents()}
    for unknown in (each for each in agent or () if each not in known):
        raise UsageError(f"--agent: there is no agent {shown(unknown)}; {suggest(unknown, known)}")
    if not host.kvm:
        raise UsageError(f"{name} has `kvm: false`, so it boots no guests; name another host")
    request = Request(instances=instances, cycles=cycles, seconds=seconds)
    display.warn(f"Measuring on {name}, for about {seconds} s for each agent")
    with Connection(host) as connection, contextlib.ExitStack() as stack:
        stack.callback(HostLock(connection).release)
        run = _Measurements(Control(connection), request)
        if agent:
            for each in dict.fromkeys(agent):
                run.add(each, is_named=True)
        else:
            run.add_commonest(_kinds(loaded, name))
    if run.figures:
        results = Results(format=1, host=name, at=round(time.time()), agents=tuple(run.figures))
        if as_json:
            display.print_json(results)
        else:
            _print(results, out)
        if out:
            exports.write(out, msgspec.json.format(msgspec.json.encode(results)).decode() + "\n")
    queries.end_with(run.failures)


class _Measurements:
    def __init__(self, scheduler: "Control", request: Request) -> None:
        self._scheduler, self._request = scheduler, request
        self.figures: list[Figures] = []
        self.failures: dict[str, FleetspecError] = {}

    def add(self, agent: str | None, *, is_named: bool = False) -> bool:
        """Measure an agent, and return whether the host has it."""
        from fleetspec.client import RefusedError

        request = msgspec.structs.replace(self._request, agent=agent)
        try:
            timeout = request.seconds + _SPARE_SECONDS
            self.figures.append(self._scheduler.call(control.BENCH, request, timeout=timeout))
        except RefusedError as error:
            if error.code == "invalid":
                raise
            if error.code == "unknown" and not is_named:
                return False
            self.failures[agent or _PROBE] = error
        return True

    def add_commonest(self, kinds: list[list[str]]) -> None:
        for alike in kinds:
            if len(self.figures) + len(self.failures) < _MOST_KINDS:
                any(map(self.add, alike))
        if not self.figures:
            self.add(None)


def _kinds(loaded: "Fleet", host: str) -> list[list[str]]:
    """Group the agents that may be on a host by image and size, with the most instances first."""

    def instances(agent: "Agent") -> int:
        return agent.per_user.max if agent.per_user else len(agent.keys)

    found: dict[object, list[Agent]] = {}
    for agent in sorted(loaded.agents(), key=instances, reverse=True):
        if host in loaded.tenants[agent.tenant].hosts:
            found.setdefault((agent.image, agent.vcpus, agent.memory), []).append(agent)
    ranked = sorted(found.values(), key=lambda alike: sum(map(instances, alike)), reverse=True)
    return [[agent.id for agent in alike] for alike in ranked]


def _print(results: Results, out: Path | None) -> None:
    first = results.agents[0]
    display.say(
        f"{results.host}: {first.cpu}, Linux {first.kernel}, Firecracker {first.firecracker}\n"
    )
    speeds = ("AGENT", "SIZE", "BOOT", "SLEEP", "WAKE", "CYCLES", "WAKES A SECOND", "SNAPSHOT")
    display.print_table(speeds, map(_speed_row, results.agents))
    print()
    densities = ("AGENT", "MEMORY IDLE", "STORAGE ASLEEP", "ROOM FOR IDLE", "FULL", "ASLEEP")
    display.print_table(densities, map(_density_row, results.agents))
    if out:
        display.say(f"\nTo use these figures, run `fleetspec simulate TRACE --bench {out}`.")
    else:
        print("\nWith --out FILE, it also writes these figures for `fleetspec simulate --bench`.")


def _speed_row(figures: Figures) -> tuple[object, ...]:
    def spelled(timing: Timing) -> str:
        return f"{timing.median:.3f}s ({timing.slowest:.3f}s)"

    return (
        figures.agent or _PROBE,
        f"{figures.vcpus} vCPU, {display.size(figures.memory)}",
        *map(spelled, (figures.boot, figures.sleep, figures.wake)),
        figures.wake.samples,
        f"{figures.density.wakes_per_second:g} ({figures.density.instances} at once)",
        display.size(figures.snapshot_bytes),
    )


def _density_row(figures: Figures) -> tuple[object, ...]:
    density = figures.density
    sizes = map(display.size, (density.awake_bytes, density.asleep_bytes))
    counts = (f"{count:,}" for count in (density.idle, density.full, density.asleep))
    return (figures.agent or _PROBE, *sizes, *counts)
