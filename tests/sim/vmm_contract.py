"""What the lifecycle relies on in a `Vmm`. The fake and Firecracker must both pass `check`.

This runs on a lab host too, so it imports only the scheduler and `internals`.
"""

import asyncio
import contextlib
import json
import os
import time

from fleetspec.contract import guest, layout
from fleetspec.contract.control import Nothing
from fleetspec.contract.host import Limits
from tests.sim.internals import Launch, Refused, api, files

INSTANCE_ID = "c0" * 8
_UID = 1_800_000_001
_SECONDS = 120
_PAGE = 4096


class Rig:
    """Launches the release's probe guest in one jail, as the lifecycle would."""

    def __init__(self, vmm, release, artifacts, directory):
        self.vmm, self._release = vmm, release
        self._firecracker = artifacts / release.host.artifacts.firecracker
        self._guest = artifacts / release.host.artifacts.guest
        self._disk = directory / layout.DISK
        self.memory, self.vmstate = directory / api.MEMORY, directory / api.VMSTATE
        self.version = release.host.firecracker_version

    async def boot(self):
        probe, jail = self._release.probe, await self._fresh_jail()
        with self._disk.open("wb") as disk:
            disk.truncate(probe.config.boot.disk)
        self.vmm.format_disk(self._disk)
        os.chown(self._disk, _UID, _UID)
        config = api.with_limits(probe.vm, Limits())
        config["machine-config"]["track_dirty_pages"] = True
        _give(jail.root / layout.VM_FILE, json.dumps(config).encode())
        inputs = {name: self._guest / name for name in (layout.KERNEL, layout.INITRD)}
        return await self._launch(jail, inputs, 0, config_file=layout.VM_FILE)

    async def prepare_spare(self):
        probe = self._release.probe
        await self.vmm.prepare(self._firecracker, probe.jailer, probe.network)

    async def launch_for_load(self, generation, **options):
        jail = await self._fresh_jail()
        _give(jail.root / api.VMSTATE, self.vmstate.read_bytes())
        vm = await self._launch(jail, {api.MEMORY: self.memory}, generation, **options)
        os.chown(self._disk, vm.uid, vm.uid)
        return vm

    def adopt(self, generation):
        return self.vmm.adopt(self.vmm.jail(INSTANCE_ID), self.version, generation)

    async def save(self, vm):
        """Pause the VM and lay a diff snapshot over the saved memory. Return the diff's size."""
        await vm.api.pause()
        await vm.api.snapshot(diff=True)
        vm.link.disconnect()
        self.vmstate.write_bytes((vm.jail.root / api.NEW_VMSTATE).read_bytes())
        vm.process.kill()  # It maps the file that is written next.
        await _ended(vm)
        self.memory.touch()
        self.memory.chmod(0o644)
        with (
            open(vm.jail.root / api.NEW_MEMORY, "rb", buffering=0) as diff,
            open(self.memory, "r+b", buffering=0) as memory,
        ):
            memory.truncate(os.fstat(diff.fileno()).st_size)
            extents = files.data_extents(diff)
            files.copy_extents(diff, memory, extents)
        return sum(end - start for start, end in extents)

    async def _fresh_jail(self):
        jail = self.vmm.jail(INSTANCE_ID)
        await jail.make_fresh()
        return jail

    async def _launch(self, jail, inputs, generation, **options):
        probe, system = self._release.probe, self._guest / layout.SYSTEM_DRIVE
        drives = {layout.SYSTEM_DRIVE: system, layout.IMAGE_DRIVE: system, layout.DISK: self._disk}
        launch = Launch(
            firecracker=self._firecracker,
            config=probe.jailer,
            uid=_UID,
            inputs=inputs | drives,
            rules=probe.network,
            **options,
        )
        return await self.vmm.launch(jail, launch, self.version, generation)


async def check(rig):
    """Run every check on one guest, since a real boot is slow. Return the checks' names."""
    steps = (
        a_paused_guest_does_not_answer,
        a_snapshot_keeps_memory,
        a_diff_over_its_base_keeps_memory,
        the_spare_jail_serves_a_load_that_may_change_its_uid,
        a_live_vm_is_adopted,
        a_fresh_jail_ends_the_earlier_vm,
        a_killed_vm_refuses_calls_and_is_not_adopted,
    )
    try:
        vm = await a_guest_boots_and_answers(rig)
        for step in steps:
            vm = await step(rig, vm)
    finally:
        await rig.vmm.jail(INSTANCE_ID).remove()
        await rig.vmm.close()
    assert not {INSTANCE_ID, layout.SPARE_JAIL} & rig.vmm.jails()
    return [step.__name__ for step in (a_guest_boots_and_answers, *steps)]


