"""Finds the secrets that changed under an agent's process, which must then restart.

A supervisor compares them itself, since it knows what the process started with, also after a
restore or a fork. For one of revision 0, the instance's row holds digests instead.
"""

import contextlib
import hmac
import logging
from pathlib import Path

import msgspec

from fleetspec.contract import guest, layout
from fleetspec.contract.groups import DATABASES
from fleetspec.scheduler.lifecycle import old_supervisors
from fleetspec.scheduler.lifecycle.groups import places
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.snapshots.keys import derive
from fleetspec.scheduler.system.refusal import Refused, describe, harmless

log = logging.getLogger(__name__)

_STORES = "the password of its stores"
_MOST_NAMES = 20
_PREVIOUS = Path(layout.CONFIG_ROOT, "previous")


async def stale(host: Host, instance: Instance, run: Run, released: guest.Released) -> str | None:
    """Names what the agent's process holds an old value of, if it has no `after_restore`."""
    agent, row = host.agent(instance.row), instance.row
    if released.revision:
        names = list(released.stale)
    else:
        names = await _changed_since_upgrade(host, instance)
        if names and await _has_after_restore(host, instance, run):
            names = []
            await host.note(instance, secret_digests=_digests(host, instance, agent.secrets))
    if not names:
        return None
    # The guest chose these words, so only names that the host knows are repeated.
    urls = {f"FLEETSPEC_{store.name.upper()}_URL" for store in places.stores(agent, row)}
    known = [name for name in names if name in {*agent.secrets, *urls, _STORES}]
    return harmless(", ".join(known[:_MOST_NAMES])) or "a removed secret"


async def needs_after_restore(host: Host, instance: Instance, run: Run) -> bool:
    """Whether an agent under a supervisor of revision 0 has secrets to read again in that hook."""
    changed = await _changed_since_upgrade(host, instance)
    return bool(changed) and await _has_after_restore(host, instance, run)


async def _has_after_restore(host: Host, instance: Instance, run: Run) -> bool:
    hook = host.agent(instance.row).config.hooks.after_restore
    return bool(hook) or await old_supervisors.has_callbacks(instance, run)


async def record_at_upgrade(host: Host, previous: Path = _PREVIOUS) -> None:
    """Note what older guests hold: the previous release's secrets, which this one may rotate."""
    before: dict[tuple[str, str], dict[str, bytes]] = {}
    rows = []
    for row in host.database.instances():
        if row.secret_digests is not None or row.scratch or not host.declared(row):
            continue
        name = (row.tenant, row.agent)
        instance = host.take(row)
        if name not in before:
            before[name] = _secrets_in(previous, host, instance)
        try:
            digests = _digests(host, instance, before[name])
        except (Refused, OSError) as error:
            log.warning("the secrets of %s were not recorded: %s", row.id, describe(error))
        else:
            instance.row = msgspec.structs.replace(instance.row, secret_digests=digests)
            rows.append(instance.row)
    if rows:
        try:
            await host.database.save(*rows)
        except Refused as error:
            log.error("the secrets that instances hold were not recorded: %s", error)


def _secrets_in(release: Path, host: Host, instance: Instance) -> dict[str, bytes]:
    """If that release cannot tell, today's secrets stand in, so that nothing restarts."""
    row = instance.row
    for name in (row.agent, *row.former_agents):
        with contextlib.suppress(OSError, ValueError):
            config = release / layout.agent_dir(row.tenant, name) / layout.AGENT_FILE
            names = msgspec.json.decode(config.read_bytes()).get("secrets", ())
            directory = release / layout.agent_secrets_dir(row.tenant, name)
            return {secret: (directory / secret).read_bytes() for secret in names}
    return host.agent(row).secrets


async def _changed_since_upgrade(host: Host, instance: Instance) -> list[str]:
    row = instance.row
    today = _digests(host, instance, host.agent(row).secrets)
    then = row.secret_digests
    if then is None and row.scratch and (parent := host.database.instance(row.forked_from or "")):
        # A copy holds what its parent held, and always has a password of its own.
        inherited = _differing(
            parent.secret_digests, _digests(host, host.take(parent), host.agent(row).secrets)
        )
        if changed := sorted({*inherited, *({_STORES} & today.keys())}):
            return changed
    if then is None:
        await host.note(instance, secret_digests=today)
    return _differing(then, today)


def _differing(then: dict[str, str] | None, today: dict[str, str]) -> list[str]:
    if then is None:
        return []
    return sorted(name for name in then | today if then.get(name) != today.get(name))


def _digests(host: Host, instance: Instance, secrets: dict[str, bytes]) -> dict[str, str]:
    """Under the instance's key, so that they give no way to guess a secret."""
    row, digests = instance.row, {}
    if secrets:
        key = derive(host.vault(instance).key, "secrets")
        digests = {name: hmac.digest(key, secrets[name], "sha256").hex() for name in secrets}
    if row.group and any(s.type in DATABASES for s in places.stores(host.agent(row), row)):
        digests[_STORES] = str(row.group.epoch)
    return digests
