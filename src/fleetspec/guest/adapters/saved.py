"""An agent's state in a file, for frameworks that keep it only in memory."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any


def load(path: Path) -> Any:
    """None if nothing was saved yet."""
    return json.loads(path.read_bytes()) if path.exists() else None


def save(path: Path, state: object) -> None:
    """Whole or not at all, also through a power cut."""
    new = path.with_name(f"{path.name}.new")
    with new.open("w", encoding="utf-8") as file:
        json.dump(state, file, default=str)
        file.flush()
        os.fsync(file.fileno())
    new.replace(path)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
