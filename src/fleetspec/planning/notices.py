"""What a plan says about agents beyond the differences between their settings."""

from collections import Counter
from collections.abc import Iterator

from fleetspec.contract import groups, layout
from fleetspec.contract.host import AgentConfig, HostConfig
from fleetspec.images import guest
from fleetspec.planning.hostplan import HostPlan
from fleetspec.planning.observed import Observed
from fleetspec.policy import egress
from fleetspec.render.desired import DesiredHost
from fleetspec.review.changes import earlier_name


def add(plan: HostPlan, desired: DesiredHost, observed: Observed) -> HostPlan:
    loaded = {f"{agent.tenant}/{agent.name}": agent for agent in observed.agents}
    fallen = Counter(f"{i.tenant}/{i.agent}" for i in observed.instances or () if i.fell_back)
    same_code = observed.config is not None and observed.config.runtime == desired.config.runtime
    restarts, fell_back = dict(plan.restarts), {}
    narrowed: list[str] = []
    for name, agent in desired.agents.items():
        earlier = earlier_name(agent, loaded)
        # Another version of the scheduler may have opened all that a rule covers.
        known_rules = loaded[earlier].egress if earlier and same_code else ()
        narrowed += _narrowed(agent, known_rules, desired.config)
        if earlier is None:
            continue
        old = loaded[earlier]
        # Another boot gives those instances a new try, which the plan lists as a restart.
        if fallen[earlier] and old.boot == agent.boot:
            fell_back[name] = fallen[earlier]
        if not agent.hooks.after_restore and (changed := _changed_secrets(plan, old, agent)):
            why = f"secret {' '.join(changed)} (unless it has an `after_restore` callback)"
            restarts[name] = ", ".join(filter(None, (restarts.get(name), why)))
    return plan.amended(
        restarts=restarts,
        fell_back=fell_back,
        narrowed_egress=tuple(narrowed),
        warnings=_earlier_guests(desired, observed),
    )


def _earlier_guests(desired: DesiredHost, observed: Observed) -> Iterator[str]:
    """An apply restarts no instance for a new guest, because that would cost it its memory."""
    wanted = desired.config.artifacts.guest
    guests = {instance.guest for instance in observed.instances or () if instance.guest}
    if not all(guest.have_same_packages(name, wanted) for name in guests):
        yield (
            "instances that are awake or asleep keep an earlier guest kernel or system; "
            "after any apply, move them with `fleetspec agent upgrade`"
        )


def _changed_secrets(plan: HostPlan, old: AgentConfig, new: AgentConfig) -> list[str]:
    """Name the agent's and its stores' secrets that a running process would not have."""
    directory = layout.agent_secrets_dir(new.tenant, new.name)
    paths = {name: f"{directory}/{name}" for name in new.secrets}
    for store in new.group.stores if new.group else ():
        paths |= {name: groups.secret_path(new.tenant, new.name, name) for name in store.secrets}
    rotated = {name for name, path in paths.items() if plan.secrets.get(path) == "changed"}
    return sorted(rotated | ({*old.secrets} ^ {*new.secrets}))


def _narrowed(agent: AgentConfig, known_rules: tuple[str, ...], host: HostConfig) -> Iterator[str]:
    """Describe the new rules that open fewer addresses than they cover."""
    for rule in agent.egress:
        if rule not in known_rules and (closed := egress.narrowing(rule, host.fleet_addresses)):
            yield f"egress {rule} of {agent.tenant}/{agent.name} does not open {closed}"
