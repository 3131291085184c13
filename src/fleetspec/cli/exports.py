"""Writes reports to files."""

import csv
import io
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

from fleetspec.cli.options import option
from fleetspec.errors import UsageError

HtmlFile = Annotated[Path | None, option("FILE", "Also write a page with plots.", "--html")]

_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format rows as CSV, and escape text that a spreadsheet would run as a formula."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [
            f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA) else cell
            for cell in row
        ]
        for row in rows
    )
    return text.getvalue()


def require_apart(**paths: Path | None) -> None:
    """Refuse two options that name the same file. The keywords are the options' names."""
    seen: dict[Path, str] = {}
    for name, path in paths.items():
        if path and seen.setdefault(path.resolve(), name) != name:
            other = seen[path.resolve()]
            raise UsageError(f"--{name}: {path} is also the {other}; choose another file")


def write(path: Path, text: str | bytes, *, private: bool = False) -> None:
    """Replace the file atomically. Only its owner can read a private one."""
    content = text.encode(errors="replace") if isinstance(text, str) else text
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # such as /dev/stdout
            return
        target = path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".fleetspec-") as beside:
            Path(beside, "new").write_bytes(content)
            if private:
                Path(beside, "new").chmod(0o600)
            os.replace(Path(beside, "new"), target)
    except OSError as error:
        raise UsageError(f"{path}: cannot write it ({error.strerror}); choose another") from None
