"""Compares two specs, and reports the changes, the waves and the review rules' findings."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import msgspec

from fleetspec.contract.host import Artifacts
from fleetspec.placement.lock import FILE_NAME, Lock, pinned_inputs
from fleetspec.placement.placer import place
from fleetspec.placement.waves import Wave, waves
from fleetspec.render.desired import DesiredHost, desired_hosts
from fleetspec.review import deploys
from fleetspec.review.changes import Change, compare, differing, earlier_name
from fleetspec.review.flags import Flag, find_flags, paired_agents
from fleetspec.spec import Agent, Fleet, Host, Image, Tenant
from fleetspec.spec.fleet import instance_name
from fleetspec.spec.problems import abridged

_OURS = ("guest", "libraries", "scheduler")  # the inputs that come with fleetspec
_MAX_FILES = 10


@dataclass(frozen=True)
class Revision:
    """A spec, with the lock and artifacts that also decide what its hosts get."""

    fleet: Fleet
    lock: Lock | None
    artifacts: Artifacts
    images: Mapping[str, str]
    pins: Mapping[str, str] = field(default_factory=dict)  # SOURCE@DIGEST, by name in the lock
    # The local files of the images that changed: by image, a description of each path.
    files: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    level: str  # "fail" or "warn"
    rule: str
    flag: str
    subject: str
    detail: str
    message: str


@dataclass(frozen=True)
class Review:
    fleet: str
    changes: list[Change]
    settings: list[str]  # differences that no file on any host shows
    waves: list[Wave]
    findings: list[Finding]
    notes: list[str]
    files: list[str] = field(default_factory=list)  # the files that differ in each image

    @property
    def failed(self) -> bool:
        return any(finding.level == "fail" for finding in self.findings)


def review(old: Revision | None, new: Revision) -> Review:
    """Compare two revisions. `old` is None if the fleet did not exist."""
    before: dict[str, DesiredHost] = {}
    lock, notes = new.lock, []
    if old:
        placement = place(old.fleet, old.lock, may_move=True)
        before = desired_hosts(old.fleet, placement, _as_pinned(old, new), old.images)
        if not old.lock and not new.lock:
            # Applying the old spec would have written this lock.
            lock = Lock(new.fleet.name, {}, placement)
    placement = place(new.fleet, lock, may_move=not new.lock)
    inputs = pinned_inputs(new.artifacts, new.images, new.pins)
    if new.lock != Lock(new.fleet.name, inputs, placement):
        state = "is out of date" if new.lock else "does not exist, so placement is a guess"
        notes.append(f"{FILE_NAME} {state}; run `fleetspec lock` and commit the result")
    if any(host.state == "lost" for host in new.fleet.hosts.values()):
        notes.append("what a lost host had stays down until `fleetspec host recover`")
    after = desired_hosts(new.fleet, placement, new.artifacts, new.images)
    changes = compare(before, after, placement, new.fleet)
    if old:
        changes = _merged([*changes, *_unrendered_changes(old.fleet, new.fleet, before, after)])
    touched = {name for name, host in after.items() if host != before.get(name)}
    touched |= deploys.changed_hosts(old.fleet if old else None, new.fleet)
    flags = find_flags(old.fleet if old else None, new.fleet, changes)
    return Review(
        fleet=new.fleet.name,
        changes=changes,
        settings=[*_settings(old.fleet, new.fleet), *_sources(old, new)] if old else [],
        waves=waves(new.fleet, touched),
        findings=sorted(_findings(new.fleet, flags), key=lambda finding: finding.level),
        notes=notes,
        files=list(_changed_files(old, new)) if old else [],
    )


def _merged(changes: list[Change]) -> list[Change]:
    merged: dict[tuple[object, ...], Change] = {}
    for change in changes:
        key = (change.host, change.agent, change.kind, change.instances)
        earlier = merged[key].reasons if key in merged else ()
        merged[key] = replace(change, reasons=tuple(dict.fromkeys(earlier + change.reasons)))
    return [merged[key] for key in sorted(merged)]


def _as_pinned(old: Revision, new: Revision) -> Artifacts:
    """Return the old artifacts. An upgrade of fleetspec shows only in the two locks' pins."""
    if not old.lock or not new.lock:
        return old.artifacts
    was, now = old.lock.inputs, new.lock.inputs
    pins = {name: was[name] for name in differing(was, now) if name in was and name in _OURS}
    return msgspec.structs.replace(old.artifacts, **pins)


def _findings(fleet: Fleet, flags: list[Flag]) -> Iterator[Finding]:
    for name, rule in fleet.review.items():
        named = (flag for flag in flags if flag.name == rule.flag)
        matched = [flag for flag in named if not rule.tenants or flag.tenant in rule.tenants]
        if rule.level == "off" or (rule.over and _affected(matched) <= rule.over):
            continue
        for flag in matched:
            yield Finding(rule.level, name, flag.name, flag.subject, flag.detail, rule.message)


def _affected(flags: list[Flag]) -> int:
    # One agent may be flagged for several reasons, or on several hosts.
    return sum({(flag.subject, flag.host): flag.instances for flag in flags}.values())


