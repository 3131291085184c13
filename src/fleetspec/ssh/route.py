"""The hops to a host: the spec's settings, and ~/.ssh/config where the spec is silent."""

import getpass
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from fleetspec.spec import Host
from fleetspec.ssh import known_hosts
from fleetspec.ssh.errors import HostError, printable

MAX_JUMPS = 8
DEFAULT_KEYS = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")
USER_KNOWN_HOSTS = "~/.ssh/known_hosts"
SYSTEM_KNOWN_HOSTS = "/etc/ssh/ssh_known_hosts"
JUMP = re.compile(
    r"(?:ssh://)?(?:(?P<user>\S+)@)?(?P<address>\[[^\]\s]+\]|[^\s:@]+)(?::(?P<port>\d{1,5}))?"
)

Options = dict[str, list[str]]


@dataclass(frozen=True)
class Hop:
    address: str
    port: int
    user: str
    key_files: tuple[Path, ...]
    any_agent_key: bool  # false: the agent is asked only for the keys in key_files
    agent_socket: str | None
    entry: str  # its name in a known_hosts file
    host_keys: tuple[known_hosts.KnownKey, ...]
    known_hosts_file: Path
    proxy_command: str | None
    is_jump: bool

    def __str__(self) -> str:
        place = f"{self.address} port {self.port}"
        return f"the jump host {place}" if self.is_jump else place


def local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())  # CI containers may run as a uid with no name


def route_to(host: Host) -> list[Hop]:
    """Jump hosts first, the host itself last."""
    options = _options(host, host.address, host.ssh.user, host.ssh.port)
    jumps = host.ssh.jump or _first(options, "proxyjump")
    return [*_jumps(host, jumps, depth=0), _hop(host, options, is_jump=False)]


def _jumps(host: Host, chain: str | None, depth: int) -> list[Hop]:
    if not chain or chain == "none":
        return []
    if depth >= MAX_JUMPS:
        raise HostError(
            host.name, f"its jump hosts nest more than {MAX_JUMPS} deep; look for a ProxyJump loop"
        )
    hops: list[Hop] = []
    for text in chain.split(","):
        jump = JUMP.fullmatch(text.strip())
        if jump is None or not 0 < int(jump["port"] or 22) < 65536:
            raise HostError(host.name, f"{text!r} is no jump host; write [USER@]HOST[:PORT]")
        port = int(jump["port"]) if jump["port"] else None
        options = _options(host, jump["address"].strip("[]"), jump["user"], port)
        if not jump["user"] and host.ssh.user and _first(options, "user") == local_user():
            options["user"] = [host.ssh.user]
        if not hops:
            hops += _jumps(host, _first(options, "proxyjump"), depth + 1)
        hops.append(_hop(host, options, is_jump=True))
    return hops


def _options(host: Host, address: str, user: str | None, port: int | None) -> Options:
    defaults = {
        "host": [address],
        "hostname": [address],
        "user": [user or local_user()],
        "port": [str(port or 22)],
        "identityfile": list(DEFAULT_KEYS),
    }
    config = Path("~/.ssh/config").expanduser()
    if not config.is_file():
        return defaults
    # Only OpenSSH itself knows all of Include and Match. With -G it connects to nothing.
    command = ["ssh", "-G", "-F", str(config)]
    command += ["-l", user] if user else []
    command += ["-p", str(port)] if port else []
    try:
        answer = subprocess.run(
            [*command, "--", address], stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(
            host.name, f"cannot read {config} with `ssh -G` ({error}); install OpenSSH's client"
        ) from None
    if answer.returncode:
        raise HostError(host.name, f"cannot use {config}; mend it: {printable(answer.stderr)}")
    options: Options = {}
    for line in answer.stdout.decode(errors="replace").splitlines():
        key, _, value = line.partition(" ")
        options.setdefault(key, []).append(value)
    options["host"] = [address]
    # OpenSSH expands ~ from the password file; the rest of this module goes by $HOME.
    if "userknownhostsfile" in options:
        options["userknownhostsfile"].append(USER_KNOWN_HOSTS)
    return defaults | options


def _first(options: Options, key: str) -> str | None:
    value = options.get(key, ["none"])[0]
    return None if value == "none" else value


def _hop(host: Host, options: Options, *, is_jump: bool) -> Hop:
    address, user, port = options["hostname"][0], options["user"][0], int(options["port"][0])
    tokens = {"h": address, "r": user, "p": str(port), "n": options["host"][0]}
    tokens |= {"d": str(Path.home()), "u": local_user(), "%": "%"}

    def path(text: str) -> Path:
        return Path(re.sub("%(.)", lambda m: tokens.get(m[1], m[0]), text)).expanduser()

    key_files = [Path(host.ssh.key)] if host.ssh.key else []
    only_that_key = bool(key_files) and not is_jump
    if not only_that_key:
        key_files += [file for file in map(path, options["identityfile"]) if file.exists()]

    if host.ssh.known_hosts:
        files = [Path(host.ssh.known_hosts)]
    else:
        listed = " ".join(options.get("userknownhostsfile", [USER_KNOWN_HOSTS])).split()
        files = [*dict.fromkeys(map(path, listed)), Path(SYSTEM_KNOWN_HOSTS)]
    entry = _first(options, "hostkeyalias") or known_hosts.entry_name(address, port)
    if host.host_key and not is_jump:
        host_keys = known_hosts.parse_key(host.host_key, f"hosts.{host.name}.host_key")
    else:
        host_keys = known_hosts.look_up(entry, files)

    proxy = _first(options, "proxycommand")
    if proxy:
        proxy = re.sub("%(.)", lambda m: shlex.quote(tokens.get(m[1], m[0])), proxy)
    agent = options.get("identityagent", ["SSH_AUTH_SOCK"])[0]
    return Hop(
        address=address,
        port=port,
        user=user,
        key_files=tuple(key_files),
        any_agent_key=not only_that_key and _first(options, "identitiesonly") != "yes",
        agent_socket=_agent_socket(agent),
        entry=entry,
        host_keys=tuple(host_keys),
        known_hosts_file=files[0],
        proxy_command=proxy,
        is_jump=is_jump,
    )


def _agent_socket(setting: str) -> str | None:
    if setting == "SSH_AUTH_SOCK" or setting.startswith("$"):
        return os.environ.get(setting.lstrip("$"))
    return None if setting == "none" else os.path.expanduser(setting)
