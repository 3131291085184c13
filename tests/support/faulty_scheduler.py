"""Runs the real scheduler, and kills it at the step named in /run/fault. It runs on the lab host.

Each scheduler is a fork of this process, which has done the imports, so the next starts at once.
"""

import importlib
import os
import signal
import sys
from pathlib import Path

FAULT = Path("/run/fault")
LAUNCHER = Path("/etc/fleetspec/current/bin/fleetspec-host")


def die_if_asked(step):
    if FAULT.exists() and FAULT.read_text().strip() == step:
        FAULT.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


imports, _, start = LAUNCHER.read_text().rstrip().rpartition("\n")
exec(imports)
importlib.import_module("fleetspec.scheduler.system.failpoints").handlers.append(die_if_asked)
while child := os.fork():
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
        sys.exit(1)
exec(start)
