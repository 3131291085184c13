"""Runs the real scheduler, with a fault at the step named in /run/fault. It runs on the lab host.

Each scheduler is a fork of this process, which has done the imports, so the next starts at once.
"""

import importlib
import os
import signal
import sys
from pathlib import Path

FAULT = Path("/run/fault")
LAUNCHER = Path("/etc/fleetspec/current/bin/fleetspec-host")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def starve_vcpus():
    """The VM has loaded and its API answers, but the guest never gets to run."""
    for process in Path("/sys/fs/cgroup/system.slice/fleetspec-vms.service").glob(
        "*/cgroup.freeze"
    ):
        if process.parent.name != "holder":
            process.write_text("1")


def strike(reached):
    if FAULT.exists():
        fault, step = FAULT.read_text().split()
        if reached == step:
            FAULT.unlink()
            {"die": die, "starve": starve_vcpus}[fault]()


imports, _, start = LAUNCHER.read_text().rstrip().rpartition("\n")
exec(imports)
importlib.import_module("fleetspec.scheduler.system.failpoints").handlers.append(strike)
while child := os.fork():
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
        sys.exit(1)
exec(start)
