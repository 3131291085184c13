"""SSH into lab hosts: keys, client settings, and waiting for the first answer."""

import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from fleetspec.errors import FleetspecError
from fleetspec.images import tools
from fleetspec.lab import processes, rootfs
from fleetspec.lab.state import Host, Lab

CLIENT_KEY = "id_ed25519"
KNOWN_HOSTS = "known_hosts"
CONFIG = "ssh_config"
OWN_FILES = "own"

_BOOT_DEADLINE = 300
_CALL_DEADLINE = 60
_CRASH = re.compile(r"Kernel panic|Oops:")


def make_key(path: Path) -> str:
    """Write a key pair, and return the public half."""
    tools.run(
        "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path, doing="make a key"
    )
    return path.with_suffix(".pub").read_text().strip()


def make_identity(lab: Lab, name: str) -> str:
    """Write the files in which a host differs from the image, and return its public key."""
    own = lab.home / name / OWN_FILES
    (own / rootfs.HOST_KEY).parent.mkdir(parents=True)
    host_key = make_key(own / rootfs.HOST_KEY)
    shutil.copyfile(lab.home / f"{CLIENT_KEY}.pub", own / rootfs.AUTHORIZED_KEYS)
    (own / "etc/hostname").write_text(f"{name}\n")
    (own / "etc/hosts").write_text(f"127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {name}\n")
    for path in [own, *own.rglob("*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)
    (own / rootfs.HOST_KEY).chmod(0o600)
    return host_key


def write_client_settings(lab: Lab) -> None:
    keys = (f"{_known_as(host)} {host.host_key}\n" for host in lab.hosts)
    (lab.home / KNOWN_HOSTS).write_text("".join(keys))
    hosts = (f"Host {h.name}\n  HostName {h.address}\n  Port {h.port}\n" for h in lab.hosts)
    (lab.home / CONFIG).write_text(
        "".join(hosts) + "Host *\n"
        "  User root\n"
        f"  IdentityFile {lab.home / CLIENT_KEY}\n"
        "  IdentitiesOnly yes\n"
        "  IdentityAgent none\n"
        f"  UserKnownHostsFile {lab.home / KNOWN_HOSTS}\n"
        "  StrictHostKeyChecking yes\n"
        "  UpdateHostKeys no\n"
        "  KexAlgorithms curve25519-sha256\n"
        "  BatchMode yes\n"
        "  ConnectTimeout 45\n"
        "  ServerAliveInterval 15\n"
        "  ServerAliveCountMax 6\n"
        "  LogLevel ERROR\n"
    )


def ssh_command(lab: Lab, name: str, command: Sequence[str]) -> list[str]:
    """Build the ssh command. One argument is a shell line; several are a program and arguments."""
    line = list(command) if len(command) <= 1 else [shlex.join(command)]
    return ["ssh", "-F", str(lab.home / CONFIG), "--", lab.host(name).name, *line]


def wait_until_ready(lab: Lab, name: str, check: str) -> None:
    """Wait until the shell line `check` passes on the host."""
    deadline = time.monotonic() + _BOOT_DEADLINE
    said = ""
    while time.monotonic() < deadline:
        require_alive(lab, name)
        try:
            answer = subprocess.run(
                ssh_command(lab, name, [check]),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_CALL_DEADLINE,
            )
        except subprocess.TimeoutExpired:
            continue
        if answer.returncode == 0:
            return
        said = answer.stderr
        time.sleep(0.3)
    raise FleetspecError(
        f"{name}: not ready after {_BOOT_DEADLINE}s; try again with fewer hosts or a less busy "
        f"machine{tools.excerpt(_console(lab, name) + said)}"
    )


def require_alive(lab: Lab, name: str) -> None:
    alive = processes.running(lab.home / lab.host(name).name)
    console = _console(lab, name)
    if crash := _CRASH.search(console):
        cause = "its kernel crashed"
        console = "\n".join(console[crash.start() :].splitlines()[:10])
    elif not alive:
        cause = "it is not running"
    else:
        return
    raise FleetspecError(
        f"{name}: {cause}; run `fleetspec lab down`, then `lab up`{tools.excerpt(console)}"
    )


def _console(lab: Lab, name: str) -> str:
    path = lab.home / name / processes.CONSOLE
    return path.read_text(errors="replace") if path.exists() else ""


def _known_as(host: Host) -> str:
    return host.address if host.port == 22 else f"[{host.address}]:{host.port}"
