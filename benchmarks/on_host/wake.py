"""Times wakes on the lab host itself, through the control socket. Prints its samples as JSON."""

import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from bare import Bare, exchange

SOCKET = "/run/fleetspec/control.sock"
# Lets background work end (the disk's hash, the trash), as it has before a real wake.
SETTLE_SECONDS = 2.5


def control(call, **request):
    status, answer = exchange(SOCKET, "POST", f"/v1/{call}", request)
    assert status == 200, answer
    return json.loads(answer)


def ask(instance, body=b"a note", target="/"):
    headers = {"Fleetspec-Instance": instance, "Fleetspec-Target": target}
    return exchange(SOCKET, "POST", "/v1/call", body, headers)


def cycle(instance, samples):
    """One sleep and one wake, with a write in it."""
    stored = control("sleep", instance=instance)["memory_bytes"]
    event = control("audit", instance=instance, action="sleep", limit=1)[0]
    time.sleep(SETTLE_SECONDS)
    started = time.monotonic()
    status, answer = ask(instance)
    woke = time.monotonic() - started
    assert status == 200, answer
    state = json.loads(answer)
    assert state["served"] == len(state["notes"]), "memory and disk disagree"
    samples.setdefault("wake", []).append(woke)
    samples.setdefault("pause", []).append(float(re.search(r"paused (\S+)", event["detail"])[1]))
    samples.setdefault("stored", []).append(stored)


def start(instance):
    status, answer = ask(instance)
    assert status == 200, answer


def herd(instances):
    for instance in instances:
        start(instance)
        control("sleep", instance=instance)
    time.sleep(SETTLE_SECONDS)

    def wake(instance):
        status, answer = ask(instance)
        right = status == 200 and json.loads(answer)["served"] == 2
        return None if right else f"{status} {answer.decode()}", time.monotonic() - started

    started = time.monotonic()
    with ThreadPoolExecutor(len(instances)) as pool:
        return list(pool.map(wake, instances))


def against_bare(runs, boots):
    samples = {"boot": [], "full": [], "bare": [], "warm": {}}
    with Bare("demo/warm", "/") as bare:
        start("demo/warm")
        # The two take turns, so that a change in the machine's load affects both alike.
        for run in range(runs):
            if run * boots % runs < boots:
                samples["boot"].append(bare.boot())
                bare.load()  # now it is cached
            cycle("demo/warm", samples["warm"])
            load, full = bare.load()
            samples["bare"].append(load)
            samples["full"].append(full)
    control("sleep", instance="demo/warm")
    return samples


def with_herd(runs, boots, herd_size):
    samples = against_bare(runs, boots)
    return samples | {"herd": herd([f"demo/herd/{n}" for n in range(1, herd_size + 1)])}


if __name__ == "__main__":
    measure = {"with_herd": with_herd, "against_bare": against_bare}[sys.argv[1]]
    print(json.dumps(measure(*map(int, sys.argv[2:]))))
