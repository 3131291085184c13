"""Puts LangGraph into the image of the part `actions`."""

import shutil
import subprocess

from tests.support import frameworks


def declare(lab, fleet, stack):
    packages = lab.directory / "actor/packages"
    if not packages.exists():
        # Bytecode in place of the sources: an emulated guest would compile them for minutes.
        no_caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(frameworks.packages("guest"), packages, ignore=no_caches)
        subprocess.run([frameworks.python(), "-m", "compileall", "-qb", packages], check=True)
        for source in packages.rglob("*.py"):
            source.unlink()
