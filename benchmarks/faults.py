"""Runs seeded schedules of operations and faults in the simulator, and counts broken rules.

The last line is JSON. The exit status is 1 if any rule was broken. With --regressions, each of
several known faults is put back in turn, and the status is 1 if the schedules miss one.
"""

import argparse
import collections
import functools
import json
import multiprocessing
import os
import subprocess
import sys
import time

from tests.sim import failovers, invariants, regressions, schedules

_MOST_SHOWN = 20


def summarize(run, seed):
    outcome = run(seed)
    return seed, outcome.fingerprint, outcome.faults, outcome.violations


def replay(run, seed):
    outcome = run(seed)
    print(*outcome.journal, sep="\n")
    return [(seed, outcome.fingerprint, outcome.faults, outcome.violations)]


def report(results, kinds):
    counts, first_seeds = collections.Counter(), {}
    fingerprints, faults, failed = set(), 0, 0
    for seed, fingerprint, happened, violations in results:
        fingerprints.add(fingerprint)
        faults += happened
        failed += bool(violations)
        counts.update(kind for kind, _ in violations)
        if violations and (failed <= _MOST_SHOWN or counts.keys() - first_seeds.keys()):
            print(f"Seed {seed} failed. To replay it, add --seed {seed}")
            for kind, text in violations:
                first_seeds.setdefault(kind, seed)
                print(f"  {kind}: {text}", flush=True)
    return {
        "schedules": len(fingerprints),
        **{kind: counts[kind] for kind in kinds},
        "faults": faults,
        "failed_schedules": failed,
        "first_seeds": first_seeds,
    }


def find_regressions(seeds):
    """Return how many schedules it took to find each fault, or None where they all missed it."""
    needed = {}
    for fault in regressions.FAULTS:
        with regressions.put_back(fault) as kind:
            finds = (kind in dict(schedules.run(seed).violations) for seed in seeds)
            needed[fault] = next((count for count, found in enumerate(finds, 1) if found), None)
        outcome = f"found by schedule {needed[fault]}" if needed[fault] else "NOT FOUND"
        print(f"{fault} ({kind}): {outcome}", flush=True)
    return needed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="how many schedules to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="replay this schedule alone, and print its log")
    parser.add_argument("--processes", type=int, default=2, help="how many to run at once")
    parser.add_argument("--regressions", action="store_true", help="put known faults back")
    parser.add_argument("--failover", action="store_true", help="three hosts and a bucket instead")
    options = parser.parse_args()
    run, kinds = (
        (failovers.run, failovers.KINDS) if options.failover else (schedules.run, invariants.KINDS)
    )
    if os.environ.get("PYTHONHASHSEED") != "0":
        # The scheduler iterates over sets of strings, so a replay needs the same hashes.
        command = [sys.executable, *sys.orig_argv[1:]]
        sys.exit(subprocess.call(command, env=os.environ | {"PYTHONHASHSEED": "0"}))
    started = time.monotonic()
    seeds = range(options.first, options.first + options.count)
    if options.regressions:
        print(json.dumps(needed := find_regressions(seeds)))
        sys.exit(not all(needed.values()))
    if options.seed is not None:
        result = report(replay(run, options.seed), kinds)
    else:
        # A worker's memory grows with its schedules, so it is replaced after 200.
        workers = multiprocessing.get_context("fork").Pool(options.processes, maxtasksperchild=20)
        with workers as pool:
            result = report(
                pool.imap(functools.partial(summarize, run), seeds, chunksize=10), kinds
            )
    print(json.dumps(result | {"seconds": round(time.monotonic() - started, 1)}))
    sys.exit(bool(result["failed_schedules"]))


if __name__ == "__main__":
    main()
