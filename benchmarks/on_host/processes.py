"""Writes down which instances have a process, from the kernel and not from the scheduler."""

import contextlib
import json
import sys
import time
from pathlib import Path

cgroup, log_path = sys.argv[1:]
with open(log_path, "w", buffering=1) as log:
    before = time.time()
    while True:
        time.sleep(0.2)
        running = []
        for members in Path("/sys/fs/cgroup", cgroup).glob("*/cgroup.procs"):
            with contextlib.suppress(OSError):
                running += [members.parent.name] * bool(members.read_text())
        now = time.time()
        print(json.dumps([now, now - before, running]), file=log)
        before = now
