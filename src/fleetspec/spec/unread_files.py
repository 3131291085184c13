"""Finds the files that look like a part of a fleet, but are not read."""

import contextlib
from pathlib import Path

from fleetspec.errors import UsageError
from fleetspec.spec.files import IGNORE_FILE, find_files, fleet_sections, ignored_files
from fleetspec.spec.model.document import Document
from fleetspec.spec.source import read_source

_SECTIONS = Document.model_fields


def warnings(path: Path) -> list[str]:
    causes = _ignored(path) if path.is_dir() else _beside(path)
    if causes:
        with contextlib.suppress(UsageError):
            read = {Path(file).resolve() for file in read_source(path, _SECTIONS)[0].bases}
            causes = {file: cause for file, cause in causes.items() if file.resolve() not in read}
    return [f"{file}: warning: {cause}" for file, cause in causes.items()]


def _ignored(directory: Path) -> dict[Path, str]:
    return {
        file: f"it has tenants, but is not read, as {IGNORE_FILE} lists it; "
        "remove it from there if it is a part of this fleet"
        for file in ignored_files(directory, directory)
        if "tenants" in fleet_sections(file, _SECTIONS)
    }


def _beside(path: Path) -> dict[Path, str]:
    try:
        beside = find_files(path.parent) if path.is_file() else []
    except OSError:
        return {}  # a file can be readable in a directory that cannot be listed
    return {
        file: f"this fleet file is not read, as -f names only {path.name}; "
        f"give -f {path.parent} to read it, or list it in {IGNORE_FILE}"
        for file in beside
        if file != path
        # A file with a `name` of its own is another fleet.
        and (
            file.parent != path.parent
            or ((found := fleet_sections(file, _SECTIONS)) and "name" not in found)
        )
    }
