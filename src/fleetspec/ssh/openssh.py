"""Reads ssh_config and known_hosts through OpenSSH's own tools, which connect to nothing."""

import codecs
import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fleetspec.ssh.errors import HostError, printable

# A match from `ssh-keygen -F`. Certificate authorities, whose heading ends in "CA", are left out.
FOUND = re.compile(
    r"(?m)^# Host .* line (\d+) (?:(REVOKED)\n\s*\S+|\n)\s*\S+[ \t]+(\S+)[ \t]+(\S+)"
)


class KnownKey(NamedTuple):
    kind: str
    base64: str
    source: str
    revoked: bool = False


def known_keys(host: str, name: str, files: Iterable[Path]) -> Iterator[KnownKey]:
    """Yield the keys listed for `name`. Like `ssh`, skip files that cannot be read."""
    for path in files:
        try:
            text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        except OSError:
            continue
        found = _run(host, ["ssh-keygen", "-F", name.lower(), "-f", "/dev/stdin"], text)
        for line, revoked, kind, key in FOUND.findall(found):
            yield KnownKey(kind, key, f"{path}:{line}", bool(revoked))


def settings(host: str, arguments: list[str]) -> dict[str, list[str]]:
    """Return the settings that `ssh` would use. Without `ssh` and a config, there are none."""
    config = Path("~/.ssh/config").expanduser()
    try:
        ssh_home = Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        ssh_home = None  # OpenSSH refuses to run as a uid that has no name.
    if not config.is_file() and not (ssh_home and shutil.which("ssh")):
        return {}
    found: dict[str, list[str]] = {}
    if ssh_home != Path.home():  # OpenSSH ignores $HOME, but fleetspec honours it.
        arguments = ["-F", str(config) if config.is_file() else os.devnull, *arguments]
        found["userknownhostsfile"] = ["~/.ssh/known_hosts"]
    for line in _run(host, ["ssh", "-G", *arguments]).splitlines():
        key, _, value = line.partition(" ")
        found.setdefault(key, []).append(value)
    return found


def expand_path(host: str, arguments: list[str], text: str) -> Path:
    """Expand %-tokens and variables. `ssh -G` does so for ControlPath, but not for key files."""
    text = os.path.expanduser(text)
    if "%" in text or "${" in text:
        quoted = re.sub(r'(["\\])', r"\\\1", text)
        text = settings(host, ["-o", f'ControlPath="{quoted}"', *arguments])["controlpath"][0]
    return Path(text)


def split_paths(lines: list[str]) -> Iterator[Path]:
    """`ssh -G` joins paths with spaces and drops their quotes, so split where a path begins."""
    for text in (part for line in lines if line != "none" for part in re.split(" (?=[/~])", line)):
        are_files = all(map(os.path.isfile, text.split()))  # These are relative paths.
        yield from (Path(os.path.expanduser(p)) for p in (text.split() if are_files else [text]))


def _run(host: str, argv: list[str], stdin: bytes = b"") -> str:
    try:
        done = subprocess.run(argv, input=stdin, capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(host, f"cannot run {argv[0]} ({error}); install openssh-client") from None
    if done.returncode not in (0, 1):  # ssh-keygen exits with 1 when it finds nothing.
        raise HostError(host, f"`{argv[0]} {argv[1]}` failed; fix this: {printable(done.stderr)}")
    return os.fsdecode(done.stdout)
