"""Saves an agent's state to a file, for frameworks that keep it only in memory."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any


def load(path: Path) -> Any:
    """Return the saved state, or None if there is none."""
    return json.loads(path.read_bytes()) if path.exists() else None


def digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None


def save(path: Path, state: object) -> None:
    """Replace the file atomically and durably."""
    new = path.with_name(f"{path.name}.new")
    with new.open("w", encoding="utf-8") as file:
        json.dump(state, file, default=str)
        file.flush()
        os.fsync(file.fileno())
    new.replace(path)
    sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    directory = os.open(path, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
