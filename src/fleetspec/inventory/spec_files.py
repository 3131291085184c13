"""Edits a spec's files in place. Comments, order, anchors and quotes stay as they were written."""

import io
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import YAMLError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scalarstring import DoubleQuotedScalarString
from ruamel.yaml.util import load_yaml_guess_indent

from fleetspec.errors import UsageError
from fleetspec.spec import variables
from fleetspec.spec.reader import NULLS, is_garbled, parse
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
        node = self._document
        for key in path[:-1]:
            inner = node.get(key)
            is_inherited = key not in dict(node.non_merged_items())
            if not isinstance(inner, CommentedMap):
                node[key] = CommentedMap()
            elif is_inherited or (inner.anchor.value and node is not self._document):
                node[key] = CommentedMap(inner.items())  # Other entries share the anchored one.
            node = node[key]
        node[path[-1]] = _written(value, flow=len(path) > 2)

    def remove(self, path: tuple[str, ...]) -> None:
        node = self._document
        for key in path[:-1]:
            node = node[key]
        del node[path[-1]]

    def save(self) -> None:
        text = self._text()
        text = text.replace("\n", "\r\n") if b"\r" in self._bytes else text
        replace_file(self.path, text.encode(json.detect_encoding(self._bytes)))

    def _text(self) -> str:
        self._yaml.dump(self._document, buffer := io.StringIO())
        text = buffer.getvalue()
        return text if text.startswith(self._head) else f"{self._head.rstrip()}\n{text}".lstrip()


def replace_file(path: Path, content: bytes) -> None:
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _written(value: Any, *, flow: bool) -> Any:
    if isinstance(value, dict):
        mapping = CommentedMap((key, _written(each, flow=True)) for key, each in value.items())
        if flow:
            mapping.fa.set_flow_style()
        return mapping
    text = variables.escaped(value)
    needs_quotes = text in NULLS or is_garbled(text) or not text.isprintable() or ":" in text
    return DoubleQuotedScalarString(text) if needs_quotes else text
