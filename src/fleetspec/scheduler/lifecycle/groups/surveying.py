"""The files on a checkpoint's disk, listed inside a scratch VM in which the agent never starts."""

import asyncio
from pathlib import Path

from fleetspec.contract import guest
from fleetspec.contract.control import Nothing
from fleetspec.contract.manifest import Manifest
from fleetspec.scheduler.lifecycle import disks, erasing, loading, room, templates
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.system.refusal import Refused
from fleetspec.scheduler.system.storage import new_id

MAX_FILES = 200_000

_MAX_CHARACTERS = 64 * 2**20
_PAGE_SECONDS = 900


async def files_on(host: Host, owner: Instance, manifest: Manifest, disk: Path) -> dict[str, str]:
    row, agent = owner.row, host.agent(owner.row)
    name = f"survey-{new_id()[:8]}"
    sandbox = host.conceive(row.tenant, row.agent, name, scratch=True, reason="drill")
    async with sandbox.changing():
        try:
            async with room.claim(host, sandbox):
                await host.store(sandbox)
                await disks.give_disk(host, sandbox, disk)
                size = manifest.disk.size
                template = await templates.obtain(host, sandbox, agent, size, warm=False)
                source = loading.from_template(host, template, agent.config.boot)
                await loading.load(
                    host, sandbox, "drill", lambda _: asyncio.sleep(0, source), settle=False
                )
            return await _read(sandbox)
        finally:
            await erasing.erase(host, sandbox)


async def _read(sandbox: Instance) -> dict[str, str]:
    assert sandbox.run is not None
    found: dict[str, str] = {}
    count = size = 0
    while page := (await sandbox.run.vm.link.call(guest.SURVEY, Nothing(), _PAGE_SECONDS)).files:
        found |= page
        count, size = count + len(page), size + sum(map(len, [*page, *page.values()]))
        if count > MAX_FILES or size > _MAX_CHARACTERS:
            message = f"its disk has over {MAX_FILES:,} files; name the other layers with --layer"
            raise Refused("limited", message)
    return found
