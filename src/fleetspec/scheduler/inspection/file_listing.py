"""Lists the files on a checkpoint's disk, inside a scratch VM in which the agent never starts."""

from pathlib import Path

from fleetspec.contract import guest
from fleetspec.contract.control import Nothing
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.lifecycle import capacity, disks, erasure, loader, templates
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.storage import new_id

MAX_FILES = 200_000

_MAX_CHARACTERS = 64 * 2**20
_PAGE_SECONDS = 900


async def files_on(
    manager: InstanceManager, owner: Instance, manifest: Manifest, disk: Path
) -> dict[str, str]:
    row, agent = owner.row, owner.agent
    name = f"survey-{new_id()[:8]}"
    instance = manager.registry.create(row.tenant, row.agent, name, scratch=True, reason="drill")
    async with manager.lock(instance) as sandbox:
        try:
            async with capacity.reserve(manager, sandbox):
                await sandbox.store()
                await disks.give_disk(sandbox, disk)
                size = manifest.disk.size
                template = await templates.obtain(manager, sandbox, agent, size, warm=False)
                boot = agent.config.boot
                await loader.load_template(manager, sandbox, "drill", template, boot, thaw=False)
            return await _read(sandbox)
        finally:
            await erasure.erase(manager, sandbox)


async def _read(sandbox: Instance) -> dict[str, str]:
    assert sandbox.vm is not None
    found: dict[str, str] = {}
    count = size = 0
    while page := (await sandbox.vm.link.call(guest.SURVEY, Nothing(), _PAGE_SECONDS)).files:
        found |= page
        count, size = count + len(page), size + sum(map(len, [*page, *page.values()]))
        if count > MAX_FILES or size > _MAX_CHARACTERS:
            message = f"its disk has over {MAX_FILES:,} files; name the other layers with --layer"
            raise OperationError("limited", message)
    return found
