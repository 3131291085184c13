"""The small fleet that `init` writes."""

import os
import re
import secrets
from pathlib import Path

from fleetspec.errors import UsageError
from fleetspec.spec.files import IGNORE_FILE

_HERE = Path(__file__).parent
NOTES_AGENT = _HERE / "notes" / "agent.py"
KEY_FILE = "secrets/demo/key"


def write_starter(directory: Path) -> list[Path]:
    """Write all of its files, or none if one is in the way."""
    name = re.sub(r"[^a-z0-9]+", "-", directory.resolve().name.lower())[:63].strip("-") or "fleet"
    spec = (_HERE / "fleet.yaml").read_text(encoding="utf-8")
    files = {
        "fleet.yaml": spec.replace("NAME", f'"{name}"', 1),
        "notes/agent.py": NOTES_AGENT.read_text(encoding="utf-8"),
    }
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
    (directory / "notes").mkdir(exist_ok=True)
    for relative, text in files.items():
        mode = 0o600 if relative == KEY_FILE else 0o666
        descriptor = os.open(directory / relative, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "w", encoding="utf-8") as output:
            output.write(text)
    return [directory / relative for relative in files]
