"""Reads a container image's settings, such as its command, environment and user."""

import json
import signal
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

IMAGE = Path("/mnt/image")
DEFAULT_PORT = 8080
NO_PORT = 0

_SETTINGS = ".fleetspec-image.json"
_SDK = "/run/fleetspec/python"
_NODE_SDK = f"{_SDK}/fleetspec/guest/node"
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class User:
    uid: int = 0
    gid: int = 0
    groups: tuple[int, ...] = ()
    home: str = "/root"


@dataclass(frozen=True)
class HealthCheck:
    command: list[str]
    timeout: float


@dataclass(frozen=True)
class Program:
    command: list[str]
    env: dict[str, str]
    workdir: str
    user: User
    volumes: tuple[str, ...] = ()
    stop_signal: int = signal.SIGTERM
    exposed: tuple[int, ...] = ()
    health_check: HealthCheck | None = None
    is_container: bool = False

    def ports(self, declared: int) -> list[int]:
        """Where to look for the agent, unless the spec names its port."""
        if declared != DEFAULT_PORT or declared in self.exposed or not self.exposed:
            return [declared]
        return [declared, min(self.exposed)]


def program(boot: dict[str, Any], image: Path = IMAGE) -> Program:
    """Merge the image's settings with the spec's, which take precedence."""
    own = json.loads(_read(image / _SETTINGS) or "{}")
    return Program(
        command=boot["command"] or own.get("command", []),
        env={**own.get("env", {}), **boot["env"]},
        workdir=boot["workdir"] or own.get("workdir") or "/",
        user=find_user(own["user"], image) if own.get("user") else User(),
        volumes=tuple(own.get("volumes", ())),
        stop_signal=own.get("stop_signal", signal.SIGTERM),
        exposed=tuple(own.get("exposed", ())),
        health_check=HealthCheck(**own["health_check"]) if own.get("health_check") else None,
        is_container=bool(own),
    )


def find_user(written: str, image: Path) -> User:
    """Resolve USER[:GROUP], each a name or a number, as container runtimes do."""
    name, _, group = written.partition(":")
    accounts, groups = _table(image / "etc/passwd", 6), _table(image / "etc/group", 4)
    account = next((entry for entry in accounts if name in (entry[0], entry[2])), None)
    if account is None:
        if not name.isdigit():
            raise ValueError(f"the image's user {name!r} is not in its /etc/passwd")
        account = ["", "", name, "0", "", "/"]
    if not group:
        others = (
            int(entry[2]) for entry in groups if account[0] in filter(None, entry[3].split(","))
        )
        return User(int(account[2]), int(account[3]), tuple(others), account[5] or "/")
    gid = next((entry[2] for entry in groups if entry[0] == group), group)
    if not gid.isdigit():
        raise ValueError(f"the image's group {group!r} is not in its /etc/group")
    return User(int(account[2]), int(gid), (), account[5] or "/")


def names(root: Path) -> tuple[dict[int, str], dict[int, str]]:
    """Return the names of the users and of the groups, by their numbers."""
    users, groups = (
        {int(entry[2]): entry[0] for entry in reversed(_table(root / table, 3))}
        for table in ("etc/passwd", "etc/group")
    )
    return users, groups


def _table(path: Path, columns: int) -> list[list[str]]:
    entries = (line.split(":") for line in _read(path).splitlines())
    return [entry for entry in entries if len(entry) >= columns and entry[2].isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except FileNotFoundError:
        return ""


def with_environment(program: Program, overrides: dict[str, str]) -> Program:
    """Add the variables that every program in a guest needs, and then `overrides`."""
    env = {"PATH": _PATH, "HOME": program.user.home, **program.env}
    env["PYTHONPATH"] = ":".join(filter(None, [env.get("PYTHONPATH"), _SDK]))
    env["NODE_PATH"] = ":".join(filter(None, [env.get("NODE_PATH"), _NODE_SDK]))
    return replace(program, env=env | overrides)
