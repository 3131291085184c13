"""Tells a host's own storage from a replaced or emptied one, by an id that fleet.lock records."""

import functools
import secrets
from collections.abc import Collection, Iterable, Iterator

from fleetspec.contract.names import agent_of
from fleetspec.contract.wording import counted
from fleetspec.errors import UsageError
from fleetspec.placement import lockfile
from fleetspec.placement.lock import FILE_NAME, FORGOTTEN
from fleetspec.placement.ownership import Ownership
from fleetspec.planning.hostsurvey import HostSurvey
from fleetspec.planning.intent import Intent
from fleetspec.planning.observed import Observed
from fleetspec.spec.problems import abridged


class StorageIds:
    """The ids in the lock, as one run changes them."""

    def __init__(self, intent: Intent) -> None:
        self._intent = intent
        self._recorded = dict(intent.lock.storage)

    def lacking(self, host: str, observed: Observed) -> frozenset[str]:
        """Return the units whose state should be in the host's storage, and is not."""
        if self._recorded.get(host) == FORGOTTEN:
            return frozenset()
        if unrecovered := observed.storage.unrecovered:
            return unrecovered
        if not self._is_replaced(host, observed):
            return frozenset()
        units = {
            unit
            for agent in observed.agents
            for unit, owner in agent.route(host).units(f"{agent.tenant}/{agent.name}").items()
            if owner == host
        }
        if lock := self._intent.found_lock:
            placed, origins = lock.placement.units, lock.placement.origins
            units.update(unit for unit in placed if host in (placed[unit], *origins.get(unit, ())))
        return frozenset(units)

    def add_to_plan(
        self, target: HostSurvey, found: Ownership, heard: Collection[str], *, recover: bool
    ) -> None:
        """With `recover`, what the host lacks comes from the bucket. Otherwise it is refused."""
        storage, missing = target.observed.storage, found.missing.get(target.name, ())
        unheard = [host.name for host in target.intent.fleet.living_hosts if host.name not in heard]
        refusals, warnings = [], []
        if missing and storage.has_instances and not storage.unrecovered:
            refusals.append(self._other_storage(target))
        elif missing and not recover:
            refusals.append(_no_state(target, missing, alone=len(found.missing) == 1))
        if missing and unheard and (recover or refusals):
            refusals.append(f"{unheard[0]} may have some of that state; reach it in the same run")
        if not missing and (line := self._unrecorded_line(target)):
            warnings.append(f"{FILE_NAME} lacks `{line}`; `apply` adds it, and you commit it")
        target.storage_id = storage.id or secrets.token_hex(8)
        record = functools.partial(self.record, target.name, target.storage_id)
        target.record_storage_id = None if storage.id == self._recorded.get(target.name) else record
        recovers = () if refusals else missing
        # A scheduler reads which units it must not serve only when it starts.
        restarts = recovers and not storage.unrecovered
        target.plan = target.plan.amended(
            pending=bool(missing) or not storage.id,
            refusals=refusals,
            warnings=warnings,
            marks_storage=not storage.id,
            recovers=recovers,
            scheduler="restart" if restarts else target.plan.scheduler,
        )

    def require_recorded(self, targets: Iterable[HostSurvey]) -> None:
        """Under `--locked`, refuse a lock that lacks an id that an earlier apply made."""
        lines = list(filter(None, map(self._unrecorded_line, _accepted(targets))))
        if lines and self._intent.locked:
            raise UsageError(self._lacks(lines))

    def before_rollout(self, targets: Iterable[HostSurvey]) -> None:
        """Record the ids of hosts that need no change. The deploys record the others'."""
        for target in _accepted(targets):
            if not target.plan.has_changes:
                self.record(target.name, target.observed.storage.id)
            elif self._recorded.get(target.name) not in (None, target.observed.storage.id):
                # An interrupted apply must not leave new placements beside the old id.
                self.record(target.name, FORGOTTEN)

    def record(self, host: str, storage_id: str) -> None:
        if self._recorded.get(host) != storage_id:
            self._recorded[host] = storage_id
            if not self._intent.locked:
                lockfile.record_storage(self._intent.fleet, host, storage_id)

    def after_rollout(self) -> Iterator[str]:
        """Say what the operator must do to keep the ids that this run recorded."""
        before = self._intent.lock.storage
        lines = [
            f"storage {host} {storage_id}"
            for host, storage_id in sorted(self._recorded.items())
            if storage_id not in (before.get(host), FORGOTTEN)
        ]
        if lines and self._intent.locked:
            yield f"warning: {self._lacks(lines)}"
        elif lines:
            yield f"{FILE_NAME} has {counted(len(lines), 'new storage id')}; commit it."

    def _is_replaced(self, host: str, observed: Observed) -> bool:
        applied = observed.manifest or observed.config
        has_new_path = applied and applied.storage != self._intent.fleet.hosts[host].storage.path
        if has_new_path and observed.instances is not None:
            return False  # The plan refuses a new path if the scheduler lists any state.
        if recorded := self._recorded.get(host):
            return observed.storage.id != recorded
        # Without a record, a release that has served shows that there was other storage.
        return observed.confirmed and not (observed.storage.id or observed.storage.has_served)

    def _unrecorded_line(self, target: HostSurvey) -> str | None:
        found = target.observed.storage.id
        if found and target.observed.confirmed and found != self._recorded.get(target.name):
            return f"storage {target.name} {found}"
        return None

    def _lacks(self, lines: list[str]) -> str:
        return (
            f"{lockfile.lock_path(self._intent.fleet)}: lacks storage ids, and --locked forbids "
            "writing it; apply once without --locked, or add these lines in place of those hosts' "
            "own, and commit the result:\n" + "\n".join(lines)
        )

    def _other_storage(self, target: HostSurvey) -> str:
        name, found = target.name, target.observed.storage.id
        edit = f"change its line to `storage {name} {found or FORGOTTEN}`"
        return (
            f"{target.host.storage.path} has instances, but is not the storage that {FILE_NAME} "
            f"records ({self._recorded.get(name)}). Check the address and the mounted volume, and "
            f"pull the newest {FILE_NAME}. If this storage is the right one, {edit}"
        )


def _accepted(targets: Iterable[HostSurvey]) -> list[HostSurvey]:
    """Return the hosts whose storage the apply takes as it is."""
    plans = ((target, target.plan) for target in targets)
    return [
        each for each, plan in plans if not (plan.errors or plan.recovers or plan.awaits_deploys)
    ]


def _no_state(target: HostSurvey, missing: tuple[str, ...], *, alone: bool) -> str:
    agents = sorted(set(map(agent_of, missing)))
    command = f"fleetspec host recover {target.name}" if alone else "fleetspec host recover"
    recovery = f"bring the state back from the bucket with `{command}`, "
    return (
        f"its storage was replaced or emptied, so {abridged(agents, 3)} would start blank; "
        f"mount the original volume at {target.host.storage.path}, "
        f"{recovery if target.intent.fleet.backup else ''}"
        f"or give the state up with `fleetspec lock --forget {target.name}`"
    )
