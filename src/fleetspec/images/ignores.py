"""Which paths of a copied directory its ignore files leave out."""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec, PathSpec

from fleetspec.spec.files import DOCKER_IGNORE, GIT_IGNORE, IGNORE_FILE, read_ignore_file


@dataclass(frozen=True)
class _Rules:
    """One ignore file. Paths are relative to its directory."""

    name: str
    patterns: Any  # the type of pathspec's class differs between its versions

    def ignores(self, path: str) -> bool | None:
        """Return None if no pattern matches."""
        verdict: bool | None = self.patterns.check_file(path).include
        return verdict

    def inside(self, directory: str, children: list[str]) -> "_Rules":
        """Drop the patterns that ignore a directory which `copy` names, or all that it holds."""
        if directory and self.ignores(directory):
            subject = directory
        elif self.name == GIT_IGNORE and all(self.ignores(directory + name) for name in children):
            subject = f"{directory}\0"  # no file has this name, so only a catch-all matches it
        else:
            return self
        kept = [p for p in self.patterns.patterns if not (p.include and p.match_file(subject))]
        return _Rules(self.name, type(self.patterns)(kept))

    def reaches_into(self, directory: str) -> bool:
        """Whether a `!` pattern names a path below this directory."""
        parts = directory.rstrip("/").split("/")
        negated = (p.pattern[1:] for p in self.patterns.patterns if p.include is False)
        return any(
            len(globs) > len(parts) and all(map(fnmatchcase, parts, globs))
            for globs in (pattern.strip().strip("/").split("/") for pattern in negated)
        )


# Each ignore file that applies in a directory, with that directory's path from the file's own.
_Scope = list[tuple[_Rules, str]]


class Ignores:
    """The ignore rules of one copied tree. Query a directory before its contents."""

    def __init__(self, source: Path, fleet_directory: Path, from_fleet: str) -> None:
        """`source` is a real path. The fleet's directory reaches it by the path `from_fleet`."""
        scope: _Scope = []
        for directory in _ancestors(source, fleet_directory):
            scope += _read(directory, (DOCKER_IGNORE, GIT_IGNORE), source.relative_to(directory))
        scope += _read(fleet_directory, (IGNORE_FILE,), Path(from_fleet))
        if source != fleet_directory:
            scope += _read(source, (IGNORE_FILE,))
        listing = source.iterdir() if source.is_dir() else ()
        children = [c.name + "/" * c.is_dir() for c in listing if not c.name.startswith(".git")]
        self._scopes = {source: [(rules.inside(at, children), at) for rules, at in scope]}
        self._ignored: dict[Path, set[str]] = {}  # directories that were entered for a `!` pattern

    def leaves_out(self, path: Path, is_directory: bool) -> str | None:
        """Return the name of the ignore file that excludes the path, if any."""
        name = path.name + "/" * is_directory
        scope = [(rules, prefix + name) for rules, prefix in self._scopes[path.parent]]
        verdicts = dict.fromkeys(self._ignored.get(path.parent, ()), True)
        closed_to_git = GIT_IGNORE in verdicts
        for rules, relative in scope:  # the nearest file of each kind has the last word
            if (verdict := rules.ignores(relative)) is not None:
                verdicts[rules.name] = verdict or (closed_to_git and rules.name == GIT_IGNORE)
        causes = {file for file, ignored in verdicts.items() if ignored}
        if verdicts.get(IGNORE_FILE) is False:
            causes.clear()
        reopeners = {IGNORE_FILE, DOCKER_IGNORE} if causes == {DOCKER_IGNORE} else {IGNORE_FILE}
        if causes and not (
            is_directory and any(r.name in reopeners and r.reaches_into(at) for r, at in scope)
        ):
            return min(causes)
        if is_directory:
            self._ignored[path] = causes
            self._scopes[path] = scope + _read(path, (GIT_IGNORE, IGNORE_FILE))
        return None


def _ancestors(source: Path, fleet_directory: Path) -> list[Path]:
    """List the directories from the repository's top, or else the fleet's, down to `source`."""
    chain = [source, *source.parents]
    tops = (directory for directory in chain if os.path.lexists(directory / ".git"))
    top = next(tops, fleet_directory if fleet_directory in chain else source)
    return chain[chain.index(top) :: -1]


def _read(directory: Path, names: tuple[str, ...], to_source: Path = Path()) -> _Scope:
    prefix = "".join(f"{part}/" for part in to_source.parts)
    scope = []
    for name in names:
        file = directory / name
        if not file.is_file():
            continue
        if name == IGNORE_FILE:
            scope.append((_Rules(name, read_ignore_file(file)), prefix))
        elif not file.is_symlink():  # git follows no such link, which may lead out of the tree
            kind = GitIgnoreSpec if name == GIT_IGNORE else PathSpec
            scope.append((_Rules(name, kind(list(_patterns(file)))), prefix))
    return scope


def _patterns(file: Path) -> Iterator[Any]:
    content = file.read_bytes()
    for line in re.split(r"\r?\n", content.decode(json.detect_encoding(content), "replace")):
        if file.name == DOCKER_IGNORE and line.strip() and not line.startswith("#"):
            # Docker's patterns all start at the file's directory.
            negation = "!" * line.strip().startswith("!")
            path = posixpath.normpath(line.strip().removeprefix("!").strip())
            line = f"{negation}/{path.lstrip('/')}"
        # As in git, a malformed pattern matches nothing, and macOS's `Icon\r` is not `Icon`.
        with contextlib.suppress(ValueError, re.error):
            yield from GitIgnoreSpec.from_lines([re.sub("\r$", "[\r]", line)]).patterns
