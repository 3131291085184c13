"""The agent frameworks' released packages, which scripts/framework-envs installs."""

import functools
import shutil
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


def copy_for_guest(name, target):
    """With bytecode in place of the sources, which an emulated guest would compile for minutes."""
    if not target.exists():
        shutil.copytree(packages(name), target, ignore=shutil.ignore_patterns("__pycache__"))
        subprocess.run([python(), "-m", "compileall", "-qb", target], check=True)
        for source in target.rglob("*.py"):
            source.unlink()
