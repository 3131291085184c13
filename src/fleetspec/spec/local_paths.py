"""Rewrites an included file's relative paths, so that they start at the fleet's directory."""

import functools
import posixpath
from collections.abc import Callable

from fleetspec.spec import keys
from fleetspec.spec.model import hosts, images
from fleetspec.spec.model.base import Section
from fleetspec.spec.model.deploys import BUILT_IN, Deploys
from fleetspec.spec.model.document import Document
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.oci import split_archive
from fleetspec.spec.tree import Items, Map, Node

_Rewrite = Callable[[Node, str], Node]


def rebased(document: Map, prefix: str) -> Map:
    """Return a copy, as aliases share nodes. `prefix` leads from the fleet to the file."""
    result = _below(document, (), prefix)
    assert isinstance(result, Map)
    return result


def _joined(prefix: str, written: str) -> str:
    if not written or written.startswith(("/", "~")):
        return written
    path = posixpath.normpath(f"{prefix}/{written}")
    return path if path.split("/")[0] in (".", "..") else f"./{path}"


def _path(node: Node, prefix: str) -> Node:
    if isinstance(node, Items):
        return Items((_path(each, prefix) for each in node), node.positions)
    return _joined(prefix, node) if isinstance(node, str) else node


def _path_or_url(node: Node, prefix: str) -> Node:
    return node if isinstance(node, str) and "://" in node else _path(node, prefix)


def _deploy(node: Node, prefix: str) -> Node:
    if isinstance(node, Items):
        return Items((_deploy(each, prefix) for each in node), node.positions)
    return node if node in BUILT_IN else _path(node, prefix)


def _archive(node: Node, prefix: str) -> Node:
    if not (isinstance(node, str) and (archive := split_archive(node))):
        return node
    return ":".join(filter(None, (_joined(prefix, archive[0]), archive[1])))


def _paths_as_keys(node: Node, prefix: str) -> Node:
    if not isinstance(node, Map):
        return node
    result = Map()
    for written, value in node.items():
        result.put(_joined(prefix, written), value, node.positions[written])
    return result


# Every key that can hold a path on the operator's machine.
REWRITES: dict[type[Section], dict[str, _Rewrite]] = {
    Document: {"checks": _path, "promote_from": _path},
    Deploys: {"before": _deploy, "after": _deploy},
    Secret: {"file": _path, "directory": _path},
    hosts.Firecracker: {"archive": _path_or_url},
    hosts.Ssh: {"key": _path, "known_hosts": _path},
    images.Image: {"build": _path, "oci": _archive},
    images.Build: {"context": _path, "dockerfile": _path},
    images.Debian: {"pip": _path, "npm": _path, "copy": _paths_as_keys},
    images.Registry: {"ca": _path},
}


@functools.cache
def _ways() -> set[keys.Place]:
    """The places of those sections, and the places that lead to them."""
    found = (place for place, kind in keys.sections().items() if kind in REWRITES)
    return {place[:length] for place in found for length in range(len(place) + 1)}


def _below(node: Node, place: keys.Place, prefix: str) -> Node:
    if isinstance(node, Items):
        return Items((_below(each, place, prefix) for each in node), node.positions)
    if not isinstance(node, Map):
        return node
    kind, ways, result = keys.sections().get(place), _ways(), Map()
    rewrites = REWRITES.get(kind, {}) if kind else {}
    for key, value in node.items():
        if (inner := (*place, key if kind else "NAME")) in ways:
            value = _below(value, inner, prefix)
        result[key] = rewrites[key](value, prefix) if key in rewrites else value
    result.positions.update(node.positions)
    if kind is Secret and "command" in node and "directory" not in node:
        result.put("directory", _joined(prefix, "."), node.positions["command"])
    return result
