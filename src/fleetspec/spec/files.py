"""Finds a fleet's files."""

import re
from collections.abc import Collection
from pathlib import Path

from pathspec import GitIgnoreSpec

from fleetspec.spec.problems import Position, Problem, SpecError, nearest
from fleetspec.spec.reader import parse
from fleetspec.spec.text import read_text
from fleetspec.spec.tree import Map

TENANTS_DIR = "tenants"
LOCK_FILE = "fleet.lock"
IGNORE_FILE = ".fleetspecignore"
GIT_IGNORE = ".gitignore"
DOCKER_IGNORE = ".dockerignore"
SUFFIXES = (".yaml", ".yml")
_COMPOSE_FILES = ("compose.", "docker-compose.")  # their keys happen to be ours too


def find_files(path: Path) -> list[Path]:
    """Return the file, or the YAML files in a directory and its `tenants/`, unless ignored."""
    ignored = set(ignored_files(path, path)) if path.is_dir() else set()
    return [file for file in _candidates(path) if file not in ignored]


def ignored_files(directory: Path, rules_from: Path) -> list[Path]:
    """Return the directory's YAML files that the ignore file in `rules_from` leaves out."""
    file = rules_from / IGNORE_FILE
    if not file.exists():
        return []
    rules = read_ignore_file(file)
    return [f for f in _candidates(directory) if rules.match_file(f.relative_to(directory))]


def read_ignore_file(file: Path) -> GitIgnoreSpec:
    rules = GitIgnoreSpec([])
    for number, line in enumerate(read_text(file).split("\n"), start=1):
        try:
            rules += GitIgnoreSpec.from_lines([line])
        except (ValueError, re.error):
            message = "this is not a pattern; write it as in .gitignore"
            raise SpecError([Problem(Position(str(file), number), message)]) from None
    return rules


def fleet_sections(file: Path, sections: Collection[str]) -> set[str]:
    """Return the fleet's sections that a file has. Another tool's file has none."""
    try:
        document, _ = parse(read_text(file), str(file))
    except SpecError:
        return set()
    if not isinstance(document, Map) or is_foreign(file, document, sections):
        return set()
    return set(document).intersection(sections)


def _candidates(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.exists() else []
    found = sorted(path.iterdir())
    if (path / TENANTS_DIR).is_dir():
        found += _below(path / TENANTS_DIR, set())
    return [f for f in found if f.suffix.lower() in SUFFIXES and not f.name.startswith(".")]


def _below(directory: Path, seen: set[Path]) -> list[Path]:
    # Unlike rglob, this follows links and fails on what it cannot list: a tenant that went
    # missing quietly would be planned for destruction.
    seen.add(directory.resolve())
    found = []
    for entry in sorted(directory.iterdir()):
        if not entry.is_dir():
            found.append(entry)
        elif not entry.name.startswith(".") and entry.resolve() not in seen:
            found += _below(entry, seen)
    return found


def is_foreign(file: Path, document: Map, sections: Collection[str]) -> bool:
    if file.name.startswith(_COMPOSE_FILES):
        return True
    keys = [key for key in document if not key.startswith("x-")][:50]
    return bool(keys) and not any(nearest(key, sections, cutoff=0.8) for key in keys)
