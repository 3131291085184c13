"""The command as users get it: a wheel, installed outside the checkout."""

import re
import subprocess
import sys

from tests.support.command import CHECKOUT


def install(directory, source=CHECKOUT):
    """Install the wheel and only what it declares, at the pinned versions. Returns the command."""
    venv, constraints = directory / "venv", directory / "constraints.txt"
    pins = re.findall(r"^\S+==\S+", (source / "requirements/dev.txt").read_text(), re.MULTILINE)
    constraints.write_text("\n".join(pins))
    _python("hatchling", "build", "--target", "wheel", "--directory", directory, cwd=source)
    _python("venv", "--without-pip", venv)
    (wheel,) = directory.glob("*.whl")
    _python("pip", "--python", venv / "bin/python", "install", "-q", "-c", constraints, wheel)
    return venv / "bin/fleetspec"


def install_release(directory, commit):
    """The same for a released commit, which must be in this checkout's history."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=CHECKOUT)
    (source := directory / "source").mkdir()
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    return install(directory, source)


def _python(module, *args, cwd=CHECKOUT):
    subprocess.run([sys.executable, "-m", module, *args], cwd=cwd, check=True, timeout=600)
