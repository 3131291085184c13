"""The command as users get it: a wheel, installed outside the checkout."""

import re
import subprocess
import sys

from tests.support.command import CHECKOUT


def install(directory):
    """Install the wheel and only what it declares, at the pinned versions. Returns the command."""
    venv, constraints = directory / "venv", directory / "constraints.txt"
    pins = re.findall(r"^\S+==\S+", (CHECKOUT / "requirements/dev.txt").read_text(), re.MULTILINE)
    constraints.write_text("\n".join(pins))
    _python("hatchling", "build", "--target", "wheel", "--directory", directory)
    _python("venv", "--without-pip", venv)
    (wheel,) = directory.glob("*.whl")
    _python("pip", "--python", venv / "bin/python", "install", "-q", "-c", constraints, wheel)
    return venv / "bin/fleetspec"


def _python(module, *args):
    subprocess.run([sys.executable, "-m", module, *args], cwd=CHECKOUT, check=True, timeout=600)
