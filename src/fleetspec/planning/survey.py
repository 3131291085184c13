"""Plans every selected host from what was observed on all of them."""

import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from fleetspec.placement import ownership
from fleetspec.placement.ownership import HostReport, Ownership
from fleetspec.placement.waves import Wave
from fleetspec.planning import (
    history,
    hostplan,
    inventory,
    lifetimeplan,
    losses,
    moveplan,
    notices,
    planfile,
    store_checks,
    tenant_keys,
)
from fleetspec.planning.credential_checks import CredentialChecks
from fleetspec.planning.hostplan import HostPlan
from fleetspec.planning.hostsurvey import HostSurvey
from fleetspec.planning.intent import Intent, Secrets
from fleetspec.planning.observed import Observed
from fleetspec.planning.release import WantedRelease
from fleetspec.planning.storage_ids import StorageIds
from fleetspec.ssh.connection import Result

Surveyed = TypeVar("Surveyed", bound=HostSurvey)
Run = Callable[..., Result]  # a host's `Connection.run`, for the checks that only read


@dataclass
class Survey(Generic[Surveyed]):
    intent: Intent
    targets: dict[str, Surveyed]  # in rollout order
    secrets: Secrets
    to_apply: bool
    rescued: Collection[str] = ()  # the lost hosts that are being recovered
    refilled: Collection[str] = ()  # the hosts to recover onto, if their storage was replaced
    ownership: Ownership = field(init=False)
    storage_ids: StorageIds = field(init=False)

    def __post_init__(self) -> None:
        self.storage_ids = StorageIds(self.intent)

    def planner(self) -> Callable[[Surveyed, Run], None]:
        """Find from all observations who holds what. Return the function that plans one host."""
        intent, fleet = self.intent, self.intent.fleet
        seen = {name: each.observed for name, each in self.targets.items() if not each.error}
        heard = {n: _witness(has, self.storage_ids.lacking(n, has)) for n, has in seen.items()}
        placement = intent.lock.placement
        self.ownership = ownership.find(fleet, placement, heard, recovering=bool(self.rescued))
        desired = intent.desired_under(self.ownership)
        self.secrets = intent.secrets(required=self.to_apply, desired=desired, known=self.secrets)
        # The host that had a weak key may be the very one that a recovery replaces.
        judged = {} if self.rescued or self.refilled else self.secrets
        credentials = CredentialChecks(fleet, judged, list(seen.values()))

        def plan(target: Surveyed, run: Run) -> None:
            target.desired = desired[target.name]
            target.plan = self._plan_alone(target)
            target.plan = moveplan.add(target, self.ownership, heard=heard, rescued=self.rescued)
            if target.plan.before:  # Otherwise the machine is unfit, or is not this host.
                recover = target.name in self.refilled
                self.storage_ids.add_to_plan(target, self.ownership, heard, recover=recover)
                noted = notices.add(target.plan, target.desired, target.observed)
                target.plan = noted.amended(refusals=credentials.refusals(target.desired.secrets))
                target.plan = self._with_stored_state(target, run)
                target.plan = store_checks.add(target.plan, desired, self.secrets, run)

        return plan

    def waves(self) -> list[Wave]:
        busy = [name for name, each in self.targets.items() if each.plan.state != "unchanged"]
        return self.intent.waves(busy)

    def document(self) -> planfile.Plan:
        return planfile.Plan(
            kind="fleetspec-plan",
            format=planfile.FORMAT,
            fleet=self.intent.fleet.name,
            spec=self.intent.digest,
            groups=self.intent.groups,
            limit=self.intent.limit,
            waves=tuple(wave.hosts for wave in self.waves() if wave.number),
            hosts={name: target.plan for name, target in self.targets.items()},
        )

    def _plan_alone(self, target: Surveyed) -> HostPlan:
        desired, observed, fleet = target.desired, target.observed, self.intent.fleet
        found = {path: self.secrets[reference] for path, reference in desired.secrets.items()}
        target.release = WantedRelease.make(
            desired.config,
            {path: (file.content, file.mode) for path, file in desired.files.items()},
            {path: value if isinstance(value, bytes) else None for path, value in found.items()},
            observed.digest_key or secrets.token_hex(32).encode(),
            observed.listing,
        )
        ours, theirs = self.intent.commit, observed.applied.commit if observed.applied else None
        return hostplan.make(
            target.host,
            desired,
            target.release,
            observed,
            unresolved={p: str(why) for p, why in found.items() if not isinstance(why, bytes)},
            commit=ours,
            rolls_back=bool(ours and theirs and history.is_older(fleet.directory, ours, theirs)),
            fleet=fleet,
            ownership=self.ownership,
        )

    def _with_stored_state(self, target: Surveyed, run: Run) -> HostPlan:
        """Add what the release would do to the instances and checkpoints that stay on the host."""
        plan, observed, agents = target.plan, target.observed, list(target.desired.agents.values())
        shortened = lifetimeplan.shortenings(agents, observed)
        stored = []
        if observed.storage.has_instances and (plan.switch or plan.unconfirmed or shortened):
            stored = inventory.read(target, (n for each in shortened for n in each.names), run)
            stale = self.ownership.stale.get(target.name, {})
            stored = losses.without(stored, observed.agents, stale)
            doomed = {instance.name for instance in losses.doomed(stored, agents)}
            stored = [instance for instance in stored if instance.name not in doomed]
        plan = lifetimeplan.add(plan, shortened, stored, target.host_time())
        return plan.amended(refusals=tenant_keys.refusals(stored, target.desired, self.secrets))


def _witness(observed: Observed, lacks: frozenset[str]) -> HostReport:
    agents = {f"{agent.tenant}/{agent.name}": agent for agent in observed.agents}
    routes, health = observed.config.routes if observed.config else {}, observed.health
    if health is None:
        return HostReport(agents, routes, lacks=lacks)
    return HostReport(agents, routes, health.handovers, health.standing, lacks)
