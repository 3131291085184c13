"""Finds a fleet's files, and merges their sections."""

import re
from collections.abc import Collection
from pathlib import Path

from pathspec import GitIgnoreSpec

from fleetspec.errors import UsageError
from fleetspec.spec.problems import Position, Problem, SpecError, nearest, shown_key
from fleetspec.spec.reader import REPEATED_MERGE, parse
from fleetspec.spec.text import read_text
from fleetspec.spec.tree import Map, Source

TENANTS_DIR = "tenants"
LOCK_FILE = "fleet.lock"
IGNORE_FILE = ".fleetspecignore"
GIT_IGNORE = ".gitignore"
DOCKER_IGNORE = ".dockerignore"
SUFFIXES = (".yaml", ".yml")
_COMPOSE_FILES = ("compose.", "docker-compose.")  # their keys happen to be ours too
_ELSEWHERE = f"move it out of the fleet's directory, or list it in {IGNORE_FILE} there"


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


def unread_warnings(path: Path, sections: Collection[str]) -> list[str]:
    """Return a warning for each file that looks like a part of the fleet but is not read."""
    if path.is_dir():
        return [
            f"{file}: warning: it has tenants, but is not read, as {IGNORE_FILE} lists it; "
            "remove it from there if it is a part of this fleet"
            for file in ignored_files(path, path)
            if "tenants" in fleet_sections(file, sections)
        ]
    try:
        beside = find_files(path.parent) if path.is_file() else []
    except OSError:
        return []  # a file can be readable in a directory that cannot be listed
    return [
        f"{file}: warning: this fleet file is not read, as -f names only {path.name}; "
        f"give -f {path.parent} to read it, or list it in {IGNORE_FILE}"
        for file in beside
        if file != path
        # A file with a `name` of its own is another fleet.
        and (
            file.parent != path.parent
            or ((found := fleet_sections(file, sections)) and "name" not in found)
        )
    ]


def fleet_sections(file: Path, sections: Collection[str]) -> set[str]:
    """Return the fleet's sections that a file has. Another tool's file has none."""
    try:
        document, _ = parse(read_text(file), str(file))
    except SpecError:
        return set()
    if not isinstance(document, Map) or _is_foreign(file, document, sections):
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


def read_source(
    path: Path, sections: Collection[str], *, as_baseline: bool = False
) -> tuple[Source, list[Problem]]:
    """Merge the files. Raises SpecError, with every file's problems, if one cannot be parsed."""
    files = find_files(path)
    if not files:
        what = "holds no YAML file" if path.is_dir() else "does not exist"
        raise UsageError(
            f"{path}: {what}; name a fleet with -f PATH, or start one with `fleetspec init DIR`"
        )
    root = Map()
    problems: list[Problem] = []
    complete = True
    for file in files:
        try:
            document, found = parse(read_text(file), str(file))
        except SpecError as error:
            problems += error.problems
            complete = False
            continue
        problems += (p for p in found if not (as_baseline and p.message == REPEATED_MERGE))
        if document is None:
            continue
        if not isinstance(document, Map):
            cause = "is not a mapping of sections such as `hosts:`"
        elif path.is_dir() and _is_foreign(file, document, sections):
            cause = "has none of a fleet's sections, such as `tenants:`"
        else:
            problems += _merge(root, document)
            continue
        # A baseline may have such a file, so that the change that ignores it can be reviewed.
        if not (as_baseline and path.is_dir()):
            problems.append(Problem(Position(str(file), 1), f"this file {cause}; {_ELSEWHERE}"))
    if not root and not problems:
        message = "the spec is empty; start from what `fleetspec init DIR` writes"
        problems.append(Problem(Position(str(files[0]), 1), message))
    if not root or not complete:
        raise SpecError(problems)
    main = root.positions.get("version") or root.positions.get("name")
    return Source(root, Position(main.file if main else str(files[0]), 1)), problems


def _is_foreign(file: Path, document: Map, sections: Collection[str]) -> bool:
    if file.name.startswith(_COMPOSE_FILES):
        return True
    keys = [key for key in document if not key.startswith("x-")][:50]
    return bool(keys) and not any(nearest(key, sections, cutoff=0.8) for key in keys)


def _merge(root: Map, document: Map) -> list[Problem]:
    problems = []
    for section, value in document.items():
        if section.startswith("x-"):
            continue  # a place for anchors
        position = document.positions[section]
        if root.get(section) is None:
            root.put(section, Map() if isinstance(value, Map) else value, position)
        elif value is None or (section == "version" and value == root[section]):
            continue
        elif not (isinstance(value, Map) and isinstance(root[section], Map)):
            problems.append(_twice(section, position, root.positions[section]))
        merged = root[section]
        if isinstance(value, Map) and isinstance(merged, Map):
            for name, entry in value.items():
                if name in merged:
                    problems.append(_twice(name, value.positions[name], merged.positions[name]))
                else:
                    merged.put(name, entry, value.positions[name])
    return problems


def _twice(name: str, position: Position, first: Position) -> Problem:
    return Problem(position, f"{shown_key(name)} is defined twice, first at {first}; keep one")
