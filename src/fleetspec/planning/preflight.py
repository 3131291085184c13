"""Checks whether a machine can be a host. Each finding names its remedy."""

from collections.abc import Iterator

from fleetspec.contract import layout
from fleetspec.contract.host import HostConfig
from fleetspec.planning.observed import Machine, Tuning

# The supported systems, and the Python that each one ships.
PYTHONS = {"debian 12": "3.11", "debian 13": "3.13", "ubuntu 24.04": "3.12"}
CONTROLLERS = ("cpu", "memory", "pids")
MIN_FREE_BYTES = 2**30
MEMORY_FILESYSTEMS = ("tmpfs", "ramfs", "devtmpfs")
CLEANED_DIRECTORIES = ("/tmp/", "/var/tmp/")


def problems(machine: Machine, config: HostConfig, *, pushes_artifacts: bool) -> Iterator[str]:
    if machine.system not in PYTHONS:
        yield (
            f"it runs {machine.system or 'an unknown system'}; "
            "install Debian 12, Debian 13 or Ubuntu 24.04 (which is untested)"
        )
    if machine.architecture != "x86_64":
        yield f"its architecture is {machine.architecture}; use an x86_64 server"
    if not machine.systemd:
        yield "systemd is not running; boot it with systemd as init"
    if machine.controllers is None:
        yield "it does not use cgroup v2; boot it with systemd.unified_cgroup_hierarchy=1"
    if config.kvm:
        yield from _guest_problems(machine)
    yield from _storage_problems(machine, config.storage)
    # A draining host must still take the apply that moves its agents away.
    if config.kvm and config.state != "draining":
        yield from _volatile_storage(machine, config.storage)
    # A full host must still take the apply that frees it.
    if pushes_artifacts and machine.free_bytes < MIN_FREE_BYTES:
        yield lack_of_space(machine, config.storage, MIN_FREE_BYTES)


def lack_of_space(machine: Machine, storage: str, needed: int) -> str:
    return (
        f"{storage} has {machine.free_bytes >> 20} MiB free and needs {needed >> 20} MiB; "
        "free some space, or set `storage.path` to a larger volume"
    )


def _guest_problems(machine: Machine) -> Iterator[str]:
    if not machine.virtualisation:
        yield (
            "no KVM: the CPU has neither the vmx nor the svm flag; use a bare-metal server, or "
            "turn on virtualisation in its firmware (nested virtualisation, for a VM)"
        )
    elif not machine.kvm:
        yield (
            "no KVM: /dev/kvm cannot be opened; run `modprobe kvm_intel` or `modprobe kvm_amd`, "
            "and see `dmesg` if that fails"
        )
    elif not machine.tun:
        yield "/dev/net/tun is missing; run `modprobe tun`"
    for name in CONTROLLERS:
        if machine.controllers is not None and name not in machine.controllers:
            yield f"the {name} cgroup controller is off; boot without cgroup_disable={name}"


def _storage_problems(machine: Machine, storage: str) -> Iterator[str]:
    effects = {
        "nodev": "jails cannot open /dev/kvm",
        "noexec": "Firecracker cannot run from it",
        "ro": "nothing can be stored",
    }
    for option, effect in effects.items():
        if option in machine.mount_options:
            yield (
                f"{storage} is mounted {option}, so {effect}; remount it without {option}, "
                "or set `storage.path` to another volume"
            )
    if machine.unmounted:
        yield f"{storage} is in /etc/fstab but not mounted; mount it"
    if machine.in_the_way:
        yield f"{machine.in_the_way} is not a directory; move it, or change `storage.path`"
    if machine.foreign:
        yield (
            f"{storage} holds files that are not fleetspec's, such as {machine.foreign}; "
            "set `storage.path` to a new or empty directory"
        )
    excess = len(layout.longest_socket_path(storage).encode()) - layout.MAX_SOCKET_PATH
    if excess > 0:
        yield (
            f"socket paths under {storage} would pass the kernel's {layout.MAX_SOCKET_PATH} bytes; "
            f"shorten `storage.path` by {excess}"
        )


def _volatile_storage(machine: Machine, storage: str) -> Iterator[str]:
    remedy = (
        "set `storage.path` to a directory on a disk. If the host has agents, first move them "
        "away with `state: draining`"
    )
    if machine.filesystem in MEMORY_FILESYSTEMS:
        yield f"{storage} is in memory, so a reboot would lose every agent; {remedy}"
    elif storage.startswith(CLEANED_DIRECTORIES):
        yield f"{storage} is in a directory whose old files the system deletes; {remedy}"


def warnings(machine: Machine, config: HostConfig) -> Iterator[str]:
    """Limits of the system, its storage and the CPU, which no setting of fleetspec's can lift."""
    if machine.system.startswith("ubuntu "):
        yield (
            "fleetspec is untested on Ubuntu; try this host with agents that you can lose, "
            "or install Debian 13"
        )
    if machine.reflinks is False:
        yield (
            f"{config.storage} ({machine.filesystem}) has no reflinks, so wakes, checkpoints and "
            "forks copy whole files and are slower; put it on XFS made with `-m reflink=1`"
        )
    if machine.smt:
        yield "SMT is on, so tenants share cores and their side channels; boot with `nosmt`"
    if config.kvm:
        yield from _old_microcode(machine.tuning)
        yield from _slow_vm_creation(machine.tuning)


def _old_microcode(tuning: Tuning) -> Iterator[str]:
    """Only the kernel's own verdicts count, because fleetspec has no list of current revisions."""
    flaws = tuning.cpu_flaws
    unfixed = sorted(name for name, state in flaws.items() if "no microcode" in state.lower())
    if not unfixed and not flaws.get("old_microcode", "").startswith("Vulnerable"):
        return
    effect = f", so it lacks the fix for {', '.join(unfixed)}" if unfixed else ""
    remedy = (
        "ask the provider of this virtual machine to update it"
        if tuning.is_virtual
        else "install intel-microcode or amd64-microcode, or newer firmware, and reboot"
    )
    yield f"the CPU's microcode is old{effect}; {remedy}"


def _slow_vm_creation(tuning: Tuning) -> Iterator[str]:
    """For each new VM, KVM in Linux 6.1 moves a thread between cgroups, under a slow global lock.

    `favordynmods` makes that lock quick. `nx_huge_pages=never` does without the thread, and so
    without the defence against iTLB multihit, with which a guest could halt an affected host.
    """
    is_cured = "favordynmods" in tuning.cgroup_options or tuning.nx_huge_pages == "never"
    if is_cured or not tuning.kernel.startswith("6.1."):
        return
    remedy = "run `mount -o remount,favordynmods /sys/fs/cgroup` at each boot"
    if tuning.cpu_flaws.get("itlb_multihit") == "Not affected":
        remedy += ", or boot with `kvm.nx_huge_pages=never`, as this CPU has no iTLB multihit flaw"
    yield f"Linux 6.1 is slow to create VMs, which delays every wake; {remedy}"
