"""Runs programs that know only E2B's released SDKs, pointed at an ingress on loopback."""

import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from tests.support import frameworks, operator_tools

PROGRAMS = Path(__file__).with_name("e2b_programs")


def environment(url, token):
    assert urlsplit(url).hostname.startswith("127.")
    own = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": token}
    return {"PATH": os.environ["PATH"], "E2B_DOMAIN": f"localhost:{urlsplit(url).port}", **own}


def run_python(code, env, *arguments):
    env = env | {"PYTHONPATH": str(frameworks.packages("e2b"))}
    return _run([frameworks.python(), "-c", code, *map(str, arguments)], env)


def run_javascript(directory, env):
    copy = shutil.copytree(PROGRAMS, directory / "programs")
    tools = os.environ | operator_tools.environment(directory, first=True)
    options = ["--silent", "--no-audit", "--no-fund", "--ignore-scripts"]
    subprocess.run(["npm", "ci", *options], cwd=copy, env=tools, check=True)
    return _run([operator_tools.program("node"), copy / "tour.mjs"], env)


def _run(command, env):
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
