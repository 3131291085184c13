"""The agent frameworks' released packages, which scripts/framework-envs installs."""

import functools
import subprocess
from pathlib import Path

from tests.support.command import CHECKOUT


@functools.cache
def _directory():
    script = CHECKOUT / "scripts/framework-envs"
    return Path(
        subprocess.run(script, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    )


def python():
    return _directory() / "python/bin/python"


def packages(name):
    return _directory() / name
