"""Commits a fleet, and compares it with an earlier revision."""

import json
import subprocess

from tests.support.specs import run


def git(directory, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=directory, text=True)


def commit(directory):
    git(directory, "add", ".")
    git(directory, "commit", "-qm", "Change", "--allow-empty")


def changes(fleet, against):
    result = run("diff", "-f", fleet, "--against", against, "--json")
    assert result.returncode == 0, result.stderr
    return [(c["kind"], c["agent"], *c["reasons"]) for c in json.loads(result.stdout)["changes"]]
