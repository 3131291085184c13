"""Seals 640 MiB of changed memory outside any emulator, in turns with `zstd` and `openssl`."""

import json
import os
import random
import re
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from fleetspec.scheduler.snapshots import digests, memory, overlay
from fleetspec.scheduler.snapshots.layers import LayerStore
from fleetspec.scheduler.system import files

MIB = 2**20
CHANGED = 640 * MIB
RUNS = 5
# It compresses on all cores, encrypts, hashes and syncs, as a seal does.
_LIMIT = """
set -o pipefail
zstd -q -1 -T0 --no-check -c {0}/changed | openssl enc -aes-256-ctr -K {1} -iv {2} |
    tee {0}/limit | openssl dgst -sha256
sync {0}/limit
"""


def timed(action, *arguments):
    os.sync()
    started = time.perf_counter()
    return action(*arguments), time.perf_counter() - started


def seal(work, store):
    """As in a sleep, find the pages that differ, and seal those."""
    blank, changed = overlay.Overlay(work / "template", None, []), work / "changed"
    dirty = overlay.absorb(blank, changed, changed, [], diff=True)
    return store.seal(overlay.Overlay(blank.loaded, changed, dirty), dirty, CHANGED)


def unseal(work, store, layer):
    files.clone(work / "template", work / "woken")
    memory.unseal([store.file(layer.file)], work / "woken")


def run_commands(work):
    line = _LIMIT.format(work, os.urandom(32).hex(), os.urandom(16).hex())
    subprocess.run(["bash", "-e", "-c", line], check=True, stdout=subprocess.DEVNULL)


def main(work):
    store, generator = LayerStore(work, os.urandom(32)), random.Random(1)
    with (work / "template").open("wb") as blank, (work / "changed").open("wb") as file:
        blank.truncate(CHANGED)
        for _ in range(CHANGED // files.PAGE):
            file.write(generator.randbytes(files.PAGE // 2) * 2)  # compresses to half
    seconds = {"seal": [], "unseal": [], "limit": []}
    for _ in range(RUNS):
        layer, took = timed(seal, work, store)
        seconds["seal"].append(took)
        seconds["unseal"].append(timed(unseal, work, store, layer)[1])
        seconds["limit"].append(timed(run_commands, work)[1])
        assert digests.of_sparse(work / "woken") == digests.of_sparse(work / "changed")
        for name in (layer.file, "woken", "limit"):
            (work / name).unlink()
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    native = {f"{name}_seconds": round(median(each), 3) for name, each in seconds.items()}
    return {
        "seal_over_limit": round(median(seconds["seal"]) / median(seconds["limit"]), 2),
        "native": native | {"peak_rss_mib": round(peak / 1024)},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        print(json.dumps(main(Path(directory))))
