"""Sleep and wake against bare Firecracker on a vm lab host, and sealing at native speed.

Run it with `make bench NAME=wake`. Its last line is JSON; docs/performance.md has the method.
`ARGS="--parts heavy"` runs only some parts. `ARGS="--against COMMIT"` measures only the notes
agent's `wake_over_bare`, for that commit and this tree in turns.

A wake is timed on the host, 2.5 s after the sleep. A bare load is the jailer and Firecracker
loading a cached full snapshot, up to the first reply, with its namespace and files prepared. The
herd calls through the control socket.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import _heaps
from benchmarks._host import on_host, spread
from tests.support import command, wheel
from tests.support.lab import Lab

GUEST_MEMORY = 256 * 2**20
PARTS = ("native", "heavy", "freeing", "growth", "release", "notes")


def provision_notes(lab, herd, program=command.PROGRAM):
    lab = lab.only(lab.hosts[0], reset=True)
    lab.program = program
    with lab.edit() as fleet:
        fleet["storage"] = {"overcommit": 1000}
        fleet["images"]["notes"]["start"] = "warm"
        warm = {"image": "notes", "suspend": "batch", "snapshots": "none"}
        many = {**warm, "count": herd, "hooks": {"after_restore": ["true"]}}
        fleet["tenants"]["demo"]["agents"] = {"warm": warm, "herd": many}
    lab.run("apply", "--yes")
    return lab


def notes(lab, options):
    lab = provision_notes(lab, options.herd)
    samples = on_host(lab, "wake", "with_herd", options.runs, options.boots, options.herd)
    warm, herd = samples["warm"], samples["herd"]
    return {
        "boot_over_wake": round(median(samples["boot"]) / median(warm["wake"]), 2),
        "stored_fraction": round(max(warm["stored"]) / GUEST_MEMORY, 4),
        "herd_answered": sum(failure is None for failure, _ in herd),
        "herd_failures": [failure for failure, _ in herd if failure],
        "herd_seconds": spread([seconds for _, seconds in herd]),
        "notes": pooled([samples]),
    }


def compare(lab, work, options):
    """Provision one host with each program in turn. The order cancels a steady drift in load."""
    programs = {"before": wheel.install_release(work, options.against), "after": command.PROGRAM}
    turns = {side: [] for side in programs}
    for side in ("before", "after", "after", "before"):
        print(f"measuring {side}", flush=True)
        fleet = provision_notes(lab, 2, programs[side])
        turns[side].append(on_host(fleet, "wake", "against_bare", max(options.runs // 2, 1), 1))
    return {"against": options.against} | {side: pooled(own) for side, own in turns.items()}


def pooled(turns):
    """The gap between one side's turns shows how large a difference is noise."""
    wakes = [seconds for turn in turns for seconds in turn["warm"]["wake"]]
    loads = [seconds for turn in turns for seconds in turn["bare"]]
    return {
        "wake_over_bare": round(median(wakes) / median(loads), 2),
        "by_turn": [round(median(t["warm"]["wake"]) / median(t["bare"]), 2) for t in turns],
        "wake_seconds": spread(wakes),
        "bare_seconds": spread(loads),
        "runs": len(wakes),
    }


def on_lab(lab, work, options):
    """Yield the figures of each part that was asked for."""
    parts = set(options.parts)
    if parts & {"heavy", "freeing", "growth", "release"}:
        chat = _heaps.provision(lab, roomy="growth" in parts)
    if parts & {"heavy", "release"}:
        yield (heavy := _heaps.heavy(chat, options.runs))
    if "freeing" in parts:
        yield _heaps.freeing(chat)
    if "growth" in parts:
        yield _heaps.growth(chat)
    if "release" in parts:
        yield _heaps.against_release(chat, work, heavy["cold_seconds"])
    if "notes" in parts:
        yield notes(lab, options)


def native():
    """In a process of its own, so that the peak memory is of this alone."""
    line = [sys.executable, "-m", "benchmarks._sealing"]
    return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--boots", type=int, default=3)
    parser.add_argument("--herd", type=int, default=40)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--against", metavar="COMMIT")
    options = parser.parse_args()
    result = native() if "native" in options.parts and not options.against else {}
    if options.against or set(options.parts) != {"native"}:
        with tempfile.TemporaryDirectory() as work, Lab.running(Path(work, "lab")) as lab:
            if options.against:
                result = compare(lab, Path(work), options)
            for figures in () if options.against else on_lab(lab, Path(work), options):
                print(figures, flush=True)
                result |= figures
    print(json.dumps(result))


if __name__ == "__main__":
    main()
