"""Recipes with `pip`, `npm` and `run`, built for real and run in a chroot."""

import json
import shutil
import subprocess

import pytest

from fleetspec import images, spec
from fleetspec.contract import layout
from fleetspec.errors import FleetspecError
from tests.support.command import CHECKOUT
from tests.support.lab import AGENTS
from tests.support.specs import document, write

pytestmark = pytest.mark.full

SECRET = "planted-build-secret"


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Build a recipe around ./app, and return a function that runs a shell line in its image."""
    monkeypatch.setenv("BUILD_TOKEN", SECRET)
    monkeypatch.setenv("SALES_KEY", "planted-tenant-key")

    def build(**recipe):
        image = {"debian": {**recipe, "copy": {"./app": "/app"}}, "command": ["x"]}
        image |= {"workdir": "/app", "build_secrets": {"TOKEN": {"env": "BUILD_TOKEN"}}}
        fleet = spec.load(write(tmp_path, document(images={"web": image})))
        pins = images.pins.resolve(fleet, {})
        name = images.artifact_names(fleet, pins)[1]["web"]
        (root := tmp_path / name).mkdir()
        unpack = f'tar -xf "$0" && sqfs2tar {layout.IMAGE_DRIVE} | tar -x && mknod dev/null c 1 3'
        subprocess.run(
            ["sh", "-c", unpack, images.build(fleet, name, pins=pins)], cwd=root, check=True
        )
        return lambda line: subprocess.check_output(["chroot", root, "sh", "-c", line], text=True)

    return build


def test_pip_installs_for_the_guests_python_once(build, tmp_path):
    shutil.copytree(CHECKOUT / "examples/chat", tmp_path / "app")
    with (tmp_path / "app/requirements.txt").open("a") as requirements:
        requirements.write(f"-r more.txt\n# {tmp_path}\n")  # No earlier run has cached this.
    write(tmp_path, 'absent-package==1 ; python_version < "3.13"', "app/more.txt")
    installed_at = "stat -c %y /usr/local/bin/uvicorn"
    run = build(pip="./app/requirements.txt")
    assert run("cd /app && python3 -c 'import main; print(main.app.title)'") == "FastAPI\n"
    assert "cpython-313" in run("ls /usr/local/lib/python3.13/dist-packages/httpx/__pycache__")
    assert run("ls -A /tmp; ls /etc/resolv.conf /etc/hostname 2>&-; true") == ""
    write(tmp_path, "changed = True", "app/main.py")
    again = build(pip="./app/requirements.txt")
    assert (again("cat /app/main.py"), again(installed_at)) == ("changed = True", run(installed_at))

    write(tmp_path, "fastapi==0.0.0.404", "app/requirements.txt")
    with pytest.raises(FleetspecError, match=r"(?s)web: `pip` failed.*No matching distribution"):
        build(pip="./app/requirements.txt")


def test_npm_installs_modules_that_any_script_finds(build, tmp_path):
    shutil.copytree(AGENTS / "node", tmp_path / "app")
    script = "node -p 'require(`ms`)(`2s`)' > built"
    settings = json.loads((tmp_path / "app/package.json").read_text())
    write(tmp_path, settings | {"scripts": {"build": script}}, "app/package.json")
    run = build(packages=["bubblewrap", "procps"], npm="./app", run=["npm run build"])
    assert run("cat /app/built; ls /node_modules").split() == ["2000", "ms"]


def test_run_gets_the_code_and_the_build_secrets_and_no_other_variable(build, tmp_path):
    write(tmp_path, "it's $here", "app/a file")
    steps = ['cp "a file" copy\necho ${#TOKEN} > length', "env | cut -d= -f1 > names"]
    run = build(run=steps)
    assert run("cat /app/copy /app/length") == f"it's $here{len(SECRET)}\n"
    assert "SALES_KEY" not in run("cat /app/names")
    with pytest.raises(FleetspecError, match="wrote the secret TOKEN into '/app/settings'"):
        build(run=["echo $TOKEN > settings"])
    with pytest.raises(FleetspecError) as said:
        build(run=["echo earlier", "echo $TOKEN is wrong; false", "echo later"])
    assert str(said.value).endswith(
        "false) failed; fix that, and try again. Its output:\n  [secret] is wrong"
    )
