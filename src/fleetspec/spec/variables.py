"""Fills `${var.NAME}` into values. That happens after parsing, so it cannot add structure."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fleetspec.spec.problems import Position, Problem, shown_key, suggest
from fleetspec.spec.reader import MAX_EXPANDED_TEXT, MAX_SCALAR_LENGTH
from fleetspec.spec.tree import Items, Map, Node

MARK = "${var."
NAME = r"[A-Za-z_][A-Za-z0-9_-]{0,62}"
MAX_DEPTH = 16

_REFERENCE = re.compile(r"(\$?)\$\{var\.(?:([\w-]*)\})?")
_ESCAPE = "write `$${var.` for that text itself"


class _Definition(NamedTuple):
    value: str | None
    position: Position
    depth: int  # of its file among the includes


class Variables:
    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.notes: dict[Position, str] = {}  # where the variable on each line is set
        self._definitions: dict[str, _Definition] = {}
        self._values: dict[str, str] = {}  # of those that are in use
        self._characters = 0

    @property
    def exist(self) -> bool:
        return bool(self._definitions)

    def define(self, document: Map, depth: int) -> None:
        """Take a file's `vars`. The file that is nearest to the fleet decides a value."""
        given = document.get("vars")
        if not isinstance(given, Map):
            if given is not None:
                self._refuse(document.positions["vars"], "`vars` is a mapping; write NAME: value")
            return
        for name, value in given.items():
            at, earlier = given.positions[name], self._definitions.get(name)
            if not re.fullmatch(NAME, name):
                self._refuse(at, "this is no variable's name; use letters, digits, - and _")
            elif isinstance(value, Map | Items):
                self._refuse(at, f"`{name}` must be one value; give each part its own variable")
            elif earlier is None or (depth < earlier.depth and name not in self._values):
                self._definitions[name] = _Definition(value, at, depth)
            elif depth <= earlier.depth and at != earlier.position:
                self._refuse(
                    at, f"`{name}` is defined twice, first at {earlier.position}; keep one"
                )

    def fill(self, node: Map | Items, seen: set[int] | None = None) -> None:
        """Fill in every value below the node. One that several aliases share is filled once."""
        seen = set() if seen is None else seen
        if id(node) in seen:
            return
        seen.add(id(node))
        entries: Iterator[tuple[str | int, Node]]
        entries = iter(node.items()) if isinstance(node, Map) else enumerate(node)
        for key, value in entries:
            if isinstance(key, str) and MARK in key:
                message = "a variable fills a value, never a key; write the key itself"
                self._refuse(_position(node, key), message)
            if isinstance(value, str):
                if MARK in value:
                    node[key] = self.text(value, _position(node, key))  # type: ignore[index]
            elif value:
                self.fill(value, seen)

    def text(self, written: str, at: Position, chain: tuple[str, ...] = ()) -> str:
        length = len(written)

        def value(found: re.Match[str]) -> str:
            nonlocal length
            if found[1]:
                return found[0][1:]
            filled = self._value(found[2], at, chain)
            length += len(filled) - len(found[0])
            self._characters += len(filled)
            if length > MAX_SCALAR_LENGTH or self._characters > MAX_EXPANDED_TEXT:
                self._refuse(at, "the variables make this value or the spec too long; use a file")
                return ""
            return filled

        return _REFERENCE.sub(value, written)

    def unused(self) -> Iterator[Problem]:
        for name in self._definitions.keys() - self._values.keys():
            message = f"the variable `{name}` is not used; write ${{var.{name}}}, or remove it"
            yield Problem(self._definitions[name].position, message)

    def _value(self, name: str | None, at: Position, chain: tuple[str, ...]) -> str:
        if not name:
            return self._refuse(at, f"a variable is written ${{var.NAME}}; {_ESCAPE}")
        if (defined := self._definitions.get(name)) is None:
            advice = suggest(name, self._definitions, f"set it under `vars`, or {_ESCAPE}")
            return self._refuse(at, f"the variable {shown_key(name)} is not defined; {advice}")
        if name in chain or len(chain) >= MAX_DEPTH:
            cycle = " -> ".join((*chain, name))
            return self._refuse(at, f"variables go in a cycle, or too deep ({cycle}); break that")
        if name not in self._values:
            if defined.value is None:
                message = f"the variable `{name}` has no value; set it in the fleet's own `vars`"
                self._refuse(defined.position, message)
            self._values[name] = self.text(defined.value or "", defined.position, (*chain, name))
        self.notes[at] = f"`${{var.{name}}}` is set at {defined.position}"
        return self._values[name]

    def _refuse(self, at: Position, message: str) -> str:
        self.problems.append(Problem(at, message))
        return ""


def escaped(text: str) -> str:
    """Return what a spec must say to get this text."""
    return text.replace(MARK, f"${MARK}")


def _position(node: Map | Items, key: str | int) -> Position:
    return node.positions[str(key)] if isinstance(node, Map) else node.positions[int(key)]
