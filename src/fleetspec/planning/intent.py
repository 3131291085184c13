"""What the spec asks for, worked out before any host is asked anything."""

import functools
import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fleetspec import images
from fleetspec.contract.host import Commit
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.images import bundle, promoted
from fleetspec.images.supply import Supply
from fleetspec.placement import lockfile
from fleetspec.placement.lock import Lock
from fleetspec.placement.ownership import Move, Ownership
from fleetspec.placement.selection import select
from fleetspec.placement.waves import Wave, waves
from fleetspec.planning import history
from fleetspec.render.desired import DesiredHost, desired_hosts
from fleetspec.review import explanations
from fleetspec.spec import Fleet, SecretRef
from fleetspec.spec.problems import suggest
from fleetspec.spec.secrets import SecretError, resolve

# Each secret's value, or the error that reading it gave.
Secrets = Mapping[SecretRef, bytes | SecretError]
DesiredHosts = Mapping[str, DesiredHost]


@dataclass(frozen=True)
class Intent:
    fleet: Fleet
    groups: tuple[str, ...]  # those selected; empty for all
    found_lock: Lock | None
    lock: Lock
    desired: DesiredHosts
    commit: Commit | None
    locked: bool
    render: Callable[..., dict[str, DesiredHost]]
    limit: tuple[str, ...] = ()  # patterns of hosts and groups, which narrow `groups`
    prebuilt: Path | None = None  # a folder of artifacts, to use in place of building them

    @classmethod
    def of(
        cls, fleet: Fleet, groups: Sequence[str], limit: Sequence[str] = (), *, locked: bool = False
    ) -> "Intent":
        """Unless `locked`, this looks up the pins that the lock lacks."""
        known = {host.group for host in fleet.hosts.values()}
        for group in groups:
            if group not in known:
                raise UsageError(f"--group {group!r} matches no host; {suggest(group, known)}")
        if limit and not any(
            fleet.hosts[name].group in (groups or known)
            for name in select(fleet.living_hosts, limit)
        ):
            raise UsageError("no host matches both --group and --limit; give one of them")
        explanations.require_passing_tests(fleet)
        found = lockfile.read_lock(fleet)
        settle = images.pins.held if locked else images.pins.resolve
        pins = settle(fleet, found.inputs if found else {})
        _require_promotions(fleet, pins)
        artifacts, image_names = images.artifact_names(fleet, pins)
        lock = lockfile.next_lock(fleet, found, artifacts, image_names, pins)
        if locked:
            lockfile.require_current(fleet, found, lock)
        render = functools.partial(desired_hosts, fleet, artifacts=artifacts, images=image_names)
        desired, commit = render(lock.placement), history.commit_of(fleet.directory)
        return cls(fleet, tuple(groups), found, lock, desired, commit, locked, render, tuple(limit))

    @property
    def supply(self) -> Supply:
        inherited = os.environ.get(bundle.VARIABLE)
        folder = self.prebuilt or (Path(inherited) if inherited else None)
        return Supply(self.fleet, self.lock.inputs, folder)

    def desired_under(self, ownership: Ownership) -> DesiredHosts:
        """Until a move is made, its source stays the owner, and its target is only made ready."""
        if not ownership.moves:
            return self.desired
        placement = self.lock.placement
        coming = placement.with_owners({move.unit: move.target for move in ownership.moves})
        return self.render(ownership.held, coming=coming)

    @property
    def host_names(self) -> list[str]:
        """The selected hosts' names, in the order of the rollout."""
        chosen = (wave for wave in waves(self.fleet) if wave.group in (self.groups or [wave.group]))
        names = [name for wave in chosen for name in wave.hosts]
        if not self.limit:
            return names
        selected = select(self.fleet.living_hosts, self.limit)
        return [name for name in names if name in selected]

    def waves(self, busy: Collection[str]) -> list[Wave]:
        """Each group starts with a wave numbered 0: its hosts that need no change."""
        numbered, result = waves(self.fleet, only=busy), []
        idle = [name for name in self.host_names if name not in busy]
        for stage in self.fleet.rollout:
            hosts = tuple(name for name in idle if self.fleet.hosts[name].group == stage.group)
            result.append(Wave(0, stage.group, hosts, stage.soak, stage.max_failures))
            result += [wave for wave in numbered if wave.group == stage.group]
        return result

    @property
    def digest(self) -> str:
        """The digest ignores comments and local paths, so a plan can move between machines."""
        total = hashlib.sha256(repr(waves(self.fleet)).encode())
        for name, desired in self.desired.items():
            host = self.fleet.hosts[name]
            references = sorted((path, str(ref)) for path, ref in desired.secrets.items())
            total.update(repr((name, host.address, host.ssh.port, references)).encode())
            total.update(host.deploys.digest.encode())
            for path, file in sorted(desired.files.items()):
                total.update(f"{path} {file.mode} {len(file.content)}\n".encode() + file.content)
        return total.hexdigest()[:32]

    def secrets(
        self, *, required: bool, desired: DesiredHosts | None = None, known: Secrets | None = None
    ) -> Secrets:
        """Read the selected hosts' secrets, each once."""
        found = dict(known or {})
        for name in self.host_names:
            released, deploys = (desired or self.desired)[name], self.fleet.hosts[name].deploys
            # A host gets only digests of these, but the tokens themselves are checked for strength.
            tokens = (
                t for each in released.config.operators for t in self.fleet.operators[each].tokens
            )
            for reference in (*released.secrets.values(), *deploys.secrets.values(), *tokens):
                if reference not in found:
                    try:
                        found[reference] = resolve(reference)
                    except SecretError as error:
                        found[reference] = error
        missing = [str(why) for why in found.values() if isinstance(why, SecretError)]
        if required and missing:
            raise FleetspecError("\n".join([*dict.fromkeys(missing), "Nothing was changed."]))
        return found

    def save_placement(self, moves: Iterable[Move] = ()) -> None:
        """Write fleet.lock, adding the origins of moves that were made by editing it."""
        origins = dict(self.lock.placement.origins)
        for move in () if self.locked else moves:
            if move.source not in (known := origins.get(move.unit, ())) and not move.ceded:
                origins[move.unit] = (move.source, *known)
        lock = replace(self.lock, placement=replace(self.lock.placement, origins=origins))
        if lock != self.found_lock:
            lockfile.write_lock(self.fleet, lock)


def _require_promotions(fleet: Fleet, pins: Mapping[str, str]) -> None:
    for name in sorted(fleet.images_in_use) if fleet.promote_from else ():
        if not promoted.digest(name, pins):
            raise UsageError(
                f"{fleet.position('promote_from')}: the image {name} has not been promoted; "
                "run `fleetspec promote`"
            )
