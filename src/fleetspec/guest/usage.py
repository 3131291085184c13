"""Measures how much of its CPUs, memory and disk the guest uses."""

import os
from pathlib import Path

from fleetspec.guest.filesystem import DISK


class Meter:
    def __init__(self) -> None:
        self._busy = self._total = 0

    def sample(self, _: object) -> dict[str, float]:
        """The share of the CPUs is that since the last sample."""
        ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
        busy, total = sum(ticks) - ticks[3] - ticks[4], sum(ticks)  # without idle and iowait
        share = (busy - self._busy) / max(1, total - self._total)
        self._busy, self._total = busy, total
        lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
        memory, disk = {line[0]: int(line[1]) * 1024 for line in lines}, os.statvfs(DISK)
        return {
            "cpu_share": share,
            "memory_total": memory["MemTotal:"],
            "memory_used": memory["MemTotal:"] - memory["MemAvailable:"],
            "memory_cached": memory["Cached:"],
            "disk_total": disk.f_blocks * disk.f_frsize,
            "disk_used": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
        }
