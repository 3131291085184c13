"""Sleep and wake against bare Firecracker on a vm lab host, and sealing at native speed.

Run it with `make bench NAME=wake`. Its last line is JSON; docs/performance.md has the method.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.lab import Lab

HOST = "lab-1"
MIB = 2**20
GUEST_MEMORY = 256 * MIB
ON_HOST = Path(__file__).parent / "on_host"


def declare(lab, herd):
    with lab.edit() as fleet:
        fleet["storage"] = {"overcommit": 1000}
        fleet["images"]["warm"] = {**fleet["images"]["notes"], "start": "warm"}
        undisturbed = {"suspend": "batch", "snapshots": "none"}
        warm = {"image": "warm", **undisturbed}
        agents = fleet["tenants"]["demo"]["agents"]
        agents["notes"].update(undisturbed)
        many = {**warm, "count": herd, "hooks": {"after_restore": ["true"]}}
        agents.update(warm=warm, large=warm, herd=many)


def on_host(lab, options):
    lab.run("apply", "--yes")
    for script in ON_HOST.glob("*.py"):
        lab.ssh(HOST, f"cat > /root/{script.name}", input=script.read_text())
    line = f"python3 /root/wake.py {options.runs} {options.boots} {options.herd}"
    return json.loads(lab.ssh(HOST, line, timeout=3600).stdout)


def sealing(mebibytes):
    """In a process of its own, so that the peak memory is of this alone."""
    command = [sys.executable, "-m", "benchmarks._sealing", str(mebibytes)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def spread(seconds):
    return {"median": round(statistics.median(seconds), 3), "worst": round(max(seconds), 3)}


def summary(samples, kind):
    wake, pause = (spread(samples[kind][name]) for name in ("wake", "pause"))
    bare, boot, full = (statistics.median(samples[name]) for name in ("bare", "boot", "full"))
    return {
        "wake_over_bare": round(wake["median"] / bare, 2),
        "boot_over_wake": round(boot / wake["median"], 2),
        "pause_over_full": round(pause["median"] / full, 3),
        "stored_fraction": round(samples[kind]["stored"][-1] / GUEST_MEMORY, 4),
        "wake_seconds": wake,
        "first_wake_seconds": round(samples[kind]["wake"][0], 3),
        "pause_seconds": pause,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--boots", type=int, default=3)
    parser.add_argument("--herd", type=int, default=40)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, Lab.running(Path(work, "lab")) as lab:
        print("measuring on a vm lab host; this takes about 20 minutes", flush=True)
        declare(lab, options.herd)
        samples = on_host(lab, options)
    result = {
        **summary(samples, "warm"),
        "herd_answered": sum(failure is None for failure, _ in samples["herd"]),
        "herd_failures": [failure for failure, _ in samples["herd"] if failure],
        "herd_seconds": spread([seconds for _, seconds in samples["herd"]]),
        "fresh": summary(samples, "fresh"),
        "written_64_mib": summary(samples, "large"),
        **{f"{name}_seconds": spread(samples[name]) for name in ("bare", "boot", "full")},
        "runs": options.runs,
        "native": {f"{size}_mib": sealing(size) for size in (64, 640)},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
