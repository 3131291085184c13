"""Plans and outcomes as text."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import get_args

from fleetspec.contract.names import agent_of
from fleetspec.contract.wording import counted, inert
from fleetspec.planning.hostplan import HostPlan
from fleetspec.planning.planfile import Plan
from fleetspec.rollout.waves import Outcome, Rollout
from fleetspec.spec.problems import abridged
from fleetspec.ssh.errors import printable

# The limit for each kind of harmless change. Restarts and losses are always listed in full.
MAX_LISTED = 20


def plan_text(plan: Plan, diffs: Mapping[str, Sequence[str]] | None = None) -> str:
    lines = []
    for host in plan.hosts.values():
        lines.append(f"{host.host} (group {host.group}): {_headline(host)}")
        lines += [f"  {printable(line)}" for line in _details(host)]
        lines += [textwrap.indent(inert(diff), "    ") for diff in (diffs or {}).get(host.host, ())]
    warned = defaultdict(list)
    for host in plan.hosts.values():
        for warning in host.warnings:
            warned[printable(warning)].append(host.host)
    lines += [f"warning: {abridged(hosts, 6)}: {warning}" for warning, hosts in warned.items()]
    if len(plan.waves) > 1:
        lines.append("Waves: " + " -> ".join(f"[{', '.join(wave)}]" for wave in plan.waves))
    lines.append(_totals(plan.hosts.values()))
    return "\n".join(lines)


def _headline(host: HostPlan) -> str:
    if host.state == "changes":
        return "first apply" if host.first else "changes"
    return {"unchanged": "no changes", "failed": "cannot be applied"}.get(host.state, host.state)


def _details(host: HostPlan) -> Iterator[str]:
    yield from (f"error: {error}" for error in host.errors)
    yield from (f"refused: {refusal}" for refusal in host.refusals)
    if host.rolls_back_from:
        yield f"! it has the newer commit {host.rolls_back_from}; this needs --rollback"
    yield from _capped([f"drift: {what}" for what in host.drift])
    yield from (f"deploy {title}" for title in host.deploys)
    if host.deploys_changed and not host.deploys:
        yield "its deploys have changed, and have no pending operation"
    if host.packages:
        yield f"install {', '.join(host.packages)}"
    if host.marks_storage and not host.first:
        yield "give its storage an id, for fleet.lock"
    yield from _capped([f"push {name}" for name in host.pushes])
    yield from _capped(host.changes)
    yield from _capped([f"secret {path}: {how}" for path, how in host.secrets.items()])
    yield from host.narrowed_egress
    yield from _capped(host.moves)
    for agent in dict.fromkeys(map(agent_of, host.recovers)):
        yield f"recover what it had of {agent} from the bucket"
    yield from (f"restart {agent}: {why}" for agent, why in host.restarts.items())
    yield from (f"! destroy {name}: needs --allow-destroy" for name in host.destroys)
    yield from (f"! expire {name}: needs --allow-destroy" for name in host.expires)
    pruned: Counter[str] = Counter()
    for name, count in host.prunes.items():
        pruned[agent_of(name)] += count
    for agent, count in pruned.items():
        yield f"! prune {counted(count, 'checkpoint')} of {agent}: needs --allow-destroy"
    if host.earlier_lifetimes and not host.switch:
        yield "finish an earlier apply: its `expire_after` or `keep` takes effect after the soak"
    for agent, count in host.fell_back.items():
        yield (
            f"! {counted(count, 'instance')} of {agent} failed to start as the spec asks, and "
            f"fell back; see `fleetspec agent list {agent}`"
        )
    if host.sleepers_on_older_firecracker:
        count = host.sleepers_on_older_firecracker
        yield f"sleeping instances that stay on an older Firecracker release: {count}"
    if host.switch:
        yield f"switch to a new release ({host.paths} paths differ)"
    if host.first:
        yield "start the scheduler"
    elif host.scheduler:
        yield f"{host.scheduler} the scheduler, which by itself stops no VM"
    if host.unconfirmed:
        yield "finish an earlier apply: its release has not passed the health gate"


def _capped(lines: Sequence[str]) -> Sequence[str]:
    if len(lines) <= MAX_LISTED + 1:
        return lines
    return [*lines[:MAX_LISTED], f"... and {len(lines) - MAX_LISTED} more (--json lists all)"]


def _totals(plans: Collection[HostPlan]) -> str:
    states: list[str] = [plan.state for plan in plans]
    fallen = sum(sum(plan.fell_back.values()) for plan in plans)
    fell_back = f" Instances that fell back: {fallen}." if fallen else ""
    if set(states) <= {"unchanged"}:
        return f"No changes.{fell_back}"
    others = ("unchanged", "refused", "failed", "unreachable")
    counts = {"to change": states.count("changes")} | {each: states.count(each) for each in others}
    restarts = len({agent for plan in plans for agent in plan.restarts})
    destroys = sum(len(plan.destroys) + len(plan.expires) for plan in plans)
    prunes = sum(sum(plan.prunes.values()) for plan in plans)
    return (
        f"Hosts: {_counted(counts)}. Agents to restart: {restarts}. To destroy: {destroys}."
        + (f" Checkpoints to prune: {prunes}." if prunes else "")
        + fell_back
    )


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {what}" for what, count in counts.items() if count)


def summary(rollout: Rollout, seconds: float) -> str:
    hosts = {
        outcome: [name for name, its in rollout.outcomes.items() if its == outcome]
        for outcome in get_args(Outcome)
    }
    lines = [f"Summary: {_counted({k: len(v) for k, v in hosts.items()})} ({seconds:.1f} s)"]
    for outcome, names in hosts.items():
        if outcome in ("failed", "unreachable"):
            for name in names:
                reason = rollout.reasons[name].replace("\n", "\n    ")
                lines.append(f"  {outcome}: {name}: {reason}")
        elif names and outcome != "unchanged":
            lines.append(f"  {outcome}: {', '.join(names)}")
    return "\n".join(lines)
