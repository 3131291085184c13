"""Sleep and wake against bare Firecracker on a vm lab host, and sealing at native speed.

Run it with `make bench NAME=wake`. Its last line is JSON; docs/performance.md has the method.
`ARGS="--against COMMIT"` measures only `wake_over_bare`, for that commit and this tree in turns.

A wake is timed on the host, 2.5 s after the sleep. A bare load is the jailer and Firecracker
loading a cached full snapshot, up to the first reply, with its namespace and files prepared. The
median wake has a cached memory file. The herd calls through the control socket.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import command, wheel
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


def on_host(lab, *arguments):
    for script in ON_HOST.glob("*.py"):
        lab.ssh(HOST, f"cat > /root/{script.name}", input=script.read_text())
    line = " ".join(map(str, ["python3 /root/wake.py", *arguments]))
    return json.loads(lab.ssh(HOST, line, timeout=3600).stdout)


def sealing(mebibytes):
    """In a process of its own, so that the peak memory is of this alone."""
    line = [sys.executable, "-m", "benchmarks._sealing", str(mebibytes)]
    return json.loads(subprocess.run(line, check=True, capture_output=True).stdout)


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


def compare(lab, work, options):
    """Provision one host with each program in turn. The order cancels a steady drift in load."""
    programs = {"before": wheel.install_release(work, options.against), "after": command.PROGRAM}
    turns = {side: [] for side in programs}
    for side in ("before", "after", "after", "before"):
        print(f"measuring {side}", flush=True)
        fleet = lab.only(HOST, reset=True)
        fleet.program = programs[side]
        declare(fleet, herd=2)
        fleet.run("apply", "--yes")
        turns[side].append(on_host(fleet, "against_bare", max(options.runs // 2, 1), 1))
    return {"against": options.against} | {side: pooled(own) for side, own in turns.items()}


def pooled(turns):
    """The gap between one side's turns shows how large a difference is noise."""
    wakes = [seconds for turn in turns for seconds in turn["warm"]["wake"]]
    loads = [seconds for turn in turns for seconds in turn["bare"]]
    return {
        "wake_over_bare": round(statistics.median(wakes) / statistics.median(loads), 2),
        "by_turn": [summary(turn, "warm")["wake_over_bare"] for turn in turns],
        "wake_seconds": spread(wakes),
        "bare_seconds": spread(loads),
        "runs": len(wakes),
    }


def measure(lab, options):
    print("measuring on a vm lab host; this takes about 20 minutes", flush=True)
    declare(lab, options.herd)
    lab.run("apply", "--yes")
    samples = on_host(lab, "everything", options.runs, options.boots, options.herd)
    return {
        **summary(samples, "warm"),
        "herd_answered": sum(failure is None for failure, _ in samples["herd"]),
        "herd_failures": [failure for failure, _ in samples["herd"] if failure],
        "herd_seconds": spread([seconds for _, seconds in samples["herd"]]),
        "fresh": summary(samples, "fresh"),
        "written_64_mib": summary(samples, "large"),
        **{f"{name}_seconds": spread(samples[name]) for name in ("bare", "boot", "full")},
        "runs": options.runs,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--boots", type=int, default=3)
    parser.add_argument("--herd", type=int, default=40)
    parser.add_argument("--against", metavar="COMMIT")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, Lab.running(Path(work, "lab")) as lab:
        result = compare(lab, Path(work), options) if options.against else measure(lab, options)
    if not options.against:
        result["native"] = {f"{size}_mib": sealing(size) for size in (64, 640)}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
