"""Replaces one of a fleet's files, so that a crash leaves its old or its new content."""

import os
import shutil
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    """The file keeps its mode, and a link to it stays a link."""
    path = path.resolve()
    draft = path.with_name(f".{path.name[:40]}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
