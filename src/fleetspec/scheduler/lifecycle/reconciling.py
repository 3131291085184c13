"""Bringing instances in line with a new release: names, keys, secrets and restarts."""

import asyncio
import contextlib

from fleetspec.contract import instance_keys
from fleetspec.contract.host import AgentConfig
from fleetspec.scheduler.lifecycle import activation, journal, sleeping, waking
from fleetspec.scheduler.lifecycle.groups import coherence, places
from fleetspec.scheduler.lifecycle.host import Host, home_of
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.snapshots.keys import Keyring
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import release as releases
from fleetspec.scheduler.system.refusal import Refused, describe
from fleetspec.scheduler.system.release import Release


async def reload(host: Host) -> None:
    async with host.reloading, journal.audited(host, None, "reload") as entry:
        applied = await asyncio.to_thread(releases.load, host.current)
        new = host.handovers.over(applied)
        entry.detail = new.digest
        if new.host.storage != host.release.host.storage:
            raise Refused("conflict", "the storage path changed; restart the scheduler")
        with contextlib.ExitStack() as following:
            for follower in host.followers:
                following.enter_context(follower(new))
            await _leave_dropped_keys(host, new)
            await _rest_undeclared(host, new)
            async with host.renaming:
                await take_stock(host, new)
                host.serve(applied)
        for instance in list(host.in_hand.values()):
            if instance.run:
                refresh(host, instance)
        host.spawn(rotate_keys(host))


async def take_stock(host: Host, release: Release) -> None:
    """Give instances their new names, and note those that the release does not fit."""
    renames = {
        (tenant, earlier): name
        for (tenant, name), agent in release.agents.items()
        for earlier in agent.config.renamed_from
    }
    newest = {name: Keyring(tenant.keys).newest.id for name, tenant in release.tenants.items()}
    misfits = set()
    for row in host.database.instances():
        name = _new_name(row, release, renames) or row.agent
        new = (name, _new_key(row, release, name))
        if new != (row.agent, row.key) and not host.database.named(row.tenant, *new):
            row = await _rename(host, host.take(row), *new)
        home = home_of(row, release)
        fits = home and row.tenant_key == newest[row.tenant] and not places.differences(home, row)
        if not (row.scratch or fits):
            misfits.add(row.id)
    host.misfits = misfits


async def _rename(host: Host, instance: Instance, name: str, key: str) -> InstanceRow:
    async with instance.changing(), journal.audited(host, instance, "rename") as entry:
        row = instance.row
        entry.detail = f"from {row.name}"
        former = (row.agent, *(known for known in row.former_agents if known != row.agent))
        await host.commit(instance, agent=name, key=key, former_agents=former)
    return instance.row


def refresh(host: Host, instance: Instance) -> None:
    """Restart a running agent if today's spec calls for it; else give it today's secrets."""
    run, agent = instance.run, host.declared(instance.row)
    if run is None or agent is None or instance.row.scratch or instance.quarantined:
        return
    # Set at once, so that no request after the reload reaches the old agent.
    held = any(difference.holds for difference in places.differences(agent, instance.row))
    run.outdated = held or bool(run.stale) or instance.row.boot != host.boot(instance.row)

    async def catch_up() -> None:
        async with host.saving(instance):
            if instance.run is not run:
                return
            if run.outdated or instance.row.trial:
                await waking.bring_up(host, instance)
            else:
                try:
                    await coherence.catch_up(host, instance)
                finally:
                    await activation.carry_on(host, instance, run)

    if run.outdated or coherence.lags(host, instance):
        run.coherent = run.coherent and run.outdated
        host.spawn(catch_up())


async def rotate_keys(host: Host) -> None:
    for row in filter(None, map(host.database.instance, list(host.misfits))):
        keyring = host.keyrings.get(row.tenant)
        if keyring and row.tenant_key != keyring.newest.id and row.tenant_key in keyring.by_id:
            await _rekey(host, host.take(row), None)


def agent_now(release: Release, row: InstanceRow) -> AgentConfig | None:
    """For a row from another host, which may have missed a rename."""
    configs = (
        agent.config for (tenant, _), agent in release.agents.items() if tenant == row.tenant
    )
    if agent := release.agents.get((row.tenant, row.agent)):
        return agent.config
    return next((config for config in configs if row.agent in config.renamed_from), None)


def _new_name(
    row: InstanceRow, release: Release, renames: dict[tuple[str, str], str]
) -> str | None:
    if row.scratch or (row.tenant, row.agent) in release.agents:
        return None
    # A host that returns to its previous release declares the earlier name again.
    earlier = (name for name in row.former_agents if (row.tenant, name) in release.agents)
    return renames.get((row.tenant, row.agent)) or next(earlier, None)


def _new_key(row: InstanceRow, release: Release, name: str) -> str:
    agent = release.agents.get((row.tenant, name))
    return instance_keys.current(row.key, agent.config.keys if agent else ())


async def _leave_dropped_keys(host: Host, new: Release) -> None:
    """While both the old and the new keys are at hand, move whatever is still under the old."""
    for tenant in new.tenants.keys() & host.release.tenants.keys():
        kept, known = Keyring(new.tenants[tenant].keys).by_id, host.keyrings[tenant].by_id
        dropped = known.keys() - kept.keys()
        rows = host.database.instances() if dropped else ()
        stranded = [row for row in rows if row.tenant == tenant and row.tenant_key in dropped]
        if stranded and not known.keys() & kept.keys():
            raise Refused(
                "conflict",
                f"the tenant {tenant} has a new key, and {len(stranded)} instances here need the "
                "old one; list both, as `key: [NEW, OLD]`, apply, and then remove the old",
            )
        both = Keyring(new.tenants[tenant].keys + host.release.tenants[tenant].keys)
        if dropped:
            host.keyrings[tenant] = both  # for whatever is sealed meanwhile
        for row in stranded:
            await _rekey(host, host.take(row), both)


async def _rekey(host: Host, instance: Instance, keyring: Keyring | None) -> None:
    with contextlib.suppress(Refused):  # erased meanwhile
        async with instance.changing():
            row = instance.row
            keyring = keyring or host.keyrings[row.tenant]
            snapshots = [checkpoint.info.id for checkpoint in host.database.checkpoints(row.id)]
            snapshots += [row.sleep] if row.sleep else []
            try:
                async with journal.audited(host, instance, "rotate-key"):
                    await asyncio.to_thread(host.vault(instance, keyring).rekey, snapshots)
                    await host.commit(instance, tenant_key=keyring.newest.id)
                await host.set_problem(instance, "key", None)
            except Refused as error:
                await host.set_problem(
                    instance, "key", f"its key was not rotated: {describe(error)}"
                )


async def _rest_undeclared(host: Host, new: Release) -> None:
    """Put to sleep what the new release drops, while the old one still has its key."""
    renamed = {
        (t, old) for (t, _), agent in new.agents.items() for old in agent.config.renamed_from
    }

    def dropped(row: InstanceRow) -> bool:
        if row.scratch or (row.tenant, row.agent) in renamed or _new_name(row, new, {}):
            return False
        return home_of(row, new) is None and _new_key(row, new, row.agent) == row.key

    leaving = [
        i for i in host.in_hand.values() if i.run and dropped(i.row) and host.declared(i.row)
    ]
    # One that cannot sleep goes on running, and `status` says so.
    await asyncio.gather(*(sleeping.on_request(host, i) for i in leaving), return_exceptions=True)
