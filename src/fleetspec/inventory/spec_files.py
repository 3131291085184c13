"""Edits a spec's files in place. Comments, order, anchors and quotes stay as they were written."""

import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import Comment, CommentedMap, CommentedSeq, LineCol
from ruamel.yaml.error import CommentMark, YAMLError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scalarstring import DoubleQuotedScalarString
from ruamel.yaml.tokens import CommentToken
from ruamel.yaml.util import load_yaml_guess_indent

from fleetspec.errors import UsageError
from fleetspec.spec import variables
from fleetspec.spec.reader import NULLS, is_garbled, parse
from fleetspec.spec.replacing import replace_file
from fleetspec.spec.text import UNDECODED, read_text


class _TextResolver(VersionedResolver):
    """As in a spec, every value is text. So `0755`, `1.10` and `True` are written back as such."""

    @property
    def versioned_resolver(self) -> Any:
        return {
            "<": [("tag:yaml.org,2002:merge", re.compile("^<<$"))],
            "": [("tag:yaml.org,2002:null", re.compile("^$"))],
        }


class SpecFile:
    def __init__(self, path: Path) -> None:
        self.path, self._yaml = path, YAML()
        self._yaml.Resolver, self._yaml.preserve_quotes = _TextResolver, True
        self._yaml.width = 2**16
        self._tail = ""  # the comments that followed a removed last key
        self._bytes = path.read_bytes() if path.exists() else b""
        text = read_text(path) if path.exists() else ""
        try:
            document, _, offset = load_yaml_guess_indent(text, yaml=self._yaml)
            indented = re.search(r"(?m)^( +)[^\s#-]", text)
            indent = len(indented[1]) if indented else 2
            self._yaml.indent(mapping=indent, sequence=(offset or 0) + 2, offset=offset or 0)
            self._yaml.explicit_start = bool(re.search(r"(?m)^---", text))
            # The library drops the comments of a file that has nothing else, and those above `---`.
            self._head = re.split(r"(?m)^---", text)[0] if self._yaml.explicit_start else ""
            self._head = text if document is None else self._head
            self._document = document or CommentedMap()
            _keep_anchors(self._document)
            is_faithful = UNDECODED not in text and (
                document is None or parse(self._text(), "")[0] == parse(text, "")[0]
            )
        except (YAMLError, UsageError):
            is_faithful = False
        if not is_faithful:
            raise UsageError(
                f"{path}: cannot be edited without changing it; save it as UTF-8 without tabs, "
                "or move `hosts` and `groups` to a file of their own"
            )

    def set(self, path: tuple[str, ...], value: Any) -> None:
        """Set a key, and make the mappings above it."""
        self._unshared(path[:-1])[path[-1]] = _written(value, flow=len(path) > 2)

    def remove(self, path: tuple[str, ...]) -> None:
        """Remove a key of a nested mapping, also if `<<` supplies it."""
        *above, key = path
        node = self._unshared(above)
        if any(key in merged for merged in node.merge):
            node = _write_out(self._unshared(above[:-1]), above[-1])
        # The library keeps the comment lines below a value with that value.
        if (comment := node.ca.items.pop(key, [None] * 3)[2]) is not None:
            self._put_below(path, comment.value.partition("\n")[2])
        del node[key]
        if not node and not node.fa.flow_style():
            # After a comment, the library would write `{}` where it cannot be parsed.
            node.ca.comment = None
            self._unshared(above[:-1]).ca.items.get(above[-1], [None] * 4)[2:] = None, None

    def save(self) -> None:
        text = self._text()
        text = text.replace("\n", "\r\n") if b"\r" in self._bytes else text
        replace_file(self.path, text.encode(json.detect_encoding(self._bytes)))

    def _put_below(self, path: tuple[str, ...], lines: str) -> None:
        """Put comment lines above whatever follows a key."""
        comment = CommentToken(lines, CommentMark(0))
        for depth in reversed(range(len(path))) if lines else ():
            node = self._unshared(path[:depth])
            keys = [key for key, _ in node.non_merged_items()]
            if later := keys[keys.index(path[depth]) + 1 :]:
                comments = node.ca.items.setdefault(later[0], [None] * 4)
                comments[1] = [comment, *(comments[1] or ())]
                return
        self._tail = lines + self._tail

    def _unshared(self, path: Sequence[str]) -> CommentedMap:
        """Return the mapping at a path, made or copied so that an edit of it reaches no other."""
        node: CommentedMap = self._document
        for key in path:
            inner = node.get(key)
            is_inherited = key not in dict(node.non_merged_items())
            if not isinstance(inner, CommentedMap):
                node[key] = CommentedMap()
            elif is_inherited or (inner.anchor.value and node is not self._document):
                _write_out(node, key)
            node = node[key]
        return node

    def _text(self) -> str:
        self._yaml.dump(self._document, buffer := io.StringIO())
        text = buffer.getvalue() + self._tail
        return text if text.startswith(self._head) else f"{self._head.rstrip()}\n{text}".lstrip()


def _keep_anchors(node: Any) -> None:
    """The library would drop the anchor of a mapping or a list that no alias uses."""
    if isinstance(node, CommentedMap | CommentedSeq) and not node.anchor.always_dump:
        node.anchor.always_dump = bool(node.anchor.value)
        for inner in node.values() if isinstance(node, CommentedMap) else node:
            _keep_anchors(inner)


def _write_out(parent: CommentedMap, key: str) -> CommentedMap:
    """Replace a mapping with a copy that has no anchor and no `<<`, and return the copy."""
    copy: CommentedMap = _copied(parent[key], _is_written_at(parent, key))
    parent[key] = copy
    return copy


def _copied(node: Any, takes_comments: bool) -> Any:
    """Anchored values inside the node stay shared, until an edit goes into them too."""

    def inner(value: Any, is_here: bool) -> Any:
        is_nested = isinstance(value, CommentedMap | CommentedSeq) and not value.anchor.value
        return _copied(value, takes_comments and is_here) if is_nested else value

    copy: Any
    if isinstance(node, CommentedMap):
        copy = CommentedMap((key, inner(node[key], _is_written_at(node, key))) for key in node)
    else:
        copy = CommentedSeq(inner(value, True) for value in node)
    if node.fa.flow_style():
        copy.fa.set_flow_style()
    # The original is now written where it is next used, and its comments must not go with it.
    for attribute in (Comment.attrib, LineCol.attrib) if takes_comments else ():
        if hasattr(node, attribute):
            setattr(copy, attribute, getattr(node, attribute))
            delattr(node, attribute)
    return copy


def _is_written_at(parent: CommentedMap, key: str) -> bool:
    """Whether the text of a nested value follows this key. That of an alias comes earlier."""
    place, start = (parent.lc.data or {}).get(key), getattr(parent[key], "lc", None)
    if not place or not start or start.line is None:
        return False
    return [start.line, start.col] > list(place[:2])


def _written(value: Any, *, flow: bool) -> Any:
    if isinstance(value, dict):
        mapping = CommentedMap((key, _written(each, flow=True)) for key, each in value.items())
        if flow:
            mapping.fa.set_flow_style()
        return mapping
    text = variables.escaped(value)
    needs_quotes = text in NULLS or is_garbled(text) or not text.isprintable() or ":" in text
    return DoubleQuotedScalarString(text) if needs_quotes else text
