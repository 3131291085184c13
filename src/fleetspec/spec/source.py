"""Reads a fleet's files and those that they include, and merges their sections into one tree."""

import glob
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from fleetspec.errors import UsageError
from fleetspec.spec import files, local_paths
from fleetspec.spec.problems import Position, Problem, SpecError, shown_key
from fleetspec.spec.reader import REPEATED_MERGE, parse
from fleetspec.spec.text import read_text
from fleetspec.spec.tree import Items, Map, Source
from fleetspec.spec.variables import Variables

MAX_FILES = 10_000
MAX_INCLUDE_DEPTH = 16

_ELSEWHERE = f"move it out of the fleet's directory, or list it in {files.IGNORE_FILE} there"
_GLOB = re.compile(r"[^/]*[*?\[].*")


@dataclass
class _File:
    path: Path  # as messages name it
    document: Map
    depth: int  # of includes
    base: Path | None = None  # where its relative paths start, if an `include` names it
    is_followed: bool = False


def read_source(
    path: Path,
    sections: Collection[str],
    locate: Callable[[Path], Path] = Path,
    *,
    as_baseline: bool = False,
) -> tuple[Source, list[Problem]]:
    """Raises SpecError, with every file's problems, if the files cannot be put together.

    `locate` may put another path in place of one that is included.
    """
    own = files.find_files(path)
    if not own:
        what = "holds no YAML file" if path.is_dir() else "does not exist"
        raise UsageError(
            f"{path}: {what}; name a fleet with -f PATH, or start one with `fleetspec init DIR`"
        )
    reader = _Reader(path if path.is_dir() else path.parent, sections, locate, as_baseline)
    for file in [reader.read(each, 0, is_named=not path.is_dir()) for each in own]:
        reader.follow(file, ())
    root, problems = reader.merged(), reader.problems
    if not root and not problems:
        message = "the spec is empty; start from what `fleetspec init DIR` writes"
        problems.append(Problem(Position(str(own[0]), 1), message))
    if not root or not reader.is_complete:
        raise SpecError(problems)
    main = root.positions.get("version") or root.positions.get("name")
    start = Position(main.file if main else str(own[0]), 1)
    bases = {str(file.path): reader.base_of(file) for file in reader.files.values()}
    return Source(root, start, bases, reader.variables.notes), problems


