"""Parses YAML text into a tree.

Every scalar stays the text that was written, and the key that holds it decides what it means.
So `no`, `1.10`, `0755` and `22:22` never turn into something else on the way.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml
from yaml import MarkedYAMLError, YAMLError, events

from fleetspec.spec.problems import Position, Problem, SpecError, shown_key
from fleetspec.spec.text import UNDECODED, character_name
from fleetspec.spec.tree import Items, Map, Node

MAX_DEPTH = 32
MAX_VALUES = 1_000_000
MAX_SCALAR_LENGTH = 65_536
MAX_EXPANDED_TEXT = 64 * 2**20

NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_TAGS = {None, *(f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "bool", "map", "seq"))}
_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
_DASHES = "\u2010-\u2015\u2212"
_SPACES = "\u00a0\u2000-\u200a\u202f\u3000"
_INVISIBLE = "\u00ad\u200b\u2060\ufeff"
# In unquoted text. Prose may hold a dash or an apostrophe, and `512 MiB` any kind of space.
_PASTED = re.compile(
    f"^[{_QUOTES}{_DASHES}]|(?<![0-9])[{_SPACES}]|[{_SPACES}]$|[{_INVISIBLE}]|\uff1a(?= |$)"
)
_ANY_PASTED = re.compile(f"[{_QUOTES}{_DASHES}{_SPACES}{_INVISIBLE}\uff1a]")
REPEATED_MERGE = (
    "`<<` is given twice; write one, as in `<<: [*first, *second]`, where the first wins"
)


def parse(text: str, file: str) -> tuple[Node, list[Problem]]:
    """Return the document and its non-fatal problems. Raises SpecError if it cannot be parsed."""
    builder = _Builder(text, file)
    try:
        return builder.document()
    except (YAMLError, UnicodeError) as error:
        problem = _explain(error, text.split("\n"), Position(file, builder.line))
        raise SpecError([*builder.problems, problem]) from None


def is_garbled(value: object) -> bool:
    """Whether `parse` reports this text when it is unquoted."""
    return isinstance(value, str) and (UNDECODED in value or bool(_PASTED.search(value)))


class _Builder:
    def __init__(self, text: str, file: str) -> None:
        # Unlike the parsers in Python, libyaml reads a tab after a colon or a value. Unlike the
        # older copy in ruamel.yaml, PyYAML's also reads `[host:443]`.
        self.events: Iterator[Any] = yaml.parse(text, yaml.CBaseLoader)
        self.file = file
        self.line = 1
        self.problems: list[Problem] = []
        self.anchors: dict[str, tuple[Node, int, int] | None] = {}  # None while still open
        self.values = 0
        self.characters = 0

    def document(self) -> tuple[Node, list[Problem]]:
        root: Node = None
        for event in self.events:
            if isinstance(event, events.DocumentStartEvent):
                node = self.node(next(self.events), 0)
                if root is not None and node is not None:
                    message = "a second document starts here; remove `---`, or use another file"
                    raise self.fatal(event, message)
                root = root if node is None else node
        return root, self.problems

    def position(self, event: Any) -> Position:
        self.line = event.start_mark.line + 1
        return Position(self.file, self.line)

    def fatal(self, event: Any, message: str) -> SpecError:
        return SpecError([*self.problems, Problem(self.position(event), message)])

    def node(self, event: Any, depth: int) -> Node:
        if isinstance(event, events.AliasEvent):
            return self.alias(event)
        if event.tag not in _TAGS:
            raise self.fatal(event, "YAML tags are not read; quote text that starts with `!`")
        if depth > MAX_DEPTH:
            raise self.fatal(event, f"this is nested more than {MAX_DEPTH} deep; flatten it")
        values, characters = self.values, self.characters
        if event.anchor:
            self.anchors[event.anchor] = None
        node: Node
        if isinstance(event, events.ScalarEvent):
            node = self.scalar(event)
        elif isinstance(event, events.MappingStartEvent):
            node = self.mapping(depth + 1)
        else:
            node = self.sequence(depth + 1)
        self.count(event, 1, len(node) if isinstance(node, str) else 0)
        if event.anchor:
            self.anchors[event.anchor] = (node, self.values - values, self.characters - characters)
        return node

    def count(self, event: Any, values: int, characters: int) -> None:
        self.values += values
        self.characters += characters
        if self.values > MAX_VALUES or self.characters > MAX_EXPANDED_TEXT:
            raise self.fatal(
                event,
                f"the file is too large with its aliases expanded (over {MAX_VALUES:,} values or "
                f"{MAX_EXPANDED_TEXT >> 20}MiB); use blueprints, or split it",
            )

    def alias(self, event: Any) -> Node:
        if event.anchor not in self.anchors:
            raise self.fatal(
                event,
                "this alias has no anchor above it in this file; "
                "define one, or quote text that starts with `*`",
            )
        anchored = self.anchors[event.anchor]
        if anchored is None:
            raise self.fatal(event, "this alias is inside its own anchor; break the cycle")
        node, values, characters = anchored
        self.count(event, values, characters)
        return node

    def scalar(self, event: Any) -> str | None:
        text: str = event.value
        plain = not event.style
        if len(text) > MAX_SCALAR_LENGTH:
            message = f"this value is longer than {MAX_SCALAR_LENGTH:,} characters; use a file"
            raise self.fatal(event, message)
        if not text.isascii() or "\0" in text:
            if "\0" in text:
                raise self.fatal(event, "this escape names no usable character; remove it")
            if UNDECODED in text:
                message = "this text is not UTF-8; save the file as UTF-8"
                self.problems.append(Problem(self.position(event), message))
            elif plain and (pasted := _PASTED.search(text)):
                self.problems.append(Problem(self.position(event), _retype(pasted[0])))
        return None if plain and text in NULLS and event.tag is None else text

    def sequence(self, depth: int) -> Items:
        items = Items()
        for event in self.events:
            if isinstance(event, events.SequenceEndEvent):
                break
            items.positions.append(self.position(event))
            items.append(self.node(event, depth))
        return items

    def mapping(self, depth: int) -> Map:
        mapping = Map()
        merged: list[Map] = []
        has_merge = False
        for event in self.events:
            if isinstance(event, events.MappingEndEvent):
                break
            position = self.position(event)
            key = self.node(event, depth)
            if key is None and isinstance(event, events.ScalarEvent):
                key = event.value
            if not isinstance(key, str):
                raise self.fatal(event, "a key must be text; quote values that start with `{`")
            value = self.node(next(self.events), depth)
            if key == "<<":
                if has_merge:
                    self.problems.append(Problem(position, REPEATED_MERGE))
                has_merge = True
                for other in value if isinstance(value, Items) else [value]:
                    if not isinstance(other, Map):
                        message = "`<<` merges only mappings; give it an alias of one"
                        raise self.fatal(event, message)
                    merged.append(other)
            elif key in mapping:
                first = mapping.positions[key].line
                message = f"{shown_key(key)} is given twice, first on line {first}; keep one"
                self.problems.append(Problem(position, message))
            else:
                mapping.put(key, value, position)
        for other in merged:
            for key, value in other.items():
                if key not in mapping:
                    mapping.put(key, value, other.positions[key])
        return mapping


def _retype(character: str) -> str:
    return (
        f"the line holds a typographic {character_name(character)}, as pasted from a document; "
        "retype it in plain ASCII, or put the value in straight quotes"
    )


def _explain(error: Exception, lines: list[str], reached: Position) -> Problem:
    """The parser's own message is never passed on: it quotes the file, which may hold a secret."""
    line = opened = reached.line
    said = ""
    if isinstance(error, MarkedYAMLError) and error.problem_mark:
        line = min(error.problem_mark.line + 1, len(lines))
        opened = error.context_mark.line + 1 if error.context_mark else line
        said = f"{error.context} {error.problem}"
    for number in (line, line - 1, opened):
        code = lines[max(number, 1) - 1].partition(" #")[0]
        if code.lstrip(" ").startswith("#"):
            continue
        if re.match(r"[ -]*\t", code):
            message = "the line is indented with a tab; replace it with spaces, or delete it"
            return Problem(reached._replace(line=number), message)
        if pasted := _ANY_PASTED.search(code):
            return Problem(reached._replace(line=number), _retype(pasted[0]))
    if lines[line - 1].startswith("```"):
        advice = "this is a Markdown fence; remove it"
    elif "nesting depth" in said:
        advice = f"this is nested more than {MAX_DEPTH} deep; flatten it"
    elif "invalid Unicode" in said:
        advice = "this escape names no usable character; write the character itself"
    elif "escape" in said or "hexdecimal" in said:
        advice = "a backslash in double quotes starts an escape; use single quotes"
    elif "quoted scalar" in said:
        line, advice = opened, "a quote opened here is never closed; close it"
    elif "unexpected ':'" in said:
        advice = "a colon touches a comma or a bracket; put a space after it, or quote the text"
    elif "node content" in said and re.search(r"[\[,] *:", lines[line - 1]):
        advice = "text in brackets starts with a colon; quote it"
    elif "flow" in said and "${var." in lines[line - 1]:
        advice = 'inside `{ }` or `[ ]`, a variable needs quotes; write "${var.NAME}"'
    elif "flow" in said:
        line, advice = opened, "a `{` or `[` is not closed, or lacks a comma; check its entries"
    elif "simple key" in said:
        line, advice = opened, "this is not `key: value`; add the colon and a space after it"
    elif "mapping values" in said:
        advice = (
            "a key cannot start here; check the indentation, the `: ` on the line above, "
            "and quote text that holds `: `"
        )
    elif "block" in said:
        advice = "this does not line up with the entries above; check its indentation and quotes"
    else:
        advice = "this cannot be parsed; quote text that starts with a symbol"
    return Problem(reached._replace(line=line), f"invalid YAML: {advice}")