def _unrendered_changes(
    old: Fleet, new: Fleet, before: Mapping[str, DesiredHost], after: Mapping[str, DesiredHost]
) -> Iterator[Change]:
    """Yield the changes to secret references, which no rendered file shows."""
    reasons: dict[str, tuple[str, ...]] = {}
    for was, agent in paired_agents(old, new):
        if was:
            then, now = map(_secrets_of, (was, agent))
            moved = [name for name, source in now.items() if then.get(name, source) != source]
            reasons[agent.id] = tuple(f"source of the secret {name}" for name in moved)
    for name in before.keys() & after.keys():
        host = after[name]
        for agent_id, config in host.agents.items():
            if reasons.get(agent_id) and earlier_name(config, before[name].agents):
                instances = tuple(instance_name(agent_id, key) for key in config.keys)
                yield Change("updated", name, agent_id, instances, reasons[agent_id])
        keys = []
        if old.backup and new.backup and old.backup_keys != new.backup_keys:
            keys.append("source of the backup's keys")
        if old.tracing and new.tracing and old.tracing_secrets != new.tracing_secrets:
            keys.append("source of tracing.headers")
        if old.alert_secrets != new.alert_secrets:
            keys.append("alerts")
        if old.ingress and new.ingress and old.ingress.tls != new.ingress.tls:
            keys.append("source of ingress.tls")
        here, before_here = ({a.tenant for a in h.agents.values()} for h in (host, before[name]))
        for tenant in sorted(here & before_here):
            changed = differing(*(_unrendered(fleet.tenants[tenant]) for fleet in (old, new)))
            keys += (f"{key} of {tenant}" for key in changed)
        if keys:
            yield Change("host_updated", name, reasons=tuple(keys))


def _secrets_of(agent: Agent) -> dict[str, object]:
    credentials = {path.split("/", 3)[3]: ref for path, ref in agent.service_secrets.items()}
    return {**agent.secrets, **agent.group_secrets, **credentials}


def _unrendered(tenant: Tenant) -> dict[str, object]:
    tokens = {name: client.tokens for name, client in tenant.clients.items()}
    return {"key": tenant.keys, "clients": tokens, "approvers' secrets": tenant.approver_secrets}


def _settings(old: Fleet, new: Fleet) -> Iterator[str]:
    kept = [(old.hosts[name], host) for name, host in new.hosts.items() if name in old.hosts]
    for was, now in kept:
        if keys := differing(_access(was), _access(now)):
            yield f"host {now.name}: {', '.join(keys)}"
    for name in sorted(old.tenants.keys() ^ new.tenants.keys()):
        yield f"tenant {name}: {'added' if name in new.tenants else 'removed'}"
    for name, tenant in new.tenants.items():
        if name in old.tenants and tenant.hosts != old.tenants[name].hosts:
            yield f"tenant {name}: the hosts that new instances may go to"
    if old.prices != new.prices or any(was.price_month != now.price_month for was, now in kept):
        yield "prices"
    if old.rollout != new.rollout:
        yield "rollout"
    if tests := differing(old.tests, new.tests):
        yield f"tests: {', '.join(tests)}"
    if rules := differing(old.review, new.review):
        yield f"review: {', '.join(rules)}"


def _sources(old: Revision, new: Revision) -> Iterator[str]:
    for name in differing(old.pins, new.pins):
        if name in old.pins and name in new.pins:
            was, now = (re.sub("@$", " (no pin)", each.pins[name]) for each in (old, new))
            yield f"{name}: {was} -> {now}"
    for name, image in new.fleet.images.items():
        if name in old.fleet.images:
            then, given = (_registry(each) for each in (old.fleet.images[name], image))
            if then and given and (keys := differing(then, given)):
                yield f"image {name}: {', '.join(keys)}"
            if keys := differing(_build_steps(old.fleet.images[name]), _build_steps(image)):
                yield f"image {name}: {', '.join(keys)}"


def _changed_files(old: Revision, new: Revision) -> Iterator[str]:
    for image, now in new.files.items():
        was, paths = old.files[image], defaultdict(list)
        for path in differing(was, now):
            how = "added" if path not in was else "changed" if path in now else "removed"
            paths[how].append(path)
        if parts := [f"{how} {abridged(paths[how], _MAX_FILES)}" for how in sorted(paths)]:
            yield f"{image}: {'; '.join(parts)}"


def _registry(image: Image) -> dict[str, object]:
    if not image.published:
        return {}
    source = image.published[0]
    return {
        "the registry's login": source.login,
        "registry.ca": source.ca and source.ca.name,  # the rest differs between checkouts
        "registry.insecure": source.insecure,
    }


def _build_steps(image: Image) -> dict[str, object]:
    return {
        "build.args": dict(image.build.args) if image.build else {},
        "build.target": image.build and image.build.target,
        "debian.run": image.debian.run if image.debian else (),
        "build_secrets": dict(image.build_secrets),
    }


def _access(host: Host) -> dict[str, object]:
    ssh = {f"ssh.{key}": value for key, value in host.ssh_as_written.items()}
    keys = ("address", "group", "labels", "capacity", "host_key")
    overcommit = {"storage.overcommit": host.storage.overcommit}
    return {key: getattr(host, key) for key in keys} | ssh | overcommit
