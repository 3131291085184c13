"""Seals and unseals this many MiB of changed memory, outside any emulator. Prints JSON."""

import json
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path

from fleetspec.scheduler.snapshots import digests, memory

MIB = 2**20
GUEST_MEMORY = 1024 * MIB


def main(changed_mib):
    key, generator = os.urandom(32), random.Random(1)
    with tempfile.TemporaryDirectory() as work:
        template, changed, sealed, woken = (Path(work, name) for name in "tcsw")
        with template.open("wb") as blank, changed.open("wb") as file:
            blank.truncate(GUEST_MEMORY)
            for _ in range(changed_mib * MIB // 4096):
                file.write(generator.randbytes(2048) * 2)  # compresses to half
            os.fsync(file.fileno())
        layers = memory.Layers(template, template, [], changed, [(0, changed_mib * MIB)])
        started = time.perf_counter()
        payload = memory.seal(layers, sealed, key)
        between = time.perf_counter()
        digests.require(sealed, payload.sha256)
        memory.unseal(sealed, key, template, woken)
        ended = time.perf_counter()
        peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
        assert list(map(hash, digests.blocks(woken))) == list(map(hash, digests.blocks(changed)))
    times = {
        "seal_seconds": round(between - started, 3),
        "unseal_seconds": round(ended - between, 3),
    }
    print(json.dumps({**times, "peak_rss_mib": round(peak / 1024)}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
