"""Finds the secrets that changed under an agent's process, which must then restart.

A supervisor compares them itself, since it knows what the process started with, also after a
restore or a fork. For one of revision 0, the instance's row holds digests instead.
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
_PREVIOUS = Path(layout.CONFIG_ROOT, "previous")


async def find(
    manager: InstanceManager, instance: LockedInstance, vm: RunningVm, released: guest.Released
) -> str | None:
    """Names what the agent's process holds an old value of, if it has no `after_restore`."""
    agent, row = instance.agent, instance.row
    if released.revision:
        names = list(released.stale)
    else:
        names = await _changed_since_upgrade(manager, instance)
        if names and await _has_after_restore(manager, instance, vm):
            names = []
            await instance.commit_or_retry(
                secret_digests=_digests(manager, instance, agent.secrets)
            )
    if not names:
        return None
    # The guest chose these words, so only names that the host knows are repeated.
    urls = {f"FLEETSPEC_{store.name.upper()}_URL" for store in locations.stores(agent, row)}
    known = [name for name in names if name in {*agent.secrets, *urls, _STORES}]
    return harmless(", ".join(known[:_MOST_NAMES])) or "a removed secret"


async def needs_after_restore(
    manager: InstanceManager, instance: LockedInstance, vm: RunningVm
) -> bool:
    """Whether an agent under a supervisor of revision 0 has secrets to read again in that hook."""
    changed = await _changed_since_upgrade(manager, instance)
    return bool(changed) and await _has_after_restore(manager, instance, vm)


async def _has_after_restore(manager: InstanceManager, instance: Instance, vm: RunningVm) -> bool:
    hook = instance.agent.config.hooks.after_restore
    return bool(hook) or await old_supervisors.has_callbacks(instance, vm)


async def record_at_upgrade(manager: InstanceManager, previous: Path = _PREVIOUS) -> None:
    """Note what older guests hold: the previous release's secrets, which this one may rotate."""
    before: dict[tuple[str, str], dict[str, bytes]] = {}
    unknown = (
        r for r in manager.database.instances() if r.secret_digests is None and not r.scratch
    )
    while batch := list(map(manager.registry.load, itertools.islice(unknown, _BATCH))):
        changes: dict[LockedInstance, states.Fields] = {}
        async with manager.lock_many(each for each in batch if each.declared) as locked:
            for instance in locked:
                name = (instance.row.tenant, instance.row.agent)
                if name not in before:
                    before[name] = _secrets_in(previous, manager, instance)
                try:
                    changes[instance] = {
                        "secret_digests": _digests(manager, instance, before[name])
                    }
                except (OperationError, OSError) as error:
                    why = describe(error)
                    log.warning("the secrets of %s were not recorded: %s", instance.row.id, why)
            with logged(log):
                await LockedInstance.commit_all(changes)


def _secrets_in(release: Path, manager: InstanceManager, instance: Instance) -> dict[str, bytes]:
    """If that release cannot tell, today's secrets stand in, so that nothing restarts."""
    row = instance.row
    for name in (row.agent, *row.former_agents):
        with contextlib.suppress(OSError, ValueError):
            config = release / layout.agent_dir(row.tenant, name) / layout.AGENT_FILE
            names = msgspec.json.decode(config.read_bytes()).get("secrets", ())
            directory = release / layout.agent_secrets_dir(row.tenant, name)
            return {secret: (directory / secret).read_bytes() for secret in names}
    return manager.registry.agent(row).secrets


async def _changed_since_upgrade(manager: InstanceManager, instance: LockedInstance) -> list[str]:
    row = instance.row
    today = _digests(manager, instance, manager.registry.agent(row).secrets)
    then = row.secret_digests
    if (
        then is None
        and row.scratch
        and (parent := manager.database.instance(row.forked_from or ""))
    ):
        # A copy holds what its parent held, and always has a password of its own.
        inherited = _differing(
            parent.secret_digests,
            _digests(manager, manager.registry.load(parent), manager.registry.agent(row).secrets),
        )
        if changed := sorted({*inherited, *({_STORES} & today.keys())}):
            return changed
    if then is None:
        await instance.commit_or_retry(secret_digests=today)
    return _differing(then, today)


def _differing(then: dict[str, str] | None, today: dict[str, str]) -> list[str]:
    if then is None:
        return []
    return sorted(name for name in then | today if then.get(name) != today.get(name))


def _digests(
    manager: InstanceManager, instance: Instance, secrets: dict[str, bytes]
) -> dict[str, str]:
    """Under the instance's key, so that they give no way to guess a secret."""
    row, digests = instance.row, {}
    if secrets:
        key = derive(instance.vault().key, "secrets")
        digests = {name: hmac.digest(key, secrets[name], "sha256").hex() for name in secrets}
    if row.group and any(
        s.type in DATABASES for s in locations.stores(manager.registry.agent(row), row)
    ):
        digests[_STORES] = str(row.group.epoch)
    return digests
