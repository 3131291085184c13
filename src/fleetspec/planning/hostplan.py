"""One host's plan: a pure function of what is wanted and what was observed."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Literal

import msgspec

from fleetspec.contract import layout, transit
from fleetspec.contract.control import InstanceInfo
from fleetspec.contract.host import Commit, HostConfig
from fleetspec.contract.lifetimes import Lifetime
from fleetspec.contract.record import Record
from fleetspec.errors import FleetspecError
from fleetspec.images import fallback
from fleetspec.placement.ownership import Ownership
from fleetspec.planning import losses, preflight
from fleetspec.planning.history import holder_name
from fleetspec.planning.observed import Observed
from fleetspec.planning.release import (
    DIGEST_KEY,
    MANIFEST,
    WantedRelease,
    differences,
    full_listing,
    is_secret,
)
from fleetspec.render.desired import DesiredHost, HostState
from fleetspec.review.changes import Change, compare
from fleetspec.spec import Fleet, Host
from fleetspec.ssh.errors import HostError, UnreachableError

UNIT_DIRECTORY = "/etc/systemd/system"
# The scheduler is left out: it is started by loading the release.
KEPT_RUNNING = (layout.VMS_UNIT, layout.SOCKET_UNIT)


class HostPlan(Record, frozen=True, kw_only=True):
    host: str
    group: str
    state: Literal["unchanged", "changes", "refused", "failed", "unreachable"]
    errors: tuple[str, ...] = ()  # this host fails, which counts against max_failures
    refusals: tuple[str, ...] = ()  # no host changes
    warnings: tuple[str, ...] = ()
    before: str = ""  # Observed.fingerprint
    first: bool = False
    rolls_back_from: str | None = None

    # What the changes mean for the agents.
    drift: tuple[str, ...] = ()
    changes: tuple[str, ...] = ()
    restarts: dict[str, str] = msgspec.field(default_factory=dict)  # TENANT/AGENT to why
    destroys: tuple[str, ...] = ()
    expires: tuple[str, ...] = ()  # the instances that a shorter `expire_after` erases
    prunes: dict[str, int] = msgspec.field(default_factory=dict)  # checkpoints, by instance
    moves: tuple[str, ...] = ()  # changes of owner
    recovers: tuple[str, ...] = ()  # the units that come from the bucket onto its new storage
    fell_back: dict[str, int] = msgspec.field(default_factory=dict)  # instances, by TENANT/AGENT
    narrowed_egress: tuple[str, ...] = ()
    # Each secret's path in the release, to "added", "changed" or "removed".
    secrets: dict[str, str] = msgspec.field(default_factory=dict)
    secrets_not_compared: tuple[str, ...] = ()
    sleepers_on_older_firecracker: int = 0

    # The fleet's own deploys.
    deploys: tuple[str, ...] = ()  # their pending operations
    deploys_changed: bool = False
    awaits_deploys: bool = False  # The rest is planned only once those of `before` have run.

    # What fleetspec's deploys do, in order.
    packages: tuple[str, ...] = ()
    directories: dict[str, str] = msgspec.field(default_factory=dict)  # to the mode
    marks_storage: bool = False  # with a new id
    # By TENANT/AGENT, what the host goes on respecting until the soak has passed.
    earlier_lifetimes: dict[str, tuple[Lifetime, ...]] = msgspec.field(default_factory=dict)
    artifacts: tuple[str, ...] = ()  # all that the release needs
    pushes: tuple[str, ...] = ()
    links: dict[str, str] = msgspec.field(default_factory=dict)
    switch: bool = False
    paths: int = 0  # that the switch changes
    start: tuple[str, ...] = ()
    scheduler: Literal["reload", "restart"] | None = None
    unconfirmed: bool = False

    @property
    def has_changes(self) -> bool:
        return self.state == "changes"

    @property
    def losses(self) -> tuple[str, ...]:
        """The instances that lose something for good, which needs `--allow-destroy`."""
        return (*self.destroys, *self.expires, *self.prunes)

    def amended(
        self,
        *,
        pending: bool = False,
        refusals: Iterable[str] = (),
        warnings: Iterable[str] = (),
        **fields: object,
    ) -> "HostPlan":
        """Add the findings of one check. `pending` means that it found work to do."""
        refused, warned = (*self.refusals, *refusals), (*self.warnings, *warnings)
        state = "refused" if refused else "changes" if pending else self.state
        return msgspec.structs.replace(
            self, state=state, refusals=refused, warnings=warned, **fields
        )

    @property
    def effects(self) -> set[str]:
        """The effects that a saved plan must have shown to its reviewer."""
        return {
            *(f"drift: {what}" for what in self.drift),
            *(f"restart {agent}" for agent in self.restarts),
            *(f"secret {path}" for path in self.secrets),
        }


def failed(host: Host, error: FleetspecError) -> HostPlan:
    return HostPlan(
        host=host.name,
        group=host.group,
        state="unreachable" if isinstance(error, UnreachableError) else "failed",
        errors=(error.problem if isinstance(error, HostError) else str(error),),
    )


def artifacts(desired: DesiredHost, python: str) -> tuple[str, ...]:
    shared = desired.config.artifacts
    by_python = filter(None, (shared.libraries, shared.stores, shared.bucket))
    return (*(layout.libraries_artifact(name, python) for name in by_python), *desired.artifacts)


def possible_artifacts(hosts: Iterable[DesiredHost]) -> list[str]:
    """Name what these hosts may need, whichever of the supported systems they run."""
    pythons = preflight.PYTHONS.values()
    return sorted({name for host in hosts for each in pythons for name in artifacts(host, each)})


def unit_links() -> dict[str, str]:
    links = {
        f"{UNIT_DIRECTORY}/{unit}": f"{layout.CURRENT}/systemd/{unit}" for unit in layout.UNITS
    }
    for unit in layout.ENABLED_UNITS:
        wanted_by = "sockets.target" if unit.endswith(".socket") else "multi-user.target"
        links[f"{UNIT_DIRECTORY}/{wanted_by}.wants/{unit}"] = f"{UNIT_DIRECTORY}/{unit}"
    return links


def make(
    host: Host,
    desired: DesiredHost,
    release: WantedRelease,
    observed: Observed,
    *,
    unresolved: Mapping[str, str],
    commit: Commit | None,
    rolls_back: bool,
    fleet: Fleet,
    ownership: Ownership,
) -> HostPlan:
    python = preflight.PYTHONS.get(observed.machine.system)
    needed = artifacts(desired, python) if python else ()
    pushes = tuple(name for name in needed if not observed.artifacts.get(name))
    errors = preflight.problems(observed.machine, desired.config, pushes_artifacts=bool(pushes))
    if not observed.machine.lab and fallback.is_named_by(fleet.firecracker):
        errors = chain(errors, [fallback.REFUSAL])
    plan = HostPlan(host=host.name, group=host.group, state="failed", errors=tuple(errors))
    if plan.errors:
        return plan

    instances = observed.instances
    if instances is None:
        instances = losses.presumed(host.name, observed.agents)
    if mismatches := tuple(_mismatches(desired, observed, instances)):
        return plan.amended(refusals=mismatches)

    files = differences(observed.listing, release.listing)
    manifest = observed.manifest
    edits = differences(full_listing(manifest), observed.listing) if manifest else {}
    was = _applied(desired, release, observed, edits)
    changes = compare({host.name: was}, {host.name: desired}, ownership.held, fleet)
    instances = losses.without(instances, observed.agents, ownership.stale.get(host.name, {}))
    doomed = losses.doomed(instances, list(desired.agents.values()))
    destroys = tuple(instance.name for instance in doomed)
    plan = msgspec.structs.replace(
        plan,
        state="unchanged",
        refusals=tuple(_refusals(changes, doomed)),
        warnings=tuple(_warnings(desired, observed, unresolved, commit)),
        before=observed.fingerprint,
        first=not observed.release,
        rolls_back_from=str(observed.applied.commit) if rolls_back and observed.applied else None,
        changes=tuple(_harmless(changes, set(destroys))),
        restarts={c.agent: ", ".join(c.reasons) for c in changes if c.kind == "restarted"},
        destroys=destroys,
        secrets={
            path: how if how in ("added", "removed") else "changed"
            for path, how in files.items()
            if is_secret(path)
            and path != DIGEST_KEY
            and (release.listing.get(path) or observed.listing[path]).startswith("f")
        },
        secrets_not_compared=tuple(unresolved),
        sleepers_on_older_firecracker=sum(
            instance.state == "asleep"
            and instance.firecracker not in (None, desired.config.artifacts.firecracker)
            for instance in {*instances} - {*doomed}
        ),
        packages=tuple(name for name in layout.PACKAGES if name not in observed.packages),
        directories=_directories(host.storage.path, observed),
        artifacts=needed,
        pushes=pushes,
        links={link: to for link, to in unit_links().items() if observed.links.get(link) != to},
        switch=bool(files) or observed.release == layout.CURRENT,
        paths=len(files),
        start=tuple(unit for unit in KEPT_RUNNING if unit not in observed.active_units),
        unconfirmed=bool(observed.release) and not observed.confirmed,
    )
    scheduler = _scheduler(plan, desired, release, observed, edits)
    drift = tuple(_drift(plan, observed, edits)) if observed.release else ()
    work = plan.packages, plan.directories, pushes, plan.links, plan.start, scheduler, destroys
    return plan.amended(pending=any(work), scheduler=scheduler, drift=drift)


def _mismatches(
    desired: DesiredHost, observed: Observed, instances: list[InstanceInfo]
) -> Iterator[str]:
    if observed.from_newer_version:
        yield "a newer fleetspec provisioned it; upgrade this one"
    for user in losses.mistaken_users(instances, observed.agents, desired.agents.values()):
        yield (
            f"{user.name}: this user's state would become that of the agent's only instance; "
            "erase it first with `fleetspec agent erase`, or use another agent name"
        )
    if observed.config and observed.config.backup:
        yield from _bucket_changes(observed.config, desired.config, instances)
    has, wanted = observed.manifest or observed.config, desired.config
    if has is None:
        return
    if (has.fleet, has.host) != (wanted.fleet, wanted.host):
        yield (
            f"this machine is the host {has.host!r} of the fleet {has.fleet!r}; check the address "
            "and both names, or reinstall it to use it anew"
        )
    elif has.storage != wanted.storage and any(each.state != "new" for each in instances):
        yield (
            f"its agents' state is in {has.storage}, so `storage.path` cannot become "
            f"{wanted.storage}; change it back, and mount another volume there if you need one"
        )


def _bucket_changes(old: HostConfig, new: HostConfig, held: list[InstanceInfo]) -> Iterator[str]:
    was, now = (each.backup and (each.backup.url, each.backup.endpoint) for each in (old, new))
    if old.failover and was != now:
        yield (
            "its peers would take over while it uses another bucket than theirs; "
            "first apply without `failover`, and then change `backup`"
        )
    if now is None and (cold := sum(instance.cold for instance in held)):
        yield transit.cold_instances_remain(cold)


def _applied(
    desired: DesiredHost, release: WantedRelease, observed: Observed, edits: Mapping[str, str]
) -> HostState:
    """Return the state last applied. Edits by hand are left out: undoing one changes no agent."""

    def only_edited(path: str) -> bool:
        applied = observed.manifest.files if observed.manifest else {}
        return path in edits and applied.get(path) == release.listing[path]

    wanted = desired.config
    agents = {f"{agent.tenant}/{agent.name}": agent for agent in observed.agents}
    for name, agent in desired.agents.items():
        if only_edited(f"{layout.agent_dir(agent.tenant, agent.name)}/{layout.AGENT_FILE}"):
            agents[name] = agent
    config = wanted
    if observed.config and not only_edited(layout.HOST_FILE):
        # _mismatches has judged the names and the path; the plan has a line for the scheduler.
        settled = {key: getattr(wanted, key) for key in ("fleet", "host", "storage", "runtime")}
        config = msgspec.structs.replace(observed.config, **settled)
    return HostState(config, agents)


def _harmless(changes: list[Change], destroys: set[str]) -> Iterator[str]:
    for change in changes:
        if change.kind == "destroyed":
            if blank := tuple(name for name in change.instances if name not in destroys):
                line = str(replace(change, instances=blank, reasons=("never started",)))
                yield line.replace("destroyed", "removed", 1)
        elif change.kind not in ("restarted", "refused", "moved"):
            yield str(change)


def _refusals(changes: list[Change], doomed: list[InstanceInfo]) -> Iterator[str]:
    refused = [change for change in changes if change.kind == "refused"]
    yield from (str(change).removeprefix("refused ") for change in refused)
    named = {change.agent for change in refused}
    for instance in doomed:
        if instance.quarantined:
            yield (
                f"{instance.name}: it is quarantined, so no apply destroys it; "
                "end that first with `fleetspec agent quarantine --release`"
            )
        if instance.protected and f"{instance.tenant}/{instance.agent}" not in named:
            yield (
                f"{instance.name}: it is protected, so no apply destroys it; "
                "declare its agent with `protect: false` and apply that first"
            )


def _warnings(
    desired: DesiredHost, observed: Observed, unresolved: Mapping[str, str], commit: Commit | None
) -> Iterator[str]:
    yield from preflight.warnings(observed.machine, desired.config)
    if not desired.config.kvm:
        yield "kvm is false, so the KVM check and the probe VM are skipped, and no agent can run"
    yield from (f"not compared: {why}" for why in dict.fromkeys(unresolved.values()))
    for path in observed.drop_ins:
        yield f"{path} overrides a unit and is left in place; remove it if it is not meant"
    if observed.locked_by and observed.locked_by.partition(" since ")[0] != holder_name():
        yield f"an apply is under way, by {observed.locked_by}"
    if observed.release and observed.instances is None:
        yield "the scheduler did not list its instances, so each is taken to hold state"
    if commit is None and observed.applied and observed.applied.commit:
        yield "this fleet is not in git, so it cannot be compared with the applied commit"


def _directories(storage: str, observed: Observed) -> dict[str, str]:
    modes = {
        layout.CONFIG_ROOT: "755",
        layout.RELEASES: "755",
        storage: "700",
        layout.artifacts_dir(storage): "755",
    }
    return {p: mode for p, mode in modes.items() if observed.directories.get(p) != f"{mode} 0:0"}


def _scheduler(
    plan: HostPlan,
    desired: DesiredHost,
    release: WantedRelease,
    observed: Observed,
    edits: Mapping[str, str],
) -> Literal["reload", "restart"] | None:
    """Decide from what the scheduler reports having loaded, not from what this run writes."""
    health, shared = observed.health, desired.config.artifacts
    # The scheduler reports its configured runtime, which does not reveal edits made by hand.
    may_run_edited_code = (
        any(path.startswith(("bin/", "systemd/")) for path in edits)
        or any(name.startswith((shared.scheduler, shared.libraries)) for name in plan.pushes)
        or f"{UNIT_DIRECTORY}/{layout.SCHEDULER_UNIT}" in plan.links
    )
    if health is None or health.runtime != desired.config.runtime or may_run_edited_code:
        return "restart"
    if plan.switch or plan.unconfirmed or health.digest != release.digest:
        return "reload"
    return "reload" if layout.INGRESS_UNIT in _stopped_units(observed) else None


def _stopped_units(observed: Observed) -> list[str]:
    """The ingress is missing only where the host's release has both its unit and a use for it."""
    has_unit = f"systemd/{layout.INGRESS_UNIT}" in observed.listing
    is_used = has_unit and observed.config and observed.config.ingress
    wanted = layout.UNITS if is_used else layout.ENABLED_UNITS
    return [unit for unit in wanted if unit not in observed.active_units]


def _drift(plan: HostPlan, observed: Observed, edits: Mapping[str, str]) -> Iterator[str]:
    if observed.manifest is None:
        yield f"{MANIFEST} is missing or damaged"
    if observed.release == layout.CURRENT:
        yield f"{layout.CURRENT} is not a link"
    for path, how in edits.items():
        if edits.get(path.rpartition("/")[0]) != how or how not in ("added", "removed"):
            yield f"{path or '.'} {how} by hand"
    yield from (f"{name} is damaged" for name in plan.pushes if name in observed.artifacts)
    if plan.unconfirmed:
        return  # An interrupted apply may have caused the other differences.
    if not plan.switch:
        yield from (f"{name} is missing" for name in plan.pushes if name not in observed.artifacts)
    yield from (f"the package {name} is missing" for name in plan.packages)
    for path in sorted(plan.directories.keys() & observed.directories.keys()):
        yield f"{path} has another mode or owner"
    for link in plan.links:
        if f"systemd/{(unit := link.rpartition('/')[2])}" in observed.listing:
            yield f"{unit} is disabled" if ".wants/" in link else f"{link} is not our link"
    yield from (f"{unit} is stopped" for unit in _stopped_units(observed))
