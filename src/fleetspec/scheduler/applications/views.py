"""What an application is shown. It has nothing of the host's files, processes or problems."""

from fleetspec.contract import api
from fleetspec.contract.control import SnapshotInfo
from fleetspec.scheduler.lifecycle import crashes
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.rows import InstanceRow


def instance(manager: InstanceManager, row: InstanceRow) -> api.Instance:
    loaded = manager.registry.loaded.get(row.id)
    row, vm = (loaded.row, loaded.vm) if loaded else (row, None)
    return api.Instance(
        id=row.id,
        agent=row.agent,
        key=row.key,
        state="waking" if vm and vm.phase == "booting" else row.state,
        generation=row.generation,
        created=row.created,
        since=row.since,
        expires=row.expires,
        labels=row.labels,
        image=row.choices.image if row.choices else None,
        size=row.choices.size if row.choices else None,
        forked_from=row.forked_from,
        coherent="wake" not in row.problems,
        quarantined=row.quarantined,
        notice=row.notice.text if row.notice else None,
        crashes=crashes.current(row),
    )


def checkpoint(info: SnapshotInfo) -> api.Checkpoint:
    fields = api.Checkpoint.__struct_fields__
    return api.Checkpoint(**{name: getattr(info, name) for name in fields})
