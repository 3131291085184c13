"""Runs the scheduler, and compares the memory that each wake builds with a full snapshot.

It appends a JSON line for each wake to RESULTS.
"""

import json
import os
from pathlib import Path

import installed

from fleetspec.contract import layout
from fleetspec.scheduler.lifecycle import loader, vm_memory
from fleetspec.scheduler.system import files
from fleetspec.scheduler.vm import api

RESULTS = Path("/run/compared.jsonl")
FULL = Path(layout.DEFAULT_STORAGE, "full-snapshot")

take, announce_vm = vm_memory.VmMemory.take, loader.announce_vm
device_pages = set()


async def snapshot_thrice(memory, storage):
    """A paused guest writes nothing, so the last diff holds the pages that any snapshot touches."""
    vm, taken = memory._vm, await take(memory, storage)
    written, aside = vm.jail.root / api.NEW_MEMORY, taken.memory.with_name("taken")
    taken.memory.replace(aside)
    # A page that the guest has given back is zeros here, and may hold anything after the wake.
    for start, end in vm.process.memory.freed(memory.pages.regions):
        device_pages.update(range(start, end, files.PAGE))
    await vm.api.snapshot(diff=False)
    written.replace(FULL)
    await vm.api.snapshot(diff=True)
    with written.open("rb") as diff:
        for start, end in files.data_extents(diff):
            device_pages.update(range(start, end, files.PAGE))
    return taken._replace(memory=aside)


def differing(one, other):
    for start in range(0, os.fstat(one.fileno()).st_size, files.CHUNK):
        left, right = one.read(files.CHUNK), other.read(files.CHUNK)
        for at in range(0, len(left), files.PAGE) if left != right else ():
            if left[at : at + files.PAGE] != right[at : at + files.PAGE]:
                yield start + at


def compare_and_announce(manager, instance, vm, since):
    if FULL.exists():
        with FULL.open("rb") as full, open(vm.memory.pages.loaded, "rb") as built:
            pages = set(differing(full, built))
        with RESULTS.open("a") as results:
            line = {"devices": len(pages & device_pages), "others": sorted(pages - device_pages)}
            print(json.dumps(line), file=results)
        FULL.unlink()
        device_pages.clear()
    announce_vm(manager, instance, vm, since)


vm_memory.VmMemory.take, loader.announce_vm = snapshot_thrice, compare_and_announce
exec((installed.RELEASE / layout.LAUNCHER).read_text())
