"""Resolves the hops to a host from the spec, and from ssh_config where the spec is silent."""

import getpass
import os
import re
import shlex
from pathlib import Path

from fleetspec.spec import Host
from fleetspec.ssh import openssh
from fleetspec.ssh.errors import HostError

MAX_JUMPS = 8
# These apply on a machine that has no `ssh` to ask.
DEFAULTS = {
    "identityfile": ["~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa"],
    "userknownhostsfile": ["~/.ssh/known_hosts"],
}
JUMP = re.compile(
    r"(?:ssh://)?(?:(?P<user>\S+)@)?(?P<address>\[[^\]\s]+\]|[^\s:@]+)(?::(?P<port>\d{1,5}))?"
)


class Hop:
    """The settings for logging in to one server, which is the host or one of its jump hosts."""

    def __init__(
        self, host: Host, alias: str, user: str | None, port: int | None, *, is_jump: bool
    ) -> None:
        argv = [*(["-l", user] if user else []), *(["-p", str(port)] if port else []), "--", alias]
        options = DEFAULTS | openssh.settings(host.name, argv)
        first = {key: values[0] for key, values in options.items() if values[0] != "none"}

        def paths(key: str) -> list[Path]:
            return [openssh.expand_path(host.name, argv, text) for text in options.get(key, [])]

        self.is_jump = is_jump
        self.address = first.get("hostname", alias)
        self.user = first.get("user", user or local_user())
        self.port = int(first.get("port", port or 22))
        self.proxy_jump = first.get("proxyjump", "")
        tokens = {"h": self.address, "r": self.user, "p": str(self.port), "n": alias, "%": "%"}
        proxy = first.get("proxycommand", "")
        self.proxy_command = re.sub("%(.)", lambda m: shlex.quote(tokens.get(m[1], m[0])), proxy)

        self.key_files = [Path(host.ssh.key)] if host.ssh.key else []
        only_spec_key = bool(self.key_files) and not is_jump
        if not only_spec_key:
            self.key_files += filter(os.path.exists, paths("identityfile"))
        self.certificate_files = paths("certificatefile")
        self.identities_only = only_spec_key or first.get("identitiesonly") == "yes"
        agent = options.get("identityagent", ["SSH_AUTH_SOCK"])[0]
        if agent == "SSH_AUTH_SOCK" or agent.startswith("$"):
            agent = os.environ.get(agent.strip("${}"), "none")
        self.agent_socket = "" if agent == "none" else os.path.expanduser(agent)

        listed = options["userknownhostsfile"] + options.get("globalknownhostsfile", [])
        files = [host.ssh.known_hosts] if host.ssh.known_hosts else [*openssh.split_paths(listed)]
        self.known_hosts_file = files[0] if files else "a file named by `ssh.known_hosts`"
        name = self.address if self.port == 22 else f"[{self.address}]:{self.port}"
        self.known_hosts_name = name = first.get("hostkeyalias", name)
        if host.host_key and not is_jump:
            kind, key, *_ = host.host_key.split()
            self.host_keys = [openssh.KnownKey(kind, key, f"hosts.{host.name}.host_key")]
        else:
            self.host_keys = list(openssh.known_keys(host.name, name, files))

    def __str__(self) -> str:
        place = f"{self.address} port {self.port}"
        return f"the jump host {place}" if self.is_jump else place


def local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())  # CI containers may run as a uid with no name


def route_to(host: Host) -> list[Hop]:
    """Return the jump hosts in order, followed by the host itself."""
    last = Hop(host, host.address, host.ssh.user, host.ssh.port, is_jump=False)
    return [*_jumps(host, host.ssh.jump or last.proxy_jump, depth=0), last]


def _jumps(host: Host, chain: str, depth: int) -> list[Hop]:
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
            raise HostError(host.name, f"{text!r} is not a jump host; write [USER@]HOST[:PORT]")
        port = int(jump["port"]) if jump["port"] else None
        hop = Hop(host, jump["address"].strip("[]"), jump["user"], port, is_jump=True)
        if not jump["user"] and host.ssh.user and hop.user == local_user():
            hop = Hop(host, jump["address"].strip("[]"), host.ssh.user, port, is_jump=True)
        hops.append(hop)
    return _jumps(host, hops[0].proxy_jump, depth + 1) + hops
