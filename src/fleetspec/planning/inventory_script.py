"""Runs on a host, with the standard library alone, and changes nothing.

It prints a line of JSON for each directory in STORAGE/instances. Standard input names the agents
whose checkpoints are wanted, as TENANT/AGENT.
"""

import json
import sys
from pathlib import Path
from typing import Any

ROW_FIELDS = ("tenant", "agent", "key", "state", "since", "used", "forked_from", "quarantined")
MANIFEST_FIELDS = (
    *("id", "name", "kind", "reason", "created", "generation", "consistency", "stored_bytes"),
    "under_default",
)


def read(path: Path) -> dict[str, Any]:
    """A file that is damaged, or that the scheduler has just removed, reads as empty."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def key_id(directory: Path) -> str:
    try:
        wrapped = (directory / "key").read_bytes()
    except OSError:
        return ""
    return wrapped[4:20].decode(errors="replace") if wrapped.startswith(b"FSK1") else ""


def snapshots(directory: Path) -> list[dict[str, Any]]:
    found = []
    for path in directory.glob("snapshots/*/manifest.json"):
        if manifest := read(path).get("manifest"):
            info = {name: manifest[name] for name in MANIFEST_FIELDS if name in manifest}
            pins = {name: path.with_name(name).exists() for name in ("pinned", "unpinned")}
            found.append({**info, **pins, "instance": directory.name})
    return found


def main(storage: str) -> None:
    wanted = set(sys.stdin.read().split())
    for directory in Path(storage).glob("instances/*"):
        row = read(directory / "instance.json")
        if row.get("scratch"):
            continue
        is_wanted = not row or f"{row.get('tenant')}/{row.get('agent')}" in wanted
        entry = {
            "id": directory.name,
            "row": {name: row[name] for name in ROW_FIELDS if name in row} or None,
            "key_id": key_id(directory),
            "snapshots": snapshots(directory) if is_wanted else [],
        }
        print(json.dumps(entry))


if __name__ == "__main__":
    main(sys.argv[1])
