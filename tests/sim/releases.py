"""Renders a spec with the real planner, and puts its releases and artifacts where hosts look."""

import functools
import hashlib
import json
import os
import tempfile
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.placement.placer import place
from fleetspec.render.desired import desired_hosts
from tests.support import specs

_ARTIFACT_FILES = {
    specs.ARTIFACTS.firecracker: (layout.FIRECRACKER, layout.JAILER),
    specs.ARTIFACTS.guest: (layout.KERNEL, layout.INITRD, layout.SYSTEM_DRIVE),
}
# Forked workers share this directory, and their parent removes it when it exits.
_TEMPORARY = tempfile.TemporaryDirectory(
    prefix="fleetspec-sim-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None
)


def workspace():
    """Every simulation of a process runs in this directory, so they can share their releases."""
    return Path(_TEMPORARY.name, str(os.getpid()), "hosts")


def storage_of(host):
    return workspace() / host / "storage"


def render(spec, secrets):
    """Return each host's release directory, and the names of the image artifacts."""
    return _render(json.dumps(spec), json.dumps(secrets), os.getpid())


@functools.cache
def _render(spec, secrets, _pid):
    fleet = specs.load(json.loads(spec))
    return write(fleet, json.loads(secrets), place(fleet))


def write(fleet, secrets, placement, coming=None):
    """A secret is `{env: NAME}` in the spec. One that `secrets` lacks gets a fixed value."""
    images, directories = specs.image_names(fleet), {}
    for name, host in desired_hosts(fleet, placement, specs.ARTIFACTS, images, coming).items():
        files = {path: file.content for path, file in host.files.items()}
        for path, secret in host.secrets.items():
            variable = secret.source[0]
            files[path] = secrets.get(variable, variable.ljust(32, "-")).encode()
        files[layout.ALERT_WEBHOOK_FILE] = b"http://127.0.0.1:9/alerts"
        digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16]
        files[layout.RELEASE_FILE] = json.dumps({"digest": digest}).encode()
        config = json.loads(files[layout.HOST_FILE]) | {"storage": str(storage_of(name))}
        files[layout.HOST_FILE] = json.dumps(config).encode()
        files[layout.APPLIED_FILE] = b'{"commit": null, "actor": "simulator", "at": 0}'
        directories[name] = workspace().with_name("releases") / digest
        for path, content in files.items():
            (directories[name] / path).parent.mkdir(parents=True, exist_ok=True)
            (directories[name] / path).write_bytes(content)
    return directories, tuple(images.values())


def push_artifacts(storage, images):
    """Each file holds its artifact's name, from which a fake guest knows its image."""
    for name, files in (_ARTIFACT_FILES | dict.fromkeys(images, (layout.IMAGE_DRIVE,))).items():
        directory = Path(layout.artifacts_dir(str(storage)), name)
        if not directory.exists():
            directory.mkdir(parents=True)
            digest = hashlib.sha256(name.encode()).hexdigest()
            for file in files:
                (directory / file).write_text(name)
            (directory / layout.CHECKSUMS).write_text("".join(f"{digest}  {f}\n" for f in files))
