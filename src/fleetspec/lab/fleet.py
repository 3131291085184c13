"""The files that a lab puts in its directory."""

import contextlib
import hashlib
import os
import secrets
import shutil
from pathlib import Path

from msgspec.structs import replace

from fleetspec.errors import UsageError
from fleetspec.images import cache
from fleetspec.lab import access, container, rootfs, state, vm
from fleetspec.lab.firecracker import Release
from fleetspec.lab.state import PRIVATE, Lab
from fleetspec.spec import releases, starter

_FLEET = "fleet.yaml"
_LOCK = "fleet.lock"
_AGENT = "notes/agent.py"
_KEY = "secrets/demo/key"
_ARCHIVE = f"{PRIVATE}/firecracker.tgz"

_TEMPLATE = """\
# Written by `fleetspec lab up`. `lab down` removes it, unless you have edited it.
version: 1
name: lab

firecracker:
{firecracker}
ssh:
  user: {user}
  key: {client_key}

hosts:
{hosts}
images:
  notes:
    debian:
      packages: [python3]
      copy: {{./notes: /app}}
    command: [python3, /app/agent.py]

tenants:
  demo:
    key: {{file: {tenant_key}}}
    agents:
      notes:
        image: notes
        suspend: interactive
"""


def refuse_foreign(directory: Path) -> None:
    names = ("*.yaml", "*.yml", "tenants", _LOCK, PRIVATE)
    if found := sorted(path.name for name in names for path in directory.glob(name)):
        raise UsageError(
            f"{directory}: it holds a fleet already ({', '.join(found)}); "
            "move that away, or give the lab another directory"
        )


def write(lab: Lab, release: Release) -> Lab:
    """Write the fleet. An agent or a key that is there already is used, and stays the user's."""
    directory = Path(lab.directory)
    wanted = {
        _AGENT: starter.NOTES_AGENT.read_bytes(),
        _KEY: f"{secrets.token_hex(32)}\n".encode(),
        "secrets/.gitignore": b"*\n",
        _FLEET: _spec(lab, release).encode(),
    }
    files = {name: data for name, data in wanted.items() if not os.path.lexists(directory / name)}
    lab = replace(lab, written={n: hashlib.sha256(data).hexdigest() for n, data in files.items()})
    lab.save()

    private = {
        f"{PRIVATE}/{name}": (lab.home / name).read_bytes()
        for name in (access.CLIENT_KEY, access.KNOWN_HOSTS, access.CONFIG)
    }
    private[f"{PRIVATE}/.gitignore"] = b"*\n"
    if release.archive:
        private[_ARCHIVE] = release.archive.read_bytes()
    if lab.made_directory:
        _give_to_caller(directory)
    for name, data in {**private, **files}.items():
        _create(directory / name, data, secret=name.startswith((PRIVATE, "secrets")))
    (directory / state.RUN_LINK).symlink_to(lab.home)
    return lab


def remove(lab: Lab) -> list[Path]:
    """Remove what `write` made, and return what had to stay: an edit, or what an edit needs."""
    directory = Path(lab.directory)
    present = [name for name in lab.written if (directory / name).is_file()]
    kept = [name for name in present if cache.sha256(directory / name) != lab.written[name]]
    if _FLEET in kept:
        kept = present
    elif _FLEET in present:
        present.append(_LOCK)
    for name in present:
        if name not in kept:
            (directory / name).unlink(missing_ok=True)
    if lab.written and (directory / PRIVATE).is_dir():
        shutil.rmtree(directory / PRIVATE)
    made = {directory / parent for name in lab.written for parent in Path(name).parents[:-1]}
    for path in sorted(made | ({directory} if lab.made_directory else set()), reverse=True):
        with contextlib.suppress(OSError):
            path.rmdir()
    return [directory / name for name in kept]


def _spec(lab: Lab, release: Release) -> str:
    firecracker = f'  version: "{release.version}"\n'
    if release.archive:
        firecracker += f'  archive: {_ARCHIVE}\n  sha256: "{cache.sha256(release.archive)}"\n'
    if flaw := releases.flaw(release.version):
        firecracker += (
            f"  # Never use this release outside a lab. It {flaw}.\n  allow_unsupported: true\n"
        )
    hosts, is_vm = "", lab.kind == "vm"
    for host in lab.hosts:
        last = f"peer_address: {vm.peer_address(host.name)}" if is_vm else "kvm: false"
        hosts += (
            f"  {host.name}:\n"
            f"    address: {host.address}\n"
            f"    ssh: {{port: {host.port}}}\n"
            f"    host_key: {host.host_key}\n"
            f"    capacity: {vm.CAPACITY if is_vm else container.CAPACITY}\n"
            f"    {last}\n"
        )
    keys = {"client_key": f"{PRIVATE}/{access.CLIENT_KEY}", "tenant_key": _KEY}
    return _TEMPLATE.format(firecracker=firecracker, user=rootfs.USER, hosts=hosts, **keys)


def _create(path: Path, data: bytes, *, secret: bool) -> None:
    for parent in reversed(path.parents):
        if not parent.exists():
            parent.mkdir(mode=0o700 if secret else 0o755)
            _give_to_caller(parent)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if secret else 0o644)
    with open(descriptor, "wb") as file:
        file.write(data)
    _give_to_caller(path)


def _give_to_caller(path: Path) -> None:
    """Give the path to the user who ran sudo, because only the lab itself needs root."""
    user, group = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    if user.isdecimal() and group.isdecimal():
        os.chown(path, int(user), int(group), follow_symlinks=False)