async def a_guest_boots_and_answers(rig):
    vm = await rig.boot()
    assert await _uptime(vm) > 0
    assert INSTANCE_ID in rig.vmm.jails()
    assert vm.process.private_bytes() > 0
    available, total = rig.vmm.memory()
    assert 0 <= available < total
    assert (await vm.link.call(guest.ACTIVITY, Nothing(), _SECONDS)).holds == 0
    return vm


async def a_paused_guest_does_not_answer(rig, vm):
    await vm.api.pause()
    with _refused("unavailable"):
        await _uptime(vm, seconds=1)
    await vm.api.resume_if_paused()
    await vm.api.resume_if_paused()
    await _uptime(vm)
    with _refused("failed"):
        await vm.api.snapshot(diff=True)  # It is running.
    return vm


async def a_snapshot_keeps_memory(rig, vm):
    before = await _uptime(vm)
    await rig.save(vm)
    vm = await rig.launch_for_load(1)
    await vm.api.load()
    memory, whole = vm.process.memory, [(0, rig.memory.stat().st_size)]
    regions = memory.regions()
    assert (files.merged(extent for _, extent in regions), memory.freed(regions)) == (whole, [])
    with _refused("unavailable"):
        await _uptime(vm, seconds=1)  # A loaded VM is paused.
    await vm.api.resume()
    assert await _hand_over(vm) > before
    assert files.within(memory.touched(regions), whole)
    return vm


async def a_diff_over_its_base_keeps_memory(rig, vm):
    before = await _uptime(vm)
    written = await rig.save(vm)
    assert 0 < written < rig.memory.stat().st_size
    assert written % _PAGE == 0
    vm = await rig.launch_for_load(2)
    await vm.api.load()
    await vm.api.resume()
    assert await _hand_over(vm) > before
    return vm


async def the_spare_jail_serves_a_load_that_may_change_its_uid(rig, vm):
    before = await _uptime(vm)
    await rig.save(vm)
    await rig.prepare_spare()
    assert (await rig.launch_for_load(3)).uid == _UID
    vm = await rig.launch_for_load(3, may_change_uid=True)
    assert vm.uid in layout.SPARE_UIDS
    await rig.prepare_spare()  # The next spare leaves this VM alone.
    await vm.api.load()
    await vm.api.resume()
    assert await _hand_over(vm) > before
    return vm


async def a_live_vm_is_adopted(rig, vm):
    before, asked = await _uptime(vm), (guest.ACTIVITY, Nothing(), _SECONDS, "an-id")
    answer = await vm.link.call(*asked)
    vm.link.close()
    await asyncio.sleep(0.1)  # This lets its listener close, as a scheduler's exit would.
    adopted = rig.adopt(3)
    assert (adopted.process.pid, adopted.uid) == (vm.process.pid, vm.uid)
    await adopted.api.resume_if_paused()
    assert await _hand_over(adopted) > before
    assert await adopted.link.call(*asked) == answer  # The guest remembers its last answers.
    return adopted


async def a_fresh_jail_ends_the_earlier_vm(rig, vm):
    later = await rig.launch_for_load(4)
    await _ended(vm)
    assert later.process.pid != vm.process.pid
    assert not later.process.ended.done()
    return later


async def a_killed_vm_refuses_calls_and_is_not_adopted(rig, vm):
    vm.process.kill()
    with _refused("unavailable"):
        await _uptime(vm)
    await _ended(vm)
    with _refused("failed"):
        await vm.api.pause()
    assert vm.jail.why_ended() == "Firecracker exited or was killed"
    assert rig.adopt(4) is None
    await vm.end()
    assert not vm.jail.directory.exists()


async def _uptime(vm, seconds=_SECONDS):
    return (await vm.link.call(guest.CLOCK, guest.Clock(now=time.time()), seconds)).monotonic


async def _hand_over(vm):
    async with asyncio.timeout(_SECONDS):
        await vm.link.connected()
    handover = guest.Handover(
        now=time.time(),
        entropy=os.urandom(64),
        token=os.urandom(16).hex(),
        reason="wake",
        instance="contract/check",
        instance_id=INSTANCE_ID,
        secrets={},
    )
    return (await vm.link.call(guest.HANDOVER, handover, _SECONDS)).monotonic


async def _ended(vm):
    await asyncio.wait([vm.process.ended], timeout=30)
    assert vm.process.ended.done()


@contextlib.contextmanager
def _refused(code):
    try:
        yield
    except Refused as error:
        assert error.code == code, error
    else:
        raise AssertionError(f"it was not refused as {code}")


def _give(path, content):
    path.write_bytes(content)
    path.chmod(0o444)
