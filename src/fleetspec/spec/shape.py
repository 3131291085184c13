"""Checks a tree against the models, and turns pydantic's errors into messages."""

import re
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fleetspec.spec.keys import homes_of, keys_at
from fleetspec.spec.model.document import Document
from fleetspec.spec.model.groups import LAYERS
from fleetspec.spec.problems import (
    MAX_SHOWN,
    PLAIN_KEY,
    Problem,
    SpecError,
    nearest,
    shown,
    suggest,
)
from fleetspec.spec.reader import is_garbled
from fleetspec.spec.tree import Items, KeyPath, Map, Node, Source

_GPU_KEY = re.compile(r"gpus?|accelerators?|nvidia.*", re.IGNORECASE)
# These replace a broken required key, so that the keys beside it can still be checked.
_STAND_INS: dict[KeyPath, Any] = {
    ("version",): "1",
    ("name",): "fleet",
    ("tenants", "key"): {"env": "KEY"},
}


class Report:
    """Collects the problems of one pass."""

    def __init__(self, source: Source, problems: list[Problem]) -> None:
        self.source = source
        self.problems = problems
        self._damaged: set[KeyPath] = set()

    def add(self, path: KeyPath, message: str) -> None:
        position = self.source.position(*path)
        if note := self.source.notes.get(position):
            message += f" ({note})"
        self.problems.append(Problem(position, message))

    def mark_damaged(self, path: KeyPath) -> None:
        self._damaged.update(path[:length] for length in range(len(path) + 1))

    def is_damaged(self, *path: str | int) -> bool:
        """Whether a malformed entry under the path was removed, so its absence needs no report."""
        return path in self._damaged


def check_shape(report: Report) -> Document:
    """Report each malformed entry, and return the document without them."""
    root = report.source.root
    first_pass = True
    while True:
        try:
            return Document.model_validate(root)
        except ValidationError as failure:
            errors = failure.errors(include_url=False)
        paths = [tuple(part for part in error["loc"] if part != "[key]") for error in errors]
        if first_pass:
            _report(report, errors, paths)
            first_pass = False
        for path in paths:
            report.mark_damaged(path)
        if len(errors) > MAX_SHOWN or not [path for path in paths if _set_aside(root, path)]:
            raise SpecError(report.problems)


def _report(report: Report, errors: list[ErrorDetails], paths: list[KeyPath]) -> None:
    found = list(zip(errors, paths, strict=True))[: 5 * MAX_SHOWN]
    if report.problems:  # the reader has said what is really wrong with these
        found = [(e, path) for e, path in found if not any(map(is_garbled, (e["input"], *path)))]
    misspelt = {
        (*path[:-1], nearest(str(path[-1]), keys_at(path[:-1])))
        for error, path in found
        if error["type"] == "extra_forbidden"
    }
    misnamed = {path for error, path in found if error["loc"][-1:] == ("[key]",)}
    for error, path in found:
        if error["type"] == "missing" and path in misspelt:
            continue
        if error["loc"][-1:] == ("[key]",):
            report.add(path, f"{_subject(path[:-1])}: {_complaint(error)}")
        elif not any(path[:length] in misnamed for length in range(len(path) + 1)):
            report.add(path, _message(error, path))


def _message(error: ErrorDetails, path: KeyPath) -> str:
    name, parent = str(path[-1]), _subject(path[:-1])
    if error["type"] == "missing":
        if name in LAYERS and path[0] == "consistency_groups":
            return f"{parent} does not state `{name}`; name its store, or write `{name}: none`"
        if name == "key" and path[0] == "tenants":
            return f"{parent} has no `key`; add one, such as key: {{file: secrets/{parent}/key}}"
        return f"{parent} has no `{name}`; add it{_EXAMPLES.get(name, '')}"
    if error["type"] == "extra_forbidden":
        if _GPU_KEY.fullmatch(name):
            return "Firecracker has no GPU passthrough; put the model behind a service"
        if not PLAIN_KEY.fullmatch(name):
            return f"{parent} has an entry that is not `key: value`; put a space after the colon"
        return f"unknown key `{name}` in {parent}; {_remedy(name, path[:-1])}"
    if "secrets" in path[2:-1] and error["input"] is None:
        # In `{NAME: a,b}`, the secret's second half is parsed as a key.
        return f"secrets: {_complaint(error)}"
    return f"{_subject(path)}: {_complaint(error)}"


def _remedy(name: str, parent: KeyPath) -> str:
    """A real key in the wrong place is likelier than a misspelling, unless that is very close."""
    keys = keys_at(parent)
    if not nearest(name, keys, cutoff=0.8) and (homes := homes_of(name, parent)):
        places = (f"under `{home}`" if home else "to the top level" for home in homes)
        return f"move it {' or '.join(places)}, or remove it"
    return suggest(name, keys)


_EXAMPLES = {
    "version": ", as `version: 1`",
    "capacity": ", such as capacity: {vcpus: 8, memory: 32GiB, disk: 500GiB}",
}


def _complaint(error: ErrorDetails) -> str:
    context = error.get("ctx", {})
    match error["type"]:
        case "value_error":
            return str(context["error"])
        case "literal_error":
            choices = re.findall(r"'([^']*)'", context["expected"])
            given = error["input"]
            return f"{shown(given)} is not a choice; {suggest(str(given)[:40], choices)}"
        case "tuple_type":
            return "must be a list; write it as [one, another]"
        case _:
            return "must be a mapping; write `key: value` entries, indented under it"


def _subject(path: KeyPath) -> str:
    names = [part for part in path if isinstance(part, str) and PLAIN_KEY.fullmatch(part)]
    return names[-1] if names else "the fleet"


def _set_aside(root: Map, path: KeyPath) -> bool:
    """Remove the innermost mapping entry on the path. Its position stays known."""
    node: Node = root
    holder: tuple[Map, str] | None = None
    for depth, part in enumerate(path):
        if isinstance(node, Map) and isinstance(part, str):
            place = path[: depth + 1 : 2]  # without the names between the keys
            if depth % 2 == 0 and place in _STAND_INS:
                node[part] = _STAND_INS[place]
                return True
            if part not in node:
                if part in node.positions and depth < len(path) - 1:
                    return False  # gone with an earlier error
                break
            holder, node = (node, part), node[part]
        elif isinstance(node, Items) and isinstance(part, int):
            node = node[part]
    if holder:
        del holder[0][holder[1]]
    return holder is not None
