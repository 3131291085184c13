"""The part of the health gate that starts each changed agent once."""

from collections.abc import Callable, Iterable

from fleetspec.contract import control
from fleetspec.contract.host import AgentConfig, fingerprint
from fleetspec.contract.tryout import Tryout
from fleetspec.ssh.control import Control
from fleetspec.ssh.errors import HostError, printable

# A bake, a start and the hooks can each take minutes.
TRYOUT_SECONDS = 1800


def changed(wanted: Iterable[AgentConfig], proven: Iterable[AgentConfig]) -> list[AgentConfig]:
    """One agent for each way of starting that no agent in `proven` has."""
    known = set(map(_start_of, proven))
    found: dict[str, AgentConfig] = {}
    for agent in wanted:
        if (start := _start_of(agent)) not in known:
            # Of equal agents, one without egress gives the surest verdict.
            found[start] = min(found.get(start, agent), agent, key=lambda each: bool(each.egress))
    return list(found.values())


def run(
    host: str, scheduler: Control, agents: Iterable[AgentConfig], say: Callable[[str, str], None]
) -> None:
    for agent in agents:
        name = f"{agent.tenant}/{agent.name}"
        say("try-out", f"starting a scratch instance of {name}")
        request = Tryout(tenant=agent.tenant, agent=agent.name)
        result = scheduler.call(control.TRY_OUT, request, timeout=TRYOUT_SECONDS)
        cause = printable(result.cause)
        if result.verdict == "unproven":
            say("try-out", f"warning: {name} is unproven: {cause}; watch `fleetspec status`")
        elif result.verdict == "failed":
            output = printable(result.output).replace("\n", "\n    ")
            raise HostError(
                host,
                f"a scratch instance of {name} did not start: {cause}. Mend its image or its "
                "settings, and apply again" + (f". Its last output:\n    {output}" if output else ""),
            )


def _start_of(agent: AgentConfig) -> str:
    """A digest of the settings that decide whether a new instance becomes coherent."""
    return fingerprint((agent.boot, agent.health, agent.hooks.verify, sorted(agent.secrets)))
