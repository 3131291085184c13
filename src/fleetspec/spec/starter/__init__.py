"""The small fleet that `init` writes."""

import os
import re
import secrets
import textwrap
from pathlib import Path

import yaml

from fleetspec.errors import UsageError
from fleetspec.spec.files import DOCKER_IGNORE, IGNORE_FILE
from fleetspec.spec.images import DOCKERFILES
from fleetspec.spec.starter import project

_HERE = Path(__file__).parent
NOTES_AGENT = _HERE / "notes" / "agent.py"
KEY_FILE = "secrets/demo/key"


def write_starter(directory: Path, source: Path | None = None) -> list[Path]:
    """Write all of its files, or none if one is in the way. `source` is an existing project."""
    spec = (_HERE / "fleet.yaml").read_text(encoding="utf-8")
    spec = spec.replace("NAME", f'"{_name(directory, "fleet")}"', 1)
    files = {"fleet.yaml": spec, "notes/agent.py": NOTES_AGENT.read_text(encoding="utf-8")}
    if source:
        files = {"fleet.yaml": _around(spec, source, directory)}
    if os.path.lexists(directory / ".gitignore"):
        files["secrets/.gitignore"] = "*\n"
    else:
        files[".gitignore"] = "/secrets/\n"
    if not os.path.lexists(directory / IGNORE_FILE):
        files[IGNORE_FILE] = (
            "# Written as in .gitignore. These YAML files are no part of the fleet.\n"
            "/compose.*\n/docker-compose.*\n"
            "\n# Images leave these out, as well as what .gitignore and .dockerignore list.\n"
            "# To copy build output that those files ignore, add a line such as !dist/\n"
            "__pycache__/\n.venv/\n.env\n.DS_Store\nThumbs.db\n*.swp\n"
        )
    files[KEY_FILE] = secrets.token_hex(32) + "\n"
    for file in map(directory.joinpath, files):
        blocked = [parent for parent in file.parents if parent.exists() and not parent.is_dir()]
        if blocked or os.path.lexists(file):
            raise UsageError(
                f"{blocked[0] if blocked else file}: already exists, and init overwrites nothing; "
                "choose another directory"
            )
    directory.mkdir(parents=True, exist_ok=True)
    for private in ("secrets", "secrets/demo"):
        (directory / private).mkdir(mode=0o700, exist_ok=True)
    hidden = _hide_from_docker(directory / "secrets", source) if source else []
    for relative, text in files.items():
        (directory / relative).parent.mkdir(exist_ok=True)
        mode = 0o600 if relative == KEY_FILE else 0o666
        descriptor = os.open(directory / relative, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "w", encoding="utf-8") as output:
            output.write(text)
    return [*map(directory.joinpath, files), *hidden]


def _name(directory: Path, otherwise: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", directory.resolve().name.lower())[:63].strip("-") or otherwise


def _around(spec: str, source: Path, directory: Path) -> str:
    """Replace the notes agent with the project's."""
    found, name = project.guess(source, directory), _name(source, "agent")
    agent = {"image": name, **found.agent, "memory": "512MiB", "suspend": "interactive"}
    before, _, rest = spec.partition("images:\n")
    tenant = rest[rest.index("\ntenants:") : rest.index("      notes:")]
    return f"{before}images:\n{_yaml({name: found.image}, 2)}{tenant}{_yaml({name: agent}, 6)}"


def _yaml(entries: object, indent: int) -> str:
    text = yaml.safe_dump(entries, sort_keys=False, allow_unicode=True, width=1000)
    return textwrap.indent(text, " " * indent)


def _hide_from_docker(private: Path, source: Path) -> list[Path]:
    """Keep the new key out of the images that the project's owner builds without fleetspec."""
    private, source, file = private.resolve(), source.resolve(), source / DOCKER_IGNORE
    if not (private.is_relative_to(source) and any((source / n).is_file() for n in DOCKERFILES)):
        return []
    with file.open("a", encoding="utf-8") as rules:
        rules.write(f"\n/{private.relative_to(source)}\n")
    return [file]
