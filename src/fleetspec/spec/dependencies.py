"""Finds the local files that pip and npm read. Only a change to these reinstalls dependencies."""

import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from fleetspec.spec.problems import Position, Problem, SpecError
from fleetspec.spec.text import read_text

MAX_FILES = 200

_INCLUDE = re.compile(r"(?:-[rc]\s*|--(?:requirement|constraint)[=\s]\s*)(.+)")
_LINKS = re.compile(r"(?:-f\s*|--find-links[=\s]\s*)(.+)")
_LOCAL = re.compile(
    r"(?:[\w.,\[\]-]+\s*@\s*)?(?:file:(?!//))?(\.[^\s\[;]*|[^\s:]+\.(?:whl|zip|tar\.gz))(?!\w)"
)
_BESIDE_PACKAGE = ("package-lock.json", "npm-shrinkwrap.json", ".npmrc")
_OTHER_LOCKS = ("yarn.lock", "pnpm-lock.yaml", "bun.lock", "bun.lockb")

Locate = Callable[[Path], Path]


def of_pip(requirements: Path, locate: Locate) -> list[Path]:
    """Return the file, and the files that it names. `locate` says where to read each."""
    found, unread = {requirements: None}, [requirements]
    while unread:
        file = unread.pop()
        for number, line in _lines(locate(file)):
            at = Position(str(locate(file)), number)
            if re.match(r"-e|--editable", line):
                raise _error(at, "an image cannot hold an editable install; remove `-e`")
            option = _INCLUDE.fullmatch(line) or _LINKS.fullmatch(line)
            named = option or (None if line.startswith("-") else _LOCAL.match(line))
            if named is None or "://" in named[1]:
                continue
            # pip runs in the first file's directory.
            path = _local((file if option else requirements).parent, named[1], at, locate)
            if path not in found and named.re is _INCLUDE:
                unread.append(path)
            found[path] = None
            if len(found) > MAX_FILES:
                raise _error(at, f"the requirements name over {MAX_FILES} local paths; name fewer")
    return list(found)


def of_npm(package: Path, locate: Locate) -> list[Path]:
    """Return package.json, the files beside it that npm reads, and its `file:` dependencies."""
    at = Position(str(locate(package)), 1)
    settings = read_package(locate(package))
    if "workspaces" in settings:
        raise _error(at, "`npm` installs one package, not workspaces; build from a Dockerfile")
    beside = [package.with_name(name) for name in (*_BESIDE_PACKAGE, *_OTHER_LOCKS)]
    present = {path.name: path for path in beside if locate(path).is_file()}
    others = [name for name in _OTHER_LOCKS if present.pop(name, None)]
    if others and not present.keys() - {".npmrc"}:
        advice = "run `npm install --package-lock-only` there, or build from a Dockerfile"
        raise _error(at, f"npm would ignore the versions in {others[0]}; {advice}")
    local = [
        _local(package.parent, version.removeprefix("file:"), at, locate)
        for key, table in settings.items()
        if key.lower().endswith("dependencies") and isinstance(table, dict)
        for version in table.values()
        if isinstance(version, str) and version.startswith(("file:", "./", "../"))
    ]
    return [package, *present.values(), *local]


def read_package(file: Path) -> dict[str, object]:
    try:
        settings = json.loads(read_text(file))
    except json.JSONDecodeError as error:
        message = f"this is not valid JSON ({error.msg}); correct it"
        raise _error(Position(str(file), error.lineno), message) from None
    except (RecursionError, ValueError):
        settings = None
    if not isinstance(settings, dict):
        raise _error(Position(str(file), 1), "this is no package.json; write one with `npm init`")
    return settings


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(read_text(file).split("\n"), start=1):
        yield number, re.sub(r"(?:^|\s)#.*|\\$", "", line).strip()


def _local(directory: Path, written: str, at: Position, locate: Locate) -> Path:
    written = written.strip().strip("\"'")
    if os.path.isabs(written):
        raise _error(at, f"`{written}` is not in the build; write a path relative to this file")
    path = Path(os.path.normpath(directory / written))
    if not os.path.exists(locate(path)):
        raise _error(at, f"`{written}` does not exist; correct the path")
    return path


def _error(at: Position, message: str) -> SpecError:
    return SpecError([Problem(at, message)])
