"""The vm lab that tests/vm and tests/fleet share. It runs the command from a wheel, as users do.

`python -m tests.support.shared_lab DIR HOSTS` starts one in DIR/lab. Its command is in DIR/venv.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from tests.support import command, wheel
from tests.support.lab import REUSE, Lab

_LOGS = "journalctl -u fleetspec-scheduler -n 40 -o short-precise; dmesg | tail -n 15"


@contextlib.contextmanager
def running(hosts):
    """Use the lab that FLEETSPEC_TEST_LAB names, or else start one for the block."""
    with tempfile.TemporaryDirectory(prefix="fleetspec-test-") as work:
        program = command.PROGRAM if os.environ.get(REUSE) else wheel.install(Path(work))
        with Lab.running(Path(work, "lab"), hosts=hosts, program=program) as lab:
            yield lab


def attach_logs(report, lab):
    """The lab is gone by the time anyone reads a failure, so its logs go in the report."""
    for host in lab.hosts:
        with contextlib.suppress(Exception):
            report.sections.append((host, lab.ssh(host, _LOGS).stdout))


if __name__ == "__main__":
    work, hosts = Path(sys.argv[1]), sys.argv[2]
    program = wheel.install(work)
    command.fleetspec("lab", "up", work / "lab", "--hosts", hosts, timeout=1800, program=program)
