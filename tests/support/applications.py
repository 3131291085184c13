"""The example applications, each with its client installed from a package."""

import os
import shutil
import subprocess
import sys

from tests.support import operator_tools
from tests.support.command import CHECKOUT

OUTPUT = "copy:\n  buy milk\n  an experiment\nrestored:\n  buy milk\nleft: 0\n"


def install(directory):
    """Return the command of each language's application."""
    env = os.environ | operator_tools.environment(directory, first=True)

    def run(*command, cwd=directory):
        subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.DEVNULL)

    ignored = shutil.ignore_patterns("node_modules", "dist", "__pycache__")
    clients = shutil.copytree(CHECKOUT / "clients", directory / "clients", ignore=ignored)
    alone = ("--no-deps", "--no-build-isolation", "--no-index", "--root-user-action=ignore")
    run(sys.executable, "-m", "pip", "install", "-q", *alone, "--target=site", clients / "python")
    quiet, package = ("--silent", "--no-audit", "--no-fund"), clients / "typescript"
    run("npm", "ci", *quiet, cwd=package)
    run("npm", "pack", *quiet, cwd=package)
    (directory / "package.json").write_text("{}")
    run("npm", "install", *quiet, "--offline", *package.glob("*.tgz"))
    example = shutil.copy(CHECKOUT / "examples/application.mts", directory)
    options = ("--strict", "--skipLibCheck", "--module", "nodenext", "--target", "es2022")
    tour = shutil.copy(CHECKOUT / "tests/support/workspace_tour.mts", directory)
    run(package / "node_modules/.bin/tsc", *options, example, tour)
    python = ["env", f"PYTHONPATH={directory / 'site'}", sys.executable]
    return {
        "python": [*python, CHECKOUT / "examples/application.py"],
        "typescript": [operator_tools.program("node"), directory / "application.mjs"],
        "workspace": [operator_tools.program("node"), directory / "workspace_tour.mjs"],
    }


def run(command, key, env):
    done = subprocess.run([*command, key], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
