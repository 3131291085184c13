"""Runs the density benchmark's phases on the lab host itself. Prints its samples as JSON."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import sleepers
import traffic
from bare import HOST, sh
from wake import SETTLE_SECONDS, control

STORAGE = Path(HOST["storage"])
WORLDS = STORAGE / "worlds"
UNITS = "fleetspec-scheduler.socket fleetspec-scheduler.service"
FEW = 10
SMALL = 100
STALL_SECONDS = 45
COMPARING = "still being compared with the spec"
FACT = "written before the copies were made"
phases = {}


@contextlib.contextmanager
def phase(name):
    started = time.monotonic()
    yield
    phases[name] = round(time.monotonic() - started)
    print(f"{name}: {phases[name]} s", file=sys.stderr, flush=True)


def move(source, target):
    """A world is the databases and its instances' files."""
    target.mkdir(parents=True, exist_ok=True)
    for path in (source / "instances", *source.glob("state.db*"), *source.glob("meter.db*")):
        path.rename(target / path.name)


@contextlib.contextmanager
def world(name):
    move(WORLDS / name, STORAGE)
    with phase(f"start with {name}"):
        sh(f"systemctl start {UNITS}")
    try:
        yield
    finally:
        put_away(name)


def put_away(name):
    for info in control("search", state="awake", limit=1000):
        control("sleep", instance=info["name"])
    sh(f"systemctl stop {UNITS}")
    move(STORAGE, WORLDS / name)


def start_originals():
    ids = {}
    for tenant in traffic.CLIENTS:
        traffic.Through(tenant, "sleeper", "original").ask("/write", FACT)
        ids[tenant] = control("sleep", instance=f"{tenant}/sleeper/original")["id"]
    for directory in (STORAGE / "instances" / found for found in ids.values()):
        while not sleepers.is_hashed(directory):
            time.sleep(0.5)
    return ids


def wake(tenant, key):
    """Also proves that the copy is a real sleeper: it has the memory, and its own name."""
    name, caller = f"{tenant}/sleeper/{key}", traffic.Through(tenant, "sleeper", key)
    time.sleep(SETTLE_SECONDS)
    started = time.monotonic()
    state = json.loads(caller.ask())
    seconds = time.monotonic() - started
    assert (state["instance"], state["memory"], state["disk"]) == (name, [FACT], [FACT]), state
    control("sleep", instance=name)
    return seconds


def memory(count):
    """After the calls that read the most."""
    assert control("status")["instances"]["asleep"] >= count
    assert len(control("instances")) >= count
    scrape()
    show = ["systemctl", "show", "-P", "MainPID", "fleetspec-scheduler"]
    status = Path(f"/proc/{int(subprocess.check_output(show))}/status").read_text()
    return {name: int(kib) * 1024 for name, kib in re.findall(r"(VmRSS|VmHWM):\s+(\d+)", status)}


def longest_stall():
    """The longest wait for an answer to `health`, while recurring jobs and an operator work."""
    waits, done = [], threading.Event()

    def probe():
        while not done.wait(0.01):
            asked = time.monotonic()
            control("health")
            waits.append(time.monotonic() - asked)

    (prober := threading.Thread(target=probe)).start()
    for call in ("status", "reload", "status"):
        control(call)
        scrape()
        time.sleep(STALL_SECONDS / 3)
    done.set()
    prober.join()
    return max(waits)


def scrape():
    urllib.request.urlopen(f"http://127.0.0.1:{HOST['metrics']['port']}/metrics").read()


def under_load(seconds, users):
    began = time.time()
    load = asyncio.run(traffic.Load(seconds, users).run())
    for action in ("start", "wake", "sleep", "lose-memory"):
        load[f"{action}_events"] = len(control("audit", action=action, since=began, limit=100_000))
    return load


def measure(ids, count, wakes, seconds, users):
    samples = {"sleepers": count, "wakes": {"few": [], "many": []}, "memory": [], "phases": phases}
    samples["stalls"] = {"few": [], "many": []}
    names = [(list(ids)[n % 2], f"user{n}@example.com") for n in range(count)]
    woken = names[:: (count // FEW - 1) | 1][:FEW]  # an odd step meets both tenants
    others = [name for name in names[:SMALL] if name not in woken][: SMALL - FEW]
    with phase("copies"):
        originals = {t: sleepers.Original(WORLDS / "first/instances" / ids[t]) for t in ids}
        for side, its_names in (("few", [*woken, *others]), ("many", names)):
            asyncio.run(sleepers.populate(WORLDS / side, originals, its_names))

    def turn(side):
        taken = samples["wakes"][side]
        while any(COMPARING in line for line in control("status")["warnings"]):
            time.sleep(SETTLE_SECONDS)  # Every row is looked at once after a start.
        for _ in range(wakes):
            taken.append(wake(*woken[len(taken) % FEW]))
        samples["stalls"][side] += [longest_stall() for _ in range(2)]

    # Turn by turn, so that the machine's moods fall on both sides alike.
    with phase("wakes"):
        for side in ("few", "many", "few"):
            with world(side):
                turn(side)
    with world("many"):
        turn("many")
        samples["memory"].append(memory(count))
        with phase("cost"):
            tenant, key = woken[0]
            name = f"{tenant}/sleeper/{key}"
            pid = control("wake", instance=name)["pid"]
            samples["cost"] = traffic.cost((tenant, "sleeper", key), pid)
            control("sleep", instance=name)
            samples["cipher"] = traffic.cipher_speed()
        with phase("load"):
            samples["load"] = under_load(seconds, users)
        samples["memory"].append(memory(count))
    return samples


def main(*counts):
    with phase("originals"):
        ids = start_originals()
    put_away("first")
    try:
        print(json.dumps(measure(ids, *counts)))
    finally:
        move(WORLDS / "first", STORAGE)
        sh(f"systemctl start {UNITS}")
        WORLDS.rename(STORAGE / "trash" / f"worlds-{time.time()}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
