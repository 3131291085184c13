"""Lists the differences between two states of the hosts, in an operator's terms."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from fleetspec.contract import instance_keys
from fleetspec.contract.groups import GroupConfig, StoreConfig
from fleetspec.contract.host import (
    AgentConfig,
    Boot,
    Canary,
    Choices,
    HostConfig,
    OnDemand,
    SuspendPolicy,
    TenantConfig,
)
from fleetspec.contract.names import agent_of
from fleetspec.contract.wording import counted
from fleetspec.placement.lock import Placement
from fleetspec.placement.renames import Renames
from fleetspec.policy import pins
from fleetspec.render.desired import HostState
from fleetspec.review import retention
from fleetspec.spec.fleet import Agent, Fleet, instance_name
from fleetspec.spec.model.quantities import format_duration, format_size

Kind = Literal[
    "host_added",
    "host_removed",
    "host_updated",
    "added",
    "renamed",
    "moved",  # to another host, with its state
    "updated",  # takes effect with no restart
    "restarted",  # after a checkpoint
    "destroyed",
    "refused",
]
_HOLDS = "(holds its instances until `agent accept`)"
_PROTECTED = "it is protected; apply `protect: false` first, in a change of its own"


@dataclass(frozen=True)
class Change:
    kind: Kind
    host: str
    agent: str = ""  # TENANT/AGENT, or empty for the host itself
    instances: tuple[str, ...] = ()  # the full names of those affected on this host
    reasons: tuple[str, ...] = ()  # they never hold the value of a variable

    def __str__(self) -> str:
        subject = self.instances[0] if len(self.instances) == 1 else self.agent or self.host
        count = f" ({len(self.instances)} instances)" if len(self.instances) > 1 else ""
        reasons = f": {', '.join(self.reasons)}" if self.reasons else ""
        return f"{self.kind.replace('_', ' ')} {subject}{count}{reasons}"


def compare(
    before: Mapping[str, HostState],
    after: Mapping[str, HostState],
    placement: Placement,
    fleet: Fleet,
) -> list[Change]:
    """Return the changes, sorted by host. A host that is missing from `before` is new."""
    owners, renames = placement.units, Renames(fleet)
    departures = {
        host: {
            unit: owners[unit]
            for name, agent in state.agents.items()
            for unit in map(renames.unit, _owned_units(host, name, agent))
            if owners.get(unit, host) != host
        }
        for host, state in before.items()
    }
    # Only a host that is still there can hand its state over.
    moving = {
        unit
        for host, leaving in departures.items()
        for unit in leaving
        if host in fleet.hosts and host not in placement.abandoned.get(unit, ())
    }
    changes: list[Change] = []
    for host in sorted(before.keys() | after.keys()):
        old, new = before.get(host), after.get(host)
        if old and new:
            changes += _host_changes(host, old.config, new.config)
        else:
            changes.append(Change("host_added" if new else "host_removed", host))
        leaving = departures.get(host, {})
        changes += _moves(host, {u: to for u, to in leaving.items() if u in moving}, placement)
        agents = (old.agents if old else {}, new.agents if new else {})
        changes += _agents_changes(host, *agents, leaving, moving, renames)
    return changes


def _owned_units(host: str, name: str, agent: AgentConfig) -> list[str]:
    return [unit for unit, owner in agent.route(host).units(name).items() if owner == host]


def _moves(host: str, leaving: Mapping[str, str], placement: Placement) -> Iterator[Change]:
    together = defaultdict(list)
    for unit, target in leaving.items():
        together[agent_of(unit), target].append(unit)
    for (agent, target), units in sorted(together.items()):
        if units[0] in placement.shards:
            yield Change("moved", host, agent, (), (f"{len(units)} shards to {target}",))
        else:
            yield Change("moved", host, agent, tuple(units), (f"to {target}",))


def _host_changes(host: str, old: HostConfig, new: HostConfig) -> Iterator[Change]:
    fixed = (
        ("the fleet's name", old.fleet, new.fleet, "its snapshots are bound to it"),
        ("the host's name", old.host, new.host, "its instances are placed under it"),
        ("storage.path", old.storage, new.storage, "the agents' state is there"),
    )
    for what, was, wanted, why in fixed:
        if was != wanted:
            reason = f"{what} cannot change from {was} to {wanted}, as {why}; change it back"
            yield Change("refused", host, reasons=(reason,))
    reasons = []
    if old.firecracker_version != new.firecracker_version:
        reasons.append(f"Firecracker {old.firecracker_version} -> {new.firecracker_version}")
    elif old.artifacts.firecracker != new.artifacts.firecracker:
        reasons.append("another Firecracker archive")
    if old.artifacts.guest != new.artifacts.guest:
        reasons.append("new guest kernel and system drive")
    if old.runtime != new.runtime:
        reasons.append("the scheduler restarts (no VM stops)")
    if (old.reserve_bytes, old.reserve_fraction) != (new.reserve_bytes, new.reserve_fraction):
        reasons.append(f"storage.reserve {_reserve(old)} -> {_reserve(new)}")
    if old.state != new.state:
        reasons.append(f"state {old.state} -> {new.state}")
    if old.kvm != new.kvm:
        reasons.append(f"kvm {str(old.kvm).lower()} -> {str(new.kvm).lower()}")
    sections: tuple[str, ...] = (
        "ingress",
        "metrics",
        "backup",
        "failover",
        "routes",
        "peers",
        "operators",
    )
    sections += ("prices", "tracing")
    reasons += (key for key in sections if getattr(old, key) != getattr(new, key))
    if old.alert_format != new.alert_format:
        reasons.append(f"alerts.format {old.alert_format} -> {new.alert_format}")
    if old.fleet_addresses != new.fleet_addresses:
        reasons.append("the fleet's addresses, which wide egress rules leave out")
    for tenant in sorted(old.tenants.keys() | new.tenants.keys()):
        then, now = (config.tenants.get(tenant, TenantConfig()) for config in (old, new))
        changed = (k for k in TenantConfig.__struct_fields__ if getattr(then, k) != getattr(now, k))
        reasons += (f"{key} of {tenant}" for key in changed)
    if reasons:
        yield Change("host_updated", host, reasons=tuple(reasons))


def _reserve(config: HostConfig) -> str:
    if config.reserve_bytes:
        return format_size(config.reserve_bytes)
    return f"{config.reserve_fraction * 100:g}%"


def differing(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))


def earlier_name(agent: Agent | AgentConfig, before: Container[str]) -> str | None:
    """Return the TENANT/AGENT under which `before` knows an agent."""
    names = (f"{agent.tenant}/{name}" for name in (agent.name, *agent.renamed_from))
    return next((name for name in names if name in before), None)


def _agents_changes(
    host: str,
    before: Mapping[str, AgentConfig],
    after: Mapping[str, AgentConfig],
    leaving: Mapping[str, str],
    moving: Container[str],
    renames: Renames,
) -> Iterator[Change]:
    successors = {}
    for name, new in sorted(after.items()):
        earlier = earlier_name(new, before)
        if earlier is None:
            if fresh := tuple(unit for unit in _owned_units(host, name, new) if unit not in moving):
                yield Change("added", host, name, () if new.per_user else fresh)
        else:
            successors[earlier] = new
            if before[earlier] != new:
                yield from _agent_changes(host, before[earlier], new, moving)
    for name, old in sorted(before.items()):
        successor = successors.get(name)
        keys = successor.keys if successor else ()
        kept = set(_names(name, (alias for key in keys for alias in instance_keys.aliases(key))))
        units = {unit: renames.unit(unit) for unit in _owned_units(host, name, old)}
        staying = [unit for unit, now in units.items() if not (now in leaving and now in moving)]
        lost = () if old.per_user else tuple(u for u in staying if u not in kept)
        loses_users = old.per_user and staying and not (successor and successor.per_user)
        if not (lost or loses_users):
            continue
        elsewhere = sorted({leaving[units[unit]] for unit in lost if units[unit] in leaving})
        reasons = (f"starts blank on {', '.join(elsewhere)}",) if elsewhere else ()
        yield Change("destroyed", host, name, lost, reasons)
        if old.protect or (successor and successor.protect):
            yield Change("refused", host, name, lost, (_PROTECTED,))


def _agent_changes(
    host: str, old: AgentConfig, new: AgentConfig, moving: Container[str]
) -> Iterator[Change]:
    name, declared = f"{new.tenant}/{new.name}", set(new.keys)
    had = {instance_keys.current(key, declared): key for key in old.keys}
    kept = _names(name, (key for key in new.keys if key in had))
    if (old.per_user and any(new.keys)) or (new.per_user and any(old.keys)):
        reason = "`count` and `per_user` would mix numbers with users' keys; use another agent name"
        yield Change("refused", host, name, reasons=(reason,))
    gained = _names(name, (key for key in new.keys if key not in had))
    if added := tuple(unit for unit in gained if unit not in moving):
        yield Change("added", host, name, added)
    if not kept and (old.keys or new.keys):
        return
    same_keys = _names(name, (key for key in new.keys if had.get(key) == key))
    if old.name != new.name and (same_keys or not kept):
        yield Change("renamed", host, name, same_keys, (f"from {old.tenant}/{old.name}",))
    for key, was in had.items():
        if key != was:
            earlier = instance_name(f"{old.tenant}/{old.name}", was)
            yield Change("renamed", host, name, _names(name, [key]), (f"from {earlier}",))
    if new.boot.disk < old.boot.disk:
        reason = f"a disk cannot shrink; keep it at {format_size(old.boot.disk)} or more"
        yield Change("refused", host, name, kept, (reason,))
    if (old.protect or new.protect) and old.per_user and new.per_user:
        expiry = new.per_user.expire_after
        if retention.expires_sooner(old.per_user.expire_after, expiry):
            reason = f"`expire_after: {_idle(expiry)}` would erase idle users, and {_PROTECTED}"
            yield Change("refused", host, name, kept, (reason,))
    if reasons := tuple(_restart_reasons(old, new)):
        keys = [key for key in new.keys if key in had and old.boot_of(had[key]) != new.boot_of(key)]
        kind: Kind = "restarted" if keys or not kept else "updated"
        yield Change(kind, host, name, _names(name, keys) or kept, reasons)
    if reasons := tuple(_update_reasons(old, new)):
        yield Change("updated", host, name, kept, reasons)


def _names(agent: str, keys: Iterable[str]) -> tuple[str, ...]:
    return tuple(instance_name(agent, key) for key in keys)


def _restart_reasons(old: AgentConfig, new: AgentConfig) -> Iterator[str]:
    yield from _boot_reasons(old.boot, new.boot, new)
    yield from _choice_reasons(old, new)
    was, now = old.canary, new.canary
    if was and now is None:
        is_promoted = was.boot == new.boot
        yield "the canary is promoted" if is_promoted else "the canary's members leave it"
    elif now and was != now:
        members = _members(now)
        if was and _members(was) != members:
            members = f"{_members(was)} -> {members}"
        reasons = _boot_reasons(was.boot if was else old.boot, now.boot, new)
        yield f"canary ({members}): {', '.join(reasons) or 'other members'}"


def _choice_reasons(old: AgentConfig, new: AgentConfig) -> Iterator[str]:
    """Name the restarts of instances whose application chose an image or a size."""
    allowed, own = old.on_demand or OnDemand(), set(_boot_reasons(old.boot, new.boot, new))
    choices = {f"image {name}": Choices(image=name) for name in allowed.images}
    choices |= {f"size {name}": Choices(size=name) for name in allowed.sizes}
    for what, chosen in choices.items():
        reasons = list(_boot_reasons(old.boot_with(chosen), new.boot_with(chosen), new))
        if set(reasons) - own:
            yield f"those of the {what}: {', '.join(reasons)}"
    if old.on_demand and not new.on_demand:
        yield "those with an `env` of their own lose it"


def _members(canary: Canary) -> str:
    share = [f"{canary.share * 100:g}%"] if canary.share else []
    return " and ".join(share + [counted(len(canary.keys), "key")] * bool(canary.keys))


def _boot_reasons(old: Boot, new: Boot, agent: AgentConfig) -> Iterator[str]:
    for key in Boot.__struct_fields__:
        was, wanted = getattr(old, key), getattr(new, key)
        if was == wanted:
            continue
        if key in ("memory", "disk"):
            yield f"{key} {format_size(was)} -> {format_size(wanted)}"
        elif key == "port":
            yield f"port {was or 'none'} -> {wanted or 'none'}"
        elif key in ("vcpus", "start"):
            yield f"{key} {was} -> {wanted}"
        elif key == "env":
            yield f"env {' '.join(differing(was, wanted))}"
        elif key == "image" and agent.persist is not None:
            yield f"new image (deletes {retention.deleted_files(agent.persist)})"
        else:
            yield f"new {key}"


def _update_reasons(old: AgentConfig, new: AgentConfig) -> Iterator[str]:
    for key in AgentConfig.__struct_fields__:
        was, wanted = getattr(old, key), getattr(new, key)
        if was == wanted or key in ("name", "keys", "boot", "canary"):
            continue
        if key == "suspend" and _idle_after(was) != _idle_after(wanted):
            yield f"suspend: idle_after {_idle_after(was)} -> {_idle_after(wanted)}"
        elif key in ("protect", "on_incompatible"):
            yield f"{key} {was} -> {wanted}".lower()
        elif key == "per_user" and was and wanted and was.expire_after != wanted.expire_after:
            expiry = " -> ".join(_idle(each.expire_after) for each in (was, wanted))
            yield f"per_user: unused instances are erased after {expiry}"
        elif key == "fixed_port":
            yield "port"
        elif key == "persist":
            yield "persist: " + " -> ".join(map(retention.describe_persist, (was, wanted)))
        elif key == "snapshots":
            yield "snapshots: " + " -> ".join(map(retention.describe_snapshots, (was, wanted)))
        elif key == "egress":
            rules = sorted({*was} ^ {*wanted})
            yield "egress " + " ".join(f"{'+' if rule in wanted else '-'}{rule}" for rule in rules)
        elif key == "group":
            yield from _group_reasons(was, wanted)
        elif key == "secrets":
            yield f"secrets {' '.join(sorted(set(was) ^ set(wanted)))}"
        elif key != "renamed_from" or old.name == new.name:
            yield key


def _group_reasons(old: GroupConfig | None, new: GroupConfig | None) -> Iterator[str]:
    if old is None or new is None:
        yield f"consistency_group {'added' if new else 'removed'}"
        return
    if old.consistency != new.consistency:
        yield f"consistency {old.consistency} -> {new.consistency}"
    for found in pins.differences(pins.declared(old), pins.declared(new)):
        yield f"{found} {_HOLDS}" if found.holds else str(found)
    for name in ("chat", "embedding"):
        if bool(getattr(old, name)) != bool(getattr(new, name)):
            yield f"models: {name} {getattr(new, name) or 'unpinned'}"
    before, after = ({store.name: store for store in group.stores} for group in (old, new))
    for name in before | after:
        if reason := _store_reason(before.get(name), after.get(name)):
            yield f"{name}: {reason}"


def _store_reason(old: StoreConfig | None, new: StoreConfig | None) -> str | None:
    if old is None or new is None or old.type != new.type:
        return f"{old.type if old else 'none'} -> {new.type if new else 'none'}"
    if old.place != new.place:
        return f"{old.place} -> {new.place} {_HOLDS}"
    if old.prompts and new.prompts and not (old.prompts.commit and new.prompts.commit):
        return "another repository or ref, not yet locked" if old != new else None
    keys = [key for key in old.__struct_fields__ if getattr(old, key) != getattr(new, key)]
    return " ".join(key for key in keys if key != "prompts") or None


def _idle_after(policy: SuspendPolicy) -> str:
    return "auto" if "idle" in policy.auto else _idle(policy.idle_after)


def _idle(seconds: float | None) -> str:
    return "never" if seconds is None else format_duration(seconds)
