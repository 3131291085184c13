"""The part of the health check that starts each changed agent once."""

from collections.abc import Callable, Iterable

from fleetspec.contract import control
from fleetspec.contract.host import AgentConfig, fingerprint
from fleetspec.contract.tryout import Tryout
from fleetspec.policy.warm import why_a_callback_is_needed
from fleetspec.ssh.control import Control
from fleetspec.ssh.errors import HostError, printable

# A bake, a start and the hooks can each take minutes.
TRYOUT_SECONDS = 1800


def changed(
    wanted: Iterable[AgentConfig], proven: Iterable[AgentConfig], *, new_guest: bool = False
) -> list[AgentConfig]:
    """Return one agent for each way of starting that no agent in `proven` has.

    A new guest needs new templates, and a warm one is refused if the agent lacks its callback.
    """
    known = {_start_of(a) for a in proven if not (new_guest and why_a_callback_is_needed(a))}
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
            ending = f". Its last output:\n    {output}" if output else ""
            raise HostError(
                host,
                f"a scratch instance of {name} did not start: {cause}. Fix its image or its "
                f"settings, and apply again{ending}",
            )


def _start_of(agent: AgentConfig) -> str:
    """A digest of the settings that decide whether a new instance becomes coherent."""
    needs_callback = why_a_callback_is_needed(agent) is not None
    secrets = sorted(agent.secrets)
    return fingerprint((agent.boot, agent.health, agent.hooks.verify, secrets, needs_callback))
