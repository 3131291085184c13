"""The checks that refuse an apply before any host changes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fleetspec.contract.names import agent_of
from fleetspec.contract.wording import counted
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.planning import losses, planfile
from fleetspec.planning.hostplan import HostPlan
from fleetspec.planning.hostsurvey import HostSurvey
from fleetspec.planning.intent import Intent
from fleetspec.spec.problems import suggest


def check_same_spec(earlier: planfile.Plan, intent: Intent, plan_file: Path | None) -> None:
    if earlier.fleet != intent.fleet.name:
        raise UsageError(f"{plan_file} is a plan for the fleet {earlier.fleet!r}; check -f")
    if earlier.spec != intent.digest:
        changed = f"the spec, its inputs or fleetspec changed since {plan_file} was saved"
        raise FleetspecError(f"{changed}; {planfile.AGAIN}")
    if unplanned := [name for name in intent.host_names if name not in earlier.hosts]:
        raise UsageError(
            f"{plan_file} does not cover {unplanned[0]}; leave out --group and --limit"
        )


def check_named(targets: Mapping[str, HostSurvey], allow_destroy: Sequence[str]) -> list[str]:
    """Refuse an `--allow-destroy` that names the wrong thing. Return the warnings."""
    doomed = [name for target in targets.values() for name in target.plan.losses]
    if not doomed:  # This is usual in the rerun of an apply that had already erased them.
        return [f"--allow-destroy {name}: this plan destroys nothing" for name in allow_destroy]
    for allowed in allow_destroy:
        if not any(losses.covers(allowed, name) for name in doomed):
            known = {*doomed, *map(agent_of, doomed)}
            raise UsageError(
                f"--allow-destroy {allowed} names nothing that this plan destroys; "
                + suggest(allowed, known)
            )
    return []


def check_permitted(
    targets: Mapping[str, HostSurvey],
    earlier: planfile.Plan | None,
    rollback: bool,
    allow_destroy: Sequence[str],
    ending: str = "Nothing was changed.",
) -> None:
    """One refusal stops the whole apply, before any host changes."""
    refusals = []
    for name, target in targets.items():
        now = target.plan
        reasons = list(now.refusals)
        if earlier and not now.errors and (stale := planfile.staleness(earlier.hosts[name], now)):
            if earlier.hosts[name].errors:
                target.exclude(stale)
                continue
            reasons.append(stale)
        if now.rolls_back_from and not rollback:
            reasons.append(
                f"it has commit {now.rolls_back_from}, which is newer than {target.intent.commit}; "
                "pull first, or give --rollback to go back"
            )
        if not now.refusals:
            reasons += _not_allowed(now, allow_destroy)
        refusals += [f"{name}: {reason}" for reason in reasons]
    if refusals:
        raise FleetspecError("\n".join([*refusals, ending]))


def _not_allowed(plan: HostPlan, allow_destroy: Sequence[str]) -> Iterator[str]:
    def lacks_flag(instance: str) -> bool:
        return not any(losses.covers(allowed, instance) for allowed in allow_destroy)

    for instance in filter(lacks_flag, plan.destroys):
        yield (
            f"this would destroy {instance} and all its state; give `--allow-destroy {instance}`, "
            "or keep it with `renamed_from`"
        )
    for agent, count in Counter(map(agent_of, filter(lacks_flag, plan.expires))).items():
        yield (
            f"`expire_after` would erase {counted(count, 'instance')} of {agent}; "
            f"give `--allow-destroy {agent}`, or make it longer (`m` is minutes, and `d` days)"
        )
    for agent in dict.fromkeys(map(agent_of, filter(lacks_flag, plan.prunes))):
        yield (
            f"its snapshot policy would prune checkpoints of {agent}; give "
            f"`--allow-destroy {agent}`, keep more, or pin them with `fleetspec snapshot pin`"
        )
