"""Writes a merged spec as one YAML document, which loads as the same fleet."""

import re
from typing import Any, ClassVar

import yaml

from fleetspec.spec import variables
from fleetspec.spec.reader import NULLS, is_garbled
from fleetspec.spec.tree import Items, Map, Node

_TEXT = "tag:yaml.org,2002:str"


class _Dumper(yaml.SafeDumper):  # type: ignore[misc]
    """Every value is text until its key types it, so numbers and booleans need no quotes."""

    yaml_implicit_resolvers: ClassVar[dict[str, Any]] = {}


def _represent(dumper: _Dumper, text: str) -> Any:
    needs_quotes = text in NULLS or is_garbled(text) or not text.isprintable()
    return dumper.represent_scalar(_TEXT, text, style='"' if needs_quotes else None)


_Dumper.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("null$"), ["n"])
_Dumper.add_representer(str, _represent)


def as_yaml(root: Map) -> str:
    options = {"sort_keys": False, "allow_unicode": True, "width": 100, "default_flow_style": None}
    return str(yaml.dump(_plain(root), Dumper=_Dumper, **options))


def _plain(node: Node) -> object:
    if isinstance(node, Map):
        return {key: _plain(value) for key, value in node.items()}
    if isinstance(node, Items):
        return [_plain(each) for each in node]
    return node and variables.escaped(node)
