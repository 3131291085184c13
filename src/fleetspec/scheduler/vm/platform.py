"""Describes the CPU and the kernel that saved memory must be compatible with."""

import os
from pathlib import Path

from fleetspec.contract.manifest import Platform


def current() -> Platform:
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = {
        name.strip(): value.strip()
        for name, _, value in (line.partition(":") for line in first_cpu.splitlines())
    }
    numbers = "-".join(fields.get(name, "?") for name in ("cpu family", "model", "stepping"))
    system = os.uname()
    return Platform(
        architecture=system.machine,
        cpu=f"{fields.get('model name', 'unknown')} ({numbers})",
        kernel=system.release,
    )
