"""Builds the command lines that run the scripts in shell/ on a host."""

import functools
import re
import shlex
from pathlib import Path
from urllib.parse import quote

from fleetspec.contract import control, layout
from fleetspec.planning.release import APPLIED, DIGEST_KEY, MANIFEST
from fleetspec.ssh.control import actor

# How long a host waits for an operator who has gone silent, in seconds.
PATIENCE = 60


def script(name: str, *arguments: str) -> list[str]:
    """Return the command line that runs `shell/NAME.sh`."""
    return ["bash", "-c", _source(name), f"fleetspec-{name}", *arguments]


@functools.cache
def _source(name: str) -> str:
    variables = {
        "ACTOR_HEADER": f"{control.ACTOR_HEADER}: {quote(actor(), safe='@')}",
        "AGENT_FILE": layout.AGENT_FILE,
        "APPLIED": APPLIED,
        "APPLY_LOCK": layout.APPLY_LOCK,
        "CHECKSUMS": layout.CHECKSUMS,
        "CONFIG_ROOT": layout.CONFIG_ROOT,
        "CONTROL_SOCKET": layout.CONTROL_SOCKET,
        "CURRENT": layout.CURRENT,
        "DIGEST_KEY": DIGEST_KEY,
        "GUARD_SCRIPT": "/run/fleetspec-revert.sh",
        "GUARD_UNIT": "fleetspec-revert.service",
        "HOST_FILE": layout.HOST_FILE,
        "MANIFEST": MANIFEST,
        "PACKAGES": " ".join(layout.PACKAGES),
        "PATIENCE": str(PATIENCE),
        "PREVIOUS": f"{layout.CONFIG_ROOT}/previous",
        "RELEASES": layout.RELEASES,
        "RELEASE_SECRETS": layout.RELEASE_SECRETS,
        "SCHEDULER_UNIT": layout.SCHEDULER_UNIT,
        "SEAL": ".seal",
        "SOCKET_UNIT": layout.SOCKET_UNIT,
        "STEP_LOCK": "/run/fleetspec-step.lock",
        "UNITS": " ".join(layout.UNITS),
        "VMS_CGROUP": layout.VMS_CGROUP,
        "VMS_UNIT": layout.VMS_UNIT,
    }
    directory = Path(__file__).with_name("shell")
    body = (directory / "common.sh").read_text() + (directory / f"{name}.sh").read_text()
    # sudo logs every command line, so it carries no more than it needs.
    body = re.sub(r"(?m)^ *#.*\n", "", body)
    used = [
        f"{key}={shlex.quote(value)}\n" for key, value in variables.items() if f"${key}" in body
    ]
    return "".join(used) + body
