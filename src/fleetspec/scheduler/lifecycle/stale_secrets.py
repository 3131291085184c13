"""Finds the secrets that changed under an agent's process, which must then restart.

A supervisor compares them itself, since it knows what the process started with, also after a
restore or a fork. For a supervisor of revision 0, the instance's row holds digests instead.
"""

from __future__ import annotations

import contextlib
import hmac
import itertools
import logging
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fleetspec.contract import guest, layout
from fleetspec.contract.groups import DATABASES
from fleetspec.scheduler.lifecycle import old_supervisors, states
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.snapshots.keys import derive
from fleetspec.scheduler.stores import locations
from fleetspec.scheduler.system.errors import OperationError, describe, harmless, logged

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

log = logging.getLogger(__name__)

_STORES = "the password of its stores"
_BATCH = 200
_MOST_NAMES = 20


async def find(
    manager: InstanceManager, instance: LockedInstance, vm: RunningVm, thawed: guest.Released
) -> str | None:
    """Name the secrets whose old values the agent's process holds and cannot read again."""
    agent, names = instance.agent, list(thawed.stale)
    if not thawed.revision:
        names = await _changed(manager, instance)
        if names and await _has_after_restore(instance, vm):
            await instance.commit_or_retry(secret_digests=_digests(instance, agent.secrets))
            return None
    if not names:
        return None
    # The guest chose these words, so only names that the host knows are repeated.
    stores = locations.stores(agent, instance.row)
    urls = {f"FLEETSPEC_{store.name.upper()}_URL" for store in stores}
    known = [name for name in names if name in {*agent.secrets, *urls, _STORES}]
    return harmless(", ".join(known[:_MOST_NAMES])) or "a removed secret"


async def needs_after_restore(
    manager: InstanceManager, instance: LockedInstance, vm: RunningVm
) -> bool:
    """Whether an agent under a supervisor of revision 0 has secrets to read again in that hook."""
    return bool(await _changed(manager, instance)) and await _has_after_restore(instance, vm)


async def record_at_upgrade(manager: InstanceManager) -> None:
    """Record that older guests hold the previous release's secrets, which this one may rotate."""
    before: dict[tuple[str, str], dict[str, bytes]] = {}
    unknown = manager.registry.load_ids(manager.database.without_digests())
    while batch := list(itertools.islice(unknown, _BATCH)):
        changes: dict[LockedInstance, states.Fields] = {}
        declared = (each for each in batch if each.declared)
        async with manager.lock_many(declared, fetch=False) as locked:
            for instance in locked:
                name = (instance.row.tenant, instance.row.agent)
                if name not in before:
                    before[name] = _previous_secrets(instance)
                try:
                    changes[instance] = {"secret_digests": _digests(instance, before[name])}
                except (OperationError, OSError) as error:
                    why = describe(error)
                    log.warning("the secrets of %s were not recorded: %s", instance.row.id, why)
            with logged(log):
                await LockedInstance.commit_all(changes)


async def _has_after_restore(instance: Instance, vm: RunningVm) -> bool:
    hook = instance.agent.config.hooks.after_restore
    return bool(hook) or await old_supervisors.has_callbacks(instance, vm)


def _previous_secrets(instance: Instance) -> dict[str, bytes]:
    """If the previous release cannot be read, the current secrets stand in, so nothing restarts."""
    row, release = instance.row, Path(layout.CONFIG_ROOT, "previous")
    for name in (row.agent, *row.former_agents):
        with contextlib.suppress(OSError, ValueError):
            config = release / layout.agent_dir(row.tenant, name) / layout.AGENT_FILE
            names = msgspec.json.decode(config.read_bytes()).get("secrets", ())
            directory = release / layout.agent_secrets_dir(row.tenant, name)
            return {secret: (directory / secret).read_bytes() for secret in names}
    return instance.agent.secrets


async def _changed(manager: InstanceManager, instance: LockedInstance) -> list[str]:
    """Name the secrets that differ from the digests in the row, which the first call records."""
    row, secrets = instance.row, instance.agent.secrets
    current = _digests(instance, secrets)
    if row.secret_digests is None:
        if row.scratch and (parent := manager.registry.load_id(row.forked_from or "")):
            # A copy holds its parent's secrets, and always gets a store password of its own.
            inherited = _differing(parent.row.secret_digests, _digests(parent, secrets))
            if changed := sorted({*inherited, *({_STORES} & current.keys())}):
                return changed
        await instance.commit_or_retry(secret_digests=current)
    return _differing(row.secret_digests, current)


def _differing(then: dict[str, str] | None, now: dict[str, str]) -> list[str]:
    return [] if then is None else sorted(n for n in then | now if then.get(n) != now.get(n))


def _digests(instance: Instance, secrets: dict[str, bytes]) -> dict[str, str]:
    """The digests use the instance's key, so they give no way to guess a secret."""
    row, digests = instance.row, {}
    if secrets:
        key = derive(instance.vault().key, "secrets")
        digests = {name: hmac.digest(key, secrets[name], "sha256").hex() for name in secrets}
    if row.group and any(s.type in DATABASES for s in locations.stores(instance.agent, row)):
        digests[_STORES] = str(row.group.epoch)
    return digests