class _Reader:
    def __init__(
        self,
        directory: Path,
        sections: Collection[str],
        locate: Callable[[Path], Path],
        as_baseline: bool,
    ) -> None:
        self.directory, self.real_directory = directory, directory.resolve()
        self.sections, self.locate, self.as_baseline = sections, locate, as_baseline
        self.files: dict[str, _File] = {}  # by real path, so that each is read once
        self.problems: list[Problem] = []
        self.variables = Variables()
        self.is_complete = True

    def base_of(self, file: _File) -> Path:
        return file.base or self.real_directory

    def read(self, path: Path, depth: int, *, is_named: bool) -> _File:
        if (real := os.path.realpath(path)) not in self.files:
            self.files[real] = _File(path, self._document(path, is_named), depth)
        file = self.files[real]
        file.depth = min(file.depth, depth)
        self.variables.define(file.document, file.depth)
        return file

    def follow(self, file: _File, chain: tuple[_File, ...]) -> None:
        """Read what a file includes. `chain` holds the files that led to it."""
        if file.is_followed:
            return
        file.is_followed, chain = True, (*chain, file)
        for written, at in self._includes(file.document):
            for path, base, is_named in self._matches(self.base_of(file), written, at):
                if len(self.files) >= MAX_FILES or len(chain) > MAX_INCLUDE_DEPTH:
                    limits = f"{MAX_FILES:,} files or {MAX_INCLUDE_DEPTH} levels"
                    raise SpecError([Problem(at, f"the includes pass {limits}; include fewer")])
                included = self.read(path, len(chain), is_named=is_named)
                if any(included is each for each in chain):
                    cycle = " -> ".join(str(each.path) for each in (*chain, included))
                    self._refuse(at, f"`include` goes in a cycle ({cycle}); break it")
                elif included.base not in (None, base):
                    self._refuse(at, f"{path} is also included from another folder; keep one")
                else:
                    included.base = base
                    self.follow(included, chain)

    def merged(self) -> Map:
        root = Map()
        for file in self.files.values():
            document = Map()
            for section, value in file.document.items():
                if section not in ("include", "vars") and not section.startswith("x-"):
                    document.put(section, value, file.document.positions[section])
            # An earlier revision without variables may hold text that only looks like one.
            if self.is_complete and (self.variables.exist or not self.as_baseline):
                self.variables.fill(document)
            if self.base_of(file) != self.real_directory:
                prefix = os.path.relpath(self.base_of(file), self.real_directory)
                document = local_paths.rebased(document, prefix)
            self.problems += _merge(root, document)
        if self.is_complete and not self.as_baseline:
            self.problems += self.variables.unused()
        self.problems += self.variables.problems
        self.is_complete &= not self.variables.problems
        return root

    def _document(self, path: Path, is_named: bool) -> Map:
        try:
            document, found = parse(read_text(path), str(path))
        except SpecError as error:
            self.problems += error.problems
            self.is_complete = False
            return Map()
        self.problems += (
            each for each in found if not (self.as_baseline and each.message == REPEATED_MERGE)
        )
        if document is None:
            return Map()
        if not isinstance(document, Map):
            cause = "is not a mapping of sections such as `hosts:`"
        elif not is_named and files.is_foreign(path, document, self.sections):
            cause = "has none of a fleet's sections, such as `tenants:`"
        else:
            return document
        # A baseline may have such a file, so that the change that ignores it can be reviewed.
        if is_named or not self.as_baseline:
            self.problems.append(
                Problem(Position(str(path), 1), f"this file {cause}; {_ELSEWHERE}")
            )
        return Map()

    def _includes(self, document: Map) -> list[tuple[str, Position]]:
        given = document.get("include")
        if given is None:
            return []
        listed = given if isinstance(given, Items) else [given]
        places = given.positions if isinstance(given, Items) else [document.positions["include"]]
        found = []
        for written, at in zip(listed, places, strict=True):
            if not (isinstance(written, str) and written and written.isprintable()):
                self._refuse(at, "`include` lists files or folders; write it as [../common]")
                continue
            known = len(self.variables.problems)
            filled = self.variables.text(written, at)
            if len(self.variables.problems) == known:
                found.append((filled, at))
            else:
                self.is_complete = False
        return found

    def _matches(self, base: Path, written: str, at: Position) -> list[tuple[Path, Path, bool]]:
        """Return each file, where its relative paths start, and whether it is named itself."""
        written = os.path.expanduser(written)
        found = None if (base / written).exists() else _GLOB.search(written)
        fixed, pattern = (written[: found.start()], found[0]) if found else (written, "")
        top = self.locate(Path(os.path.normpath(base / fixed)))
        names = sorted(glob.glob(pattern, root_dir=top)) if pattern else [""]
        matches: list[tuple[Path, Path, bool]] = []
        for path in (top / name for name in names):
            is_file = not path.is_dir()
            if not (pattern and is_file) or path.suffix.lower() in files.SUFFIXES:
                start = (path.parent if is_file else path).resolve()
                matches += ((self._shown(each), start, is_file) for each in files.find_files(path))
        if not matches:
            self._refuse(at, f"`{written}` matches no YAML file; correct the path, or remove it")
        return matches

    def _shown(self, path: Path) -> Path:
        """Name a file from the current directory, if the fleet was named that way."""
        return path if self.directory.is_absolute() else Path(os.path.relpath(path))

    def _refuse(self, at: Position, message: str) -> None:
        self.problems.append(Problem(at, message))
        self.is_complete = False


def _merge(root: Map, document: Map) -> list[Problem]:
    problems = []
    for section, value in document.items():
        position, earlier = document.positions[section], root.get(section)
        if earlier is None:
            root.put(section, Map() if isinstance(value, Map) else value, position)
        elif value is None or (section == "version" and value == earlier):
            continue
        elif section == "checks" and isinstance(value, Items) and isinstance(earlier, Items):
            earlier.extend(value)
            earlier.positions.extend(value.positions)
        elif not (isinstance(value, Map) and isinstance(earlier, Map)):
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
