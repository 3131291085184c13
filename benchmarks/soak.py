"""Sleeps and wakes two guests on real Firecracker, through checkpoints, restarts and a patch.

Run it with `make bench NAME=soak`. Its last line is JSON.

Both guests run examples/chat, and one has filled its RAM. After each wake, checksums of the heap
and of a file must be those from before the sleep. Leaks are what the host holds at the end beyond
what it held after the first cycles.
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from fleetspec.contract import control, layout
from fleetspec.errors import FleetspecError
from tests.support import ballast, kernels, lab_host
from tests.support.lab import Lab

LIGHT_MIB = 4
# An emulated host takes many times as long for a cycle of the guest whose RAM is full.
FULL_SHARE = 0.03
EVENTS = {"nothing": 91, "checkpoint": 4, "restore": 3, "restart": 1, "kill": 1}
KEPT_CHECKPOINTS = 3
SETTLING_SECONDS = 60
# A namespace that only a descriptor holds shows among the descriptors.
_RESOURCES = f"""
pid=$(systemctl show -p MainPID --value {layout.SCHEDULER_UNIT})
echo descriptors $(ls /proc/$pid/fd | wc -l)
echo namespaces $(readlink /proc/[0-9]*/task/*/ns/{{net,mnt,pid}} 2>&- | sort -u | wc -l)
echo processes $(cat /sys/fs/cgroup/system.slice/fleetspec-*/cgroup.procs | wc -l)
echo timer_threads $(cat /proc/[0-9]*/comm 2>&- | grep -c ^kvm-)
echo mounts $(wc -l < /proc/$pid/mountinfo)
echo trash $(ls {layout.DEFAULT_STORAGE}/trash | wc -l)
"""


class Soak:
    def __init__(self, lab, seed):
        self.lab, self.host, self.random = lab, lab_host.Host(lab), random.Random(seed)
        self.light = ballast.Laden(self.host.agent("demo/chat/light"), LIGHT_MIB)
        self.full = ballast.Laden(self.host.agent("demo/chat/full"))
        self.saved = {self.light: [], self.full: []}
        self.counts = Counter()

    def visit(self, guest):
        try:
            outcome = guest.change(self.random.getrandbits(32))
        except (FleetspecError, AssertionError) as error:
            print(f"{guest.agent.name} needs a person: {error}", flush=True)
            guest.agent.call(control.WAKE, cold=True)
            guest.grow()
            outcome = "lost"
        self.counts[outcome] += 1
        return outcome

    def cycle(self, guest, event="nothing"):
        """Wake the guest and check it, let an event happen, and put the guest to sleep."""
        self.visit(guest)
        if event != "nothing":
            getattr(self, event)(guest)
            self.counts[event] += 1
            self.visit(guest)
        try:
            guest.agent.sleep()
        except FleetspecError as error:  # Its next visit counts what this has cost.
            print(f"{guest.agent.name} did not sleep: {error}", flush=True)
            self.counts["failed_sleeps"] += 1
        else:
            self.counts["cycles"] += 1
            self.counts["full_cycles"] += guest is self.full

    def random_cycle(self):
        guest = self.full if self.random.random() < FULL_SHARE else self.light
        self.cycle(guest, *self.random.choices(list(EVENTS), EVENTS.values()))

    def checkpoint(self, guest):
        self.saved[guest].append((guest.agent.checkpoint().id, guest.expected))

    def restore(self, guest):
        if not self.saved[guest]:
            self.checkpoint(guest)
            self.visit(guest)
        snapshot, expected = self.random.choice(self.saved[guest][-KEPT_CHECKPOINTS:])
        guest.agent.call(control.RESTORE, snapshot=snapshot)
        guest.expected = expected

    def restart(self, _):
        self.host.restart_scheduler()

    def kill(self, _):
        self.host.sh(f"systemctl kill --kill-whom=main -s KILL {layout.SCHEDULER_UNIT}")
        self.host.client.close()

    def patch_kernel(self):
        """One guest is awake and the other asleep. Return both kernels."""
        before = kernels.running(self.lab, self.host.name)
        self.visit(self.light)
        self.host.disconnect()
        self.lab.run("host", "reboot", "--group", "soak", "--patch", "--yes", timeout=1800)
        after = kernels.running(self.lab, self.host.name)
        assert after != before
        for guest in (self.light, self.full):
            self.counts["lost_to_patch"] += self.visit(guest) == "lost"
            guest.agent.sleep()
        return [before, after]

    def resources(self):
        """Count what the host holds once both guests sleep and the background work has ended."""
        time.sleep(SETTLING_SECONDS)
        return {k: int(n) for k, n in map(str.split, self.host.sh(_RESOURCES).splitlines())}


def measure(lab, options):
    with lab.edit() as fleet:
        fleet["groups"] = {"soak": {}}
        fleet["hosts"][lab.hosts[0]]["group"] = "soak"
        fleet["tenants"]["demo"]["agents"] = {"chat": ballast.declare(lab, fleet)}
        del fleet["images"]["notes"]
    lab.run("apply", "--yes", timeout=1800)
    soak = Soak(lab, options.seed)
    soak.cycle(soak.full, "restore")
    soak.cycle(soak.light, "restore")
    before, patched = soak.resources(), None
    for number in range(options.cycles):
        if number == options.cycles // 10:
            patched = soak.patch_kernel()
        soak.random_cycle()
        if number % 10 == 0:
            print(time.strftime("%T"), dict(soak.counts), flush=True)
    for guest in (soak.light, soak.full):
        soak.cycle(guest)
    after, counts = soak.resources(), soak.counts
    grown = {name: after[name] - before[name] for name in after if after[name] > before[name]}
    leftovers = sorted(soak.host.leftovers())
    return {
        "cycles": counts["cycles"],
        "corrupt_wakes": counts["corrupt"],
        "hung_wakes": counts["lost"],
        "leaks": sum(grown.values()) + len(leftovers),
        "memory_lost_to_kernel_patch": counts["lost_to_patch"],
        "leaked": [grown, leftovers],
        "counts": dict(counts),
        "full_heap_mib": soak.full.expected["blocks"],
        "kernels": patched,
        "firecracker": soak.host.call(control.STATUS).firecracker_version,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, Lab.running(Path(work, "lab")) as whole:
        lab = whole.only(whole.hosts[0], reset=True)
        with kernels.one_patch_behind(lab, lab.hosts[0]):
            result = measure(lab, options)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
