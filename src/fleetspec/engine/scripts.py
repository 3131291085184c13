"""Builds the command lines that run the scripts in shell/ on a host."""

import functools
import re
import shlex
from pathlib import Path
from urllib.parse import quote

from fleetspec.contract import control, layout
from fleetspec.planning.release import DIGEST_KEY, MANIFEST
from fleetspec.ssh.control import actor

# How long a host waits for an operator who has gone silent, in seconds.
PATIENCE = 60


def script(name: str, *arguments: str) -> list[str]:
    """Return the command line that runs `shell/NAME.sh`."""
    return ["bash", "-c", _source(name), f"fleetspec-{name}", *arguments]


@functools.cache
def _source(name: str) -> str:
    """A script can use the variables below, and every text constant of contract/layout.py."""
    variables = {key: value for key, value in vars(layout).items() if isinstance(value, str)} | {
        "ACTOR_HEADER": f"{control.ACTOR_HEADER}: {quote(actor(), safe='@')}",
        "APPLIED": layout.APPLIED_FILE,
        "DIGEST_KEY": DIGEST_KEY,
        "FIREWALL_RULES": "/etc/fleetspec-firewall.nft",
        "FIREWALL_UNIT": "fleetspec-firewall.service",
        "GUARD_SCRIPT": "/run/fleetspec-revert.sh",
        "GUARD_UNIT": "fleetspec-revert.service",
        "MANIFEST": MANIFEST,
        "PACKAGES": " ".join(layout.PACKAGES),
        "PATIENCE": str(PATIENCE),
        "PREVIOUS": f"{layout.CONFIG_ROOT}/previous",
        "SEAL": ".seal",
        "STEP_LOCK": "/run/fleetspec-step.lock",
        "UNITS": " ".join(layout.UNITS),
    }
    directory = Path(__file__).with_name("shell")
    body = (directory / "common.sh").read_text() + (directory / f"{name}.sh").read_text()
    # sudo logs every command line, so it carries no more than it needs.
    body = re.sub(r"(?m)^ *#.*\n", "", body)
    used = sorted(variables.keys() & set(re.findall(r"\$([A-Z_]+)", body)))
    return "".join(f"{key}={shlex.quote(variables[key])}\n" for key in used) + body
