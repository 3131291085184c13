"""Decides where saved memory can be restored, and checks a guest's clock."""

import re

import msgspec

from fleetspec.contract.manifest import Platform

CLOCK_TOLERANCE = 1.0

_GIB = 2**30
# Debian 13 has 6.12.48+deb13-amd64, Debian 12 has 6.1.0-40-amd64, and Ubuntu 6.8.0-85-generic.
_KERNEL = re.compile(r"(?P<series>\d+\.\d+)(?P<patch>(?:[.-]\d+)+)", re.ASCII)
# The features that microcode or a mitigation has been known to remove.
_FEATURE_NAMES = {
    ("1.0.ecx", 12): "fma",
    ("1.0.ecx", 28): "avx",
    ("1.0.ecx", 30): "rdrand",
    ("7.0.ebx", 4): "hle",
    ("7.0.ebx", 5): "avx2",
    ("7.0.ebx", 11): "rtm",
    ("7.0.ebx", 16): "avx512f",
    ("7.0.ebx", 18): "rdseed",
}
_MOST_NAMED = 5


def release_number(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.partition("-")[0].split("."))


def incompatibility(taken_on: Platform, here: Platform) -> str | None:
    for part, then, now, fits in (
        ("architecture", taken_on.architecture, here.architecture, str.__eq__),
        ("CPU", taken_on.cpu, here.cpu, str.__eq__),
        ("host kernel", taken_on.kernel, here.kernel, kernel_keeps_memory),
    ):
        if not fits(then, now):
            return f"it was saved under the {part} {then}, and this host has {now}"
    if lost := _lost_features(taken_on, here):
        more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
        names = ", ".join(lost[:_MOST_NAMED]) + more
        return f"its guest may use CPU features that this host no longer offers ({names})"
    return None


def kernel_keeps_memory(saved_under: str, running: str) -> bool:
    """Memory runs under the kernel that saved it, and under later patches of the same series."""
    then, now = _KERNEL.match(saved_under), _KERNEL.match(running)
    if not (then and now):
        return saved_under == running
    patch_then, patch_now = ([*map(int, re.findall(r"\d+", each["patch"]))] for each in (then, now))
    return then["series"] == now["series"] and patch_then <= patch_now


def after_load(taken_on: Platform, here: Platform) -> Platform:
    """Return the platform of a restored VM. Its guest keeps the features that it booted with."""
    return msgspec.structs.replace(here, features=taken_on.features or here.features)


def _lost_features(taken_on: Platform, here: Platform) -> list[str]:
    if not here.features:  # A host without KVM loads no memory, and only stores it.
        return []
    return [
        _FEATURE_NAMES.get((register, bit), f"CPUID {register} bit {bit}")
        for register, bits in taken_on.features.items()
        if (lost := bits & ~here.features.get(register, 0))
        for bit in range(32)
        if lost >> bit & 1
    ]


def kvm_clock_stands_still(firecracker_version: str) -> bool:
    """Earlier releases move kvm-clock on by the time asleep, which expires every timeout."""
    release = release_number(firecracker_version)
    return release >= (1, 15, 1) or (1, 14, 4) <= release < (1, 15, 0)


def diff_snapshots_are_sound(firecracker_version: str, memory: int) -> bool:
    """Before 1.14.2, a diff corrupts a guest whose memory spans the hole below 4 GiB."""
    return memory <= 3 * _GIB or release_number(firecracker_version) >= (1, 14, 2)


def reports_free_pages(firecracker_version: str) -> bool:
    """From 1.14 on, a guest can give the memory that it has freed back to its host."""
    return release_number(firecracker_version) >= (1, 14)


def ran_backwards(earlier: float, later: float) -> bool:
    return later < earlier - CLOCK_TOLERANCE
