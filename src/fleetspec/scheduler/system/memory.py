"""The host's memory."""

from pathlib import Path


def available_and_total() -> tuple[int, int]:
    lines = Path("/proc/meminfo").read_bytes().split(b"\n", 3)[:3]
    sizes = {name: int(kib) * 1024 for name, kib, _ in map(bytes.split, lines)}
    return sizes[b"MemAvailable:"], sizes[b"MemTotal:"]
