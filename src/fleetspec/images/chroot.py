"""Runs a recipe's commands inside its Debian system, so that they use the guest's own programs.

The commands get this machine's network, proxies, package indexes and certificate authorities.
They get none of its other environment variables, which can hold the fleet's secrets.
"""

import ast
import os
import re
import secrets
import shlex
import ssl
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fleetspec.images import archive, debian, squashfs, tools
from fleetspec.images.archive import Entry, File
from fleetspec.images.build_secrets import BuildSecrets
from fleetspec.spec.fleet import Image

_SCRATCH = "/tmp/fleetspec-build"
INPUTS = f"{_SCRATCH}/inputs"
_AUTHORITIES = f"{_SCRATCH}/authorities.pem"
_SCRIPT = f"{_SCRATCH}/steps.sh"
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_INHERITED = re.compile(r"(?:https?|no)_proxy|npm_config_registry", re.IGNORECASE)
_PIP_SETTING = re.compile(
    r"^(global|install|:env:)\.((?:extra-)?index-url|trusted-host|proxy|cert)=(.*)", re.MULTILINE
)


@dataclass(frozen=True)
class Step:
    title: str
    command: str  # for sh
    directory: str
    inputs: Mapping[str, Entry]  # These are under INPUTS while it runs.


def run(target: Path, image: Image, base: Path, steps: Sequence[Step]) -> None:
    """Write the tar that results from running the steps in the tar `base`."""
    hidden, mark = BuildSecrets(image), f"step-{secrets.token_hex(8)}"
    env, authorities = _environment()
    files = {f"{INPUTS[1:]}/{path}": e for step in steps for path, e in step.inputs.items()}
    files[_AUTHORITIES[1:]] = File(b"\n".join(file.read_bytes() for file in authorities))
    files[_SCRIPT[1:]] = File(_script(steps, mark).encode())
    archive.write(inputs := target.parent / "inputs.tar", files)
    # This leaves out /dev, which mmdebstrap fills itself.
    squashfs.merge(system := target.parent / "system.tar", base, {})
    try:
        tools.run(
            *("mmdebstrap", debian.mode(), "--variant=custom", "--skip=update"),
            # mmdebstrap reads these files outside the user namespace, where they are readable.
            f"--setup-hook=tar-in {shlex.quote(str(system))} /",
            f"--setup-hook=tar-in {shlex.quote(str(inputs))} /",
            f'--customize-hook=chroot "$1" sh {_SCRIPT}',
            f"--customize-hook={debian.FORGET_THE_BUILDER}",
            *("--", "", target),
            doing=f"build images.{image.name}",
            env=env | hidden.values,
        )
    except tools.ToolError as error:
        failed = re.search(rf"(?s).*{mark} (\d+)\n(.*){mark} failed", error.output)
        if failed is None:
            raise tools.ToolError(hidden.masked(str(error))) from None
        raise hidden.failure(steps[int(failed[1])].title, failed[2]) from None
    hidden.refuse_in(target)


def _script(steps: Sequence[Step], mark: str) -> str:
    """The lines with the mark set each step's output apart."""
    lines = ["unset APT_CONFIG", f"export HOME={_SCRATCH}", "chmod 1777 /tmp", "umask 022"]
    for number, step in enumerate(steps):
        directory, command = shlex.quote(step.directory), shlex.quote(step.command)
        lines.append(f"echo {mark} {number}")
        lines.append(f"(mkdir -p {directory} && cd {directory} && sh -ec {command})")
        lines.append(f"[ $? = 0 ] || {{ echo {mark} failed; exit 1; }}")
    return "\n".join([*lines, f"rm -rf {_SCRATCH}", ""])


def _environment() -> tuple[dict[str, str], list[Path]]:
    """Return the commands' variables, and the files of the authorities that they are to trust."""
    env = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    listed = tools.run(sys.executable, "-m", "pip", "config", "list", doing="read pip's settings")
    order = ("global", "install", ":env:")
    for _, key, value in sorted(_PIP_SETTING.findall(listed), key=lambda s: order.index(s[0])):
        env[f"PIP_{key.upper().replace('-', '_')}"] = ast.literal_eval(value)
    trusted = (
        env.get("PIP_CERT"),
        os.environ.get("NODE_EXTRA_CA_CERTS"),
        ssl.get_default_verify_paths().cafile,
    )
    env |= dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), _AUTHORITIES)
    env |= dict.fromkeys(("PIP_DISABLE_PIP_VERSION_CHECK", "PIP_NO_INPUT"), "1")
    env |= dict.fromkeys(("npm_config_audit", "npm_config_fund"), "false")
    env |= {"PATH": f"{_PATH}:/node_modules/.bin", "PIP_ROOT_USER_ACTION": "ignore"}
    if "TMPDIR" in os.environ:  # mmdebstrap unpacks there, and hides it from the commands.
        env["TMPDIR"] = os.environ["TMPDIR"]
    return env, [Path(file) for file in dict.fromkeys(trusted) if file and os.path.isfile(file)]
