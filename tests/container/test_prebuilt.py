"""The example workflow builds a fleet's artifacts, and a machine that cannot build applies them."""

import os
import shutil

import pytest
import yaml

from tests.container.harness import footprint
from tests.support import command
from tests.support.lab import Lab

pytestmark = pytest.mark.full

HOST = "lab-1"
WORKFLOW = command.CHECKOUT / "inventories/github-review.yml.example"


@pytest.fixture
def bare(tmp_path):
    with Lab.running(tmp_path / "lab", kind="container") as lab:
        yield lab


def build_as_the_workflow_does(fleet, folder):
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["artifacts"]["steps"]
    path = f"{command.PROGRAM.parent}:{os.environ['PATH']}"
    env = {"FLEETSPEC_FLEET": str(fleet), "PATH": path, "UPDATE": "true"}
    for line in (step["run"] for step in steps if "fleetspec " in step.get("run", "")):
        line = line.replace("/tmp/artifacts", str(folder))
        command.fleetspec("-ec", line, program="sh", env=env, timeout=900)


def test_another_architecture_without_apt_applies_what_ci_built(bare, tmp_path):
    folder, programs, cache = tmp_path / "artifacts", tmp_path / "bin", tmp_path / "cache"
    programs.mkdir()
    for name in ("git", "ssh"):
        (programs / name).symlink_to(shutil.which(name))
    setarch = shutil.which("setarch")

    def operator(*words, check=True):
        env = {"PATH": str(programs), "XDG_CACHE_HOME": str(cache)}
        line = ("i686", command.PROGRAM, *words, "-f", bare.directory)
        return command.fleetspec(*line, program=setarch, env=env, timeout=600, check=check)

    assert "this machine has no apt" in operator("apply", "--yes", check=False).stderr
    build_as_the_workflow_does(bare.directory, folder)

    before = footprint(bare)
    refused = operator("apply", "--yes", check=False)
    assert "this machine is Linux on i686; run `fleetspec build --out DIR`" in refused.stderr
    (tar,) = folder.glob("scheduler-*.tar")
    whole = tar.read_bytes()
    tar.write_bytes(whole[:-512])
    refused = operator("apply", "--yes", "--artifacts", folder, check=False)
    assert f"{tar}: its SHA-256 is not the one" in refused.stderr
    assert footprint(bare) == before

    tar.write_bytes(whole)
    assert "Building" not in operator("apply", "--yes", "--artifacts", folder).stdout
    assert not cache.exists()
    planned = operator("plan", "--check")
    assert planned.stdout.endswith("No changes.\n") and "would stop" not in planned.stderr
    assert ", 0 failed" in operator("verify").stdout
