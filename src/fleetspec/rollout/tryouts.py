"""Starts each changed agent once on a host, before any user meets the change."""

from collections.abc import Callable, Iterable

import msgspec

from fleetspec.contract import control
from fleetspec.contract.host import AgentConfig, fingerprint
from fleetspec.contract.tryout import Tryout
from fleetspec.policy.warm import why_a_callback_is_needed
from fleetspec.rollout.target import Target
from fleetspec.ssh.control import Control
from fleetspec.ssh.errors import HostError, printable

# A bake, a start and the hooks can each take minutes.
TRYOUT_SECONDS = 1800


def before_switch(target: Target, staged: str) -> None:
    """Have the running scheduler try the changed agents of a staged release.

    The others have no users on this host yet, or its scheduler cannot do that. `after_switch`
    tries those.
    """
    observed, health = target.observed, target.observed.health
    if not (health and health.tries_staged and health.standing == "member"):
        return
    if target.host.kvm and observed.config and observed.config.kvm:
        tenants = {agent.tenant for agent in observed.agents}
        wanted = [agent for agent in target.desired.agents.values() if agent.tenant in tenants]
        with target.scheduler() as scheduler:
            run(target.name, scheduler, changed(wanted, _proven(target)), target.say, staged)
        target.progress.tried = wanted


def after_switch(target: Target, scheduler: Control) -> None:
    if target.host.kvm:
        before, now = target.observed.config, target.desired.config.artifacts
        was = before and (before.artifacts.guest, before.artifacts.firecracker)
        proven, wanted = [*_proven(target), *target.progress.tried], target.desired.agents.values()
        agents = changed(wanted, proven, new_templates=was != (now.guest, now.firecracker))
        run(target.name, scheduler, agents, target.say)


def changed(
    wanted: Iterable[AgentConfig], proven: Iterable[AgentConfig], *, new_templates: bool = False
) -> list[AgentConfig]:
    """Return one side of an agent for each way of starting that no agent in `proven` has.

    With `new_templates`, it also returns one for each template that those would not bake.
    """
    known = {_start_of(side) for agent in proven for side in agent.sides}
    # Of equal agents, one without egress gives the surest verdict.
    sides = sorted((side for each in wanted for side in each.sides), key=lambda s: bool(s.egress))
    found: dict[str, AgentConfig] = {}
    for side in sides:
        if (start := _start_of(side)) not in known:
            found.setdefault(start, side)
    if new_templates:
        baked = set(map(_template_of, found.values()))
        for side in sides:
            if (template := _template_of(side)) not in baked:
                found.setdefault(template, side)
    return list(found.values())


def run(
    host: str,
    scheduler: Control,
    agents: Iterable[AgentConfig],
    say: Callable[[str, str], None],
    staged: str | None = None,
) -> None:
    for agent in agents:
        is_canary = agent.canary is not None and agent.boot is agent.canary.boot
        name = "the canary of " * is_canary + f"{agent.tenant}/{agent.name}"
        say("try-out", f"starting a scratch instance of {name}")
        request = Tryout(tenant=agent.tenant, agent=agent.name, canary=is_canary, staged=staged)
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


def _proven(target: Target) -> Iterable[AgentConfig]:
    """The agents of a release that never passed its health check have proven nothing."""
    return target.observed.agents if target.observed.confirmed else ()


def _start_of(agent: AgentConfig) -> str:
    """A digest of the settings that decide whether and from what a new instance starts."""
    checks = (agent.health, agent.fixed_port, agent.hooks.verify)
    return fingerprint((agent.boot, checks, sorted(agent.secrets), _template_of(agent)))


def _template_of(agent: AgentConfig) -> str:
    """A digest of the settings in which two agents must agree to share a template."""
    boot, hooks = agent.boot, agent.hooks
    if boot.start == "fresh":
        return fingerprint((msgspec.structs.replace(boot, env={}), boot.env.get("PATH")))
    # Without a hook, only the bake finds out whether other agents may share the template.
    sharing = bool(hooks.after_restore) or (agent.name, why_a_callback_is_needed(agent) is None)
    return fingerprint((boot, agent.tenant, agent.persist, hooks.quiesce, agent.egress, sharing))
