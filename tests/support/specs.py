"""Small specs for the tests that need no host."""

import contextlib
import copy
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from fleetspec import spec
from fleetspec.cli.main import main
from fleetspec.contract.host import Artifacts
from fleetspec.images import container
from fleetspec.placement.placer import place
from fleetspec.render.desired import desired_hosts
from fleetspec.spec import git
from tests.support.command import CHECKOUT

ARTIFACTS = Artifacts(
    firecracker="fc-1", guest="guest-1", scheduler="sched-1", libraries="lib-1", stores="stores-1"
)

# Tests count on these line numbers, and append to the agent.
TEXT = """\
version: 1
name: shop
hosts:
  alpha:
    address: alpha.example
    capacity: {vcpus: 4, memory: 8GiB, disk: 100GiB}
images:
  web: {debian: {packages: [busybox]}, command: [busybox, httpd]}
tenants:
  sales:
    key: {env: SALES_KEY}
    agents:
      clerk:
        image: web
"""


def with_agent(*lines):
    """TEXT with more keys for its agent, from line 15."""
    return TEXT + "".join(f"        {line}\n" for line in lines)


def host(name, **keys):
    capacity = {"vcpus": 4, "memory": "8GiB", "disk": "100GiB"} | keys.pop("capacity", {})
    return {"address": f"{name}.example", "capacity": capacity, **keys}


def document(agents=None, hosts=("alpha",), tenant=None, **sections):
    """A spec as data. `hosts` is names, or a mapping; each agent gets the image `web`."""
    agents = {"clerk": {}} if agents is None else agents
    return copy.deepcopy(
        {
            "version": 1,
            "name": "shop",
            "hosts": hosts if isinstance(hosts, dict) else {name: host(name) for name in hosts},
            "images": {"web": {"debian": {"packages": ["busybox"]}, "command": ["httpd"]}},
            "tenants": {
                "sales": {
                    "key": {"env": "SALES_KEY"},
                    "agents": {name: {"image": "web", **keys} for name, keys in agents.items()},
                    **(tenant or {}),
                }
            },
            **sections,
        }
    )


def write(directory, content, name="fleet.yaml"):
    """Write bytes, text or data as a spec file, and return the directory."""
    if not isinstance(content, str | bytes):
        content = json.dumps(content, indent=1, ensure_ascii=False)
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def load(content):
    with tempfile.TemporaryDirectory() as directory:
        return spec.load(write(Path(directory), content))


def problems(content):
    """(line, message) of each problem of a spec that must not load."""
    with pytest.raises(spec.SpecError) as caught:
        load(content)
    return [(problem.position.line, problem.message) for problem in caught.value.problems]


def clerk(content):
    return load(content).tenants["sales"].agents["clerk"]


def image_names(fleet):
    images = {
        name: container.name(image, pin="") if image.oci else f"image-{name}"
        for name, image in fleet.images.items()
    }
    return images | {key: git.artifact_name(key, commit="") for key in fleet.repositories}


def desired(content, lock=None):
    fleet = load(content)
    return desired_hosts(fleet, place(fleet, lock), ARTIFACTS, image_names(fleet))


def run(*arguments):
    """Run the command in this process, which is much quicker than starting one."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["fleetspec", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    printed = out.buffer.getvalue().decode()
    return subprocess.CompletedProcess(arguments, ended.value.code, printed, err.getvalue())


def tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def shared(name):
    path = CHECKOUT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is not beside this checkout")
    return path
