"""Decides where saved memory can be restored, and checks a guest's clock."""

from fleetspec.contract.manifest import Platform

CLOCK_TOLERANCE = 1.0

_GIB = 2**30


def release_number(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.partition("-")[0].split("."))


def incompatibility(taken_on: Platform, here: Platform) -> str | None:
    for part, then, now in (
        ("architecture", taken_on.architecture, here.architecture),
        ("CPU", taken_on.cpu, here.cpu),
        ("host kernel", taken_on.kernel, here.kernel),
    ):
        if then != now:
            return f"it was saved under the {part} {then}, and this host has {now}"
    return None


def diff_snapshots_are_sound(firecracker_version: str, memory: int) -> bool:
    """Before 1.14.2, a diff corrupts a guest whose memory spans the hole below 4 GiB."""
    return memory <= 3 * _GIB or release_number(firecracker_version) >= (1, 14, 2)


def ran_backwards(earlier: float, later: float) -> bool:
    return later < earlier - CLOCK_TOLERANCE
