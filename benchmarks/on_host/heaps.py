"""Times the cycles of agents with large heaps, on the lab host. Prints its samples as JSON."""

import collections
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from bare import HOST, Bare
from wake import SETTLE_SECONDS, ask, control

MIB = 2**20
HEAP_MIB = 200
STORAGE = Path(HOST["storage"])
# A guest reports a sixteenth of its free memory every two seconds.
REPORTING_SECONDS = 45


def post(instance, target):
    status, answer = ask(instance, target=target)
    assert status == 200, answer
    return json.loads(answer)


def growing_to(mib):
    return f"/grow?mib={mib}&spare_mib=24"


class Subject:
    """An instance with a heap, which has had its first sleep and is awake again."""

    def __init__(self, name, heap_mib):
        self.name, self._heap_mib, self._served = name, heap_mib, 0
        self.samples = collections.defaultdict(list)
        post(name, growing_to(heap_mib))
        self.touch()
        self.cycle()
        self.samples = collections.defaultdict(list, first=[self.samples])

    def touch(self):
        self._served += 1
        assert post(self.name, "/touch") == {"blocks": self._heap_mib, "served": self._served}

    def cycle(self, meanwhile=lambda: None):
        before = transferred()
        self.samples["sleep"].append(timed(control, "sleep", instance=self.name))
        event = control("audit", instance=self.name, action="sleep", limit=1)[0]
        self.samples["pause"].append(float(re.search(r"paused (\S+)", event["detail"])[1]))
        time.sleep(SETTLE_SECONDS)
        await_compaction()
        meanwhile()
        self.samples["wake"].append(timed(self.touch))
        for name, then, now in zip(("read", "written"), before, transferred(), strict=True):
            self.samples[name].append(now - then)

    def stored_asleep(self):
        """Return the bytes of its disk and its sealed files, once background work has ended."""
        info = control("sleep", instance=self.name)
        time.sleep(SETTLE_SECONDS)
        await_compaction()
        usage = subprocess.check_output(["du", "-sB1", STORAGE / "instances" / info["id"]])
        return int(usage.split()[0])

    def erase(self):
        control("erasure", instance=self.name)


def timed(action, *arguments, **keywords):
    started = time.monotonic()
    action(*arguments, **keywords)
    return time.monotonic() - started


def transferred():
    """Return the bytes that the storage's device has read and written, with none left to write."""
    os.sync()
    device = STORAGE.stat().st_dev
    counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text()
    return [int(counters.split()[index]) * 512 for index in (2, 6)]


def await_compaction():
    while (STORAGE / "scratch/merged-layer").exists():
        time.sleep(SETTLE_SECONDS)


def forget_all():
    """Leave a wake only its sealed files, and none of them cached."""
    time.sleep(4 * SETTLE_SECONDS)
    for kept in (*STORAGE.glob("scratch/ready-*"), *STORAGE.glob("scratch/*.spare")):
        kept.unlink()
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")


def cold_wakes(subject, runs):
    subject.samples.clear()
    for _ in range(runs):
        subject.cycle(forget_all)
    return subject.samples["wake"]


def heavy(runs, cold_runs):
    subjects = {
        "heavy": Subject("demo/chat/heavy", HEAP_MIB),
        "light": Subject("demo/chat/light", 0),
    }
    samples = {"bare": [], "full": []}
    with Bare("demo/chat", "/touch", growing_to(HEAP_MIB), "/touch") as bare:
        bare.boot()
        bare.load()  # now it is cached
        # They take turns, so that a change in the machine's load affects all alike.
        for _ in range(runs):
            for subject in subjects.values():
                subject.cycle()
            for name, seconds in zip(("bare", "full"), bare.load(), strict=True):
                samples[name].append(seconds)
    samples |= {name: dict(subject.samples) for name, subject in subjects.items()}
    subjects["light"].erase()
    subject = subjects["heavy"]
    samples["cold"], samples["checkpoints"] = cold_wakes(subject, cold_runs), []
    for _ in range(2):
        subject.touch()
        samples["checkpoints"].append(control("checkpoint", instance=subject.name)["stored_bytes"])
    subject.erase()
    return samples


def cold(runs):
    return cold_wakes(Subject("demo/chat/heavy", HEAP_MIB), runs)


def freeing():
    subject = Subject("demo/chat/freeing", HEAP_MIB)
    post(subject.name, f"/write?mib={HEAP_MIB}")
    before = subject.stored_asleep()
    post(subject.name, "/free")
    time.sleep(REPORTING_SECONDS)
    after = subject.stored_asleep()
    assert post(subject.name, "/touch") == {"blocks": 0, "served": 3}
    subject.erase()
    return {"before": before, "after": after}


def growth(runs):
    subjects = {mib: Subject(f"demo/roomy/{mib}", mib) for mib in (64, 640)}
    for _ in range(runs):
        for subject in subjects.values():
            subject.cycle()
    for subject in subjects.values():
        subject.erase()
    return {mib: subject.samples for mib, subject in subjects.items()}


if __name__ == "__main__":
    measure = {each.__name__: each for each in (heavy, cold, freeing, growth)}[sys.argv[1]]
    print(json.dumps(measure(*map(int, sys.argv[2:]))))
