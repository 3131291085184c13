"""What the reading calls say. Nothing here changes anything."""

import collections
import time

from fleetspec import __version__
from fleetspec.contract.control import Health, HostStatus, InstanceInfo, SnapshotInfo, State
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.snapshots import vault
from fleetspec.scheduler.state.rows import InstanceRow, instance_name, snapshot_info

_NOTICE_SECONDS = 7 * 86400


def health(host: Host) -> Health:
    return Health(version=__version__, digest=host.release.digest, runtime=host.runtime)


def instance(host: Host, row: InstanceRow) -> InstanceInfo:
    in_hand = host.in_hand.get(row.id)
    row, run = (in_hand.row, in_hand.run) if in_hand else (row, None)
    agent = host.declared(row)
    state: State = "waking" if run and not run.booted else row.state
    parent = host.database.instance(row.forked_from) if row.forked_from else None
    recent = row.notice if row.notice and time.time() - row.notice.at < _NOTICE_SECONDS else None
    problems = list(row.problems.values())
    if agent is None:
        problems.append("no longer in the spec; `apply --allow-destroy` removes it")
    elif row.tenant_key and row.tenant_key not in host.keyrings[row.tenant].by_id:
        problems.append("under a key that its tenant no longer has; add that key to `key`")
    return InstanceInfo(
        name=row.name,
        tenant=row.tenant,
        agent=row.agent,
        key=row.key,
        host=host.release.host.host,
        state=state,
        id=row.id if row.tenant_key else None,
        generation=row.generation,
        pid=run.vm.process.pid if run else None,
        declared=agent is not None,
        protected=bool(agent and agent.config.protect),
        forked_from=parent.name if parent else None,
        firecracker=row.firecracker if row.state in ("awake", "asleep") else None,
        coherent=run.coherent if run else "wake" not in row.problems,
        restart_pending=bool(agent and row.boot and row.boot != agent.config.boot),
        since=row.since if row.state != "new" else None,
        memory_bytes=row.sleep_bytes,
        notice=recent.text if recent else None,
        problem="; ".join(problems) or None,
    )


def instances(host: Host) -> list[InstanceInfo]:
    found = {row.name: instance(host, row) for row in host.database.instances() if not row.scratch}
    for (tenant, name), agent in host.release.agents.items():
        for key in agent.config.keys:
            if (full_name := instance_name(tenant, name, key)) not in found:
                found[full_name] = InstanceInfo(
                    name=full_name,
                    tenant=tenant,
                    agent=name,
                    key=key,
                    host=host.release.host.host,
                    state="new",
                    protected=agent.config.protect,
                )
    return [found[name] for name in sorted(found)]


def snapshots(host: Host, subject: Instance) -> list[SnapshotInfo]:
    infos = [checkpoint.info for checkpoint in host.database.checkpoints(subject.row.id)]
    try:
        if subject.row.sleep:
            infos.append(snapshot_info(vault.peek(subject.directory, subject.row.sleep)))
    except (OSError, ValueError):
        pass  # `snapshot verify` names the damage; the checkpoints must still be listed
    return infos


def status(host: Host) -> HostStatus:
    listed, storage = instances(host), host.storage
    free = storage.free_and_total()[0]
    problems = [f"{info.name}: {info.problem}" for info in listed if info.problem]
    if free < host.reserve():
        problems.append(f"{storage.root} is into its reserve, so new instances are refused")
    if host.alerts.undelivered:
        problems.append(host.alerts.undelivered)
    warnings = [f"{info.name}: {info.notice}" for info in listed if info.notice]
    if not storage.reflinks:
        warnings.append(
            f"{storage.root} has no reflinks, so each wake and checkpoint copies whole files; "
            "use XFS or Btrfs"
        )
    if not storage.exact_holes:
        warnings.append(f"{storage.root} does not keep 4 KiB holes, so snapshots are full; use XFS")
    if rotating := _under_older_keys(host):
        warnings.append(f"{rotating} instances are still being moved to their tenant's newest key")
    return HostStatus(
        host=host.release.host.host,
        health=health(host),
        firecracker_version=host.release.host.firecracker_version,
        instances=dict(collections.Counter(info.state for info in listed)),
        free_bytes=free,
        warnings=tuple(warnings),
        problems=tuple(problems),
    )


def _under_older_keys(host: Host) -> int:
    older = {
        (tenant, key)
        for tenant, keyring in host.keyrings.items()
        for key in keyring.by_id.keys() - {keyring.newest.id}
    }
    return sum((row.tenant, row.tenant_key) in older for row in host.database.instances())
