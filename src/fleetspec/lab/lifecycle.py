"""Starts and removes labs."""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from fleetspec.contract.wording import counted
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.images import cache, tools
from fleetspec.lab import (
    access,
    container,
    emulator,
    firecracker,
    fleet,
    processes,
    rootfs,
    state,
    vm,
)
from fleetspec.lab.state import Host, Kind, Lab


def up(
    directory: Path,
    *,
    hosts: int = 1,
    kind: Kind = "vm",
    distro: str = "debian-13",
    progress: cache.Progress = cache.silent,
) -> Lab:
    """Start bare hosts and write a fleet for them. A failure leaves nothing behind."""
    most = vm.MAX_HOSTS if kind == "vm" else container.MAX_HOSTS
    if not 1 <= hosts <= most:
        raise UsageError(f"--hosts {hosts}: a {kind} lab has from 1 to {most} hosts")
    state.require_root()
    tools.require("ssh", "ssh-keygen", *(vm.TOOLS if kind == "vm" else container.TOOLS))
    directory = directory.resolve()
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory}: not a directory; name a new or empty one")
    lab = Lab(
        id=secrets.token_hex(6),
        directory=str(directory),
        made_directory=not directory.exists(),
        kind=kind,
        distro=distro,
    )
    directory.mkdir(parents=True, exist_ok=True)
    with _exclusive(directory):
        if state.find(directory):
            raise UsageError(f"{directory}: it has a lab already; run `fleetspec lab down` first")
        fleet.refuse_foreign(directory)
        try:
            lab.save()
            return _start(lab, hosts, progress)
        except BaseException:
            if recorded := state.find(directory):
                _remove(recorded)
            raise


def down(directory: Path) -> list[Path] | None:
    """Remove the lab, if there is one, and return the files that it wrote and had to keep."""
    state.require_root()
    with _exclusive(directory):
        lab = state.find(directory)
        return _remove(lab) if lab else None


def cut_power(directory: Path, name: str) -> None:
    """Stop a vm host at once. What it had not written to its disks is lost."""
    processes.kill(_vm_lab(directory, name).home / name)


def power_on(directory: Path, name: str) -> None:
    """Boot a vm host again, on the same disks and port."""
    lab = _vm_lab(directory, name)
    if not processes.running(lab.home / name):
        vm.start(lab, name)
    _wait(lab, name)


def set_clock(directory: Path, name: str) -> None:
    """Correct a vm host's clock, which stands still while QMP has it stopped."""
    vm.set_clock(_vm_lab(directory, name), name)


def _start(lab: Lab, count: int, progress: cache.Progress) -> Lab:
    release = firecracker.choose(lab.kind, progress)
    system = rootfs.tree(lab.distro, progress)
    if lab.kind == "vm" and vm.can_hang_guests():
        progress(emulator.FAULT_REMAINS)
    access.make_key(lab.home / access.CLIENT_KEY)
    endpoints = vm.endpoints(count) if lab.kind == "vm" else container.endpoints(lab, count)
    names = [f"lab-{number}" for number in range(1, count + 1)]
    hosts = tuple(
        Host(name=name, address=address, port=port, host_key=access.make_identity(lab, name))
        for name, (address, port) in zip(names, endpoints, strict=True)
    )
    lab = replace(lab, hosts=hosts)
    access.write_client_settings(lab)
    lab = fleet.write(lab, release)
    progress(f"Starting {counted(count, f'{lab.kind} host')}")
    for name in names:
        if lab.kind == "vm":
            vm.create(lab, name, system)
            vm.start(lab, name)
        else:
            container.start(lab, name, system)
    for name in names:
        _wait(lab, name)
    return lab


def _wait(lab: Lab, name: str) -> None:
    access.wait_until_ready(lab, name, vm.READY if lab.kind == "vm" else container.READY)
    if lab.kind == "vm":
        vm.set_clock(lab, name)


def _remove(lab: Lab) -> list[Path]:
    for host in lab.hosts:
        processes.kill(lab.home / host.name)
    if lab.kind == "container":
        container.remove(lab)
    kept = fleet.remove(lab)
    lab.delete()
    return kept


def _vm_lab(directory: Path, name: str) -> Lab:
    lab = state.load(directory)
    lab.host(name)
    if lab.kind != "vm":
        raise UsageError(f"{name}: only a vm host has its own power and clock; use --kind vm")
    return lab


@contextlib.contextmanager
def _exclusive(directory: Path) -> Iterator[None]:
    if not directory.is_dir():
        yield
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FleetspecError(
                f"{directory}: another `fleetspec lab` command is at work here; wait for it to end"
            ) from None
        yield
    finally:
        os.close(descriptor)
