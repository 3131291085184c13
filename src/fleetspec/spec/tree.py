"""A parsed spec: mappings and lists that remember where each entry was written."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from fleetspec.spec.problems import Position

KeyPath: TypeAlias = tuple[str | int, ...]
Node: TypeAlias = "Map | Items | str | None"


class Map(dict[str, Node]):
    __slots__ = ("positions",)

    def __init__(self) -> None:
        self.positions: dict[str, Position] = {}

    def put(self, key: str, value: Node, position: Position) -> None:
        self[key] = value
        self.positions[key] = position

    def copy(self) -> "Map":
        copied = Map()
        copied.update(self)
        copied.positions.update(self.positions)
        return copied


class Items(list[Node]):
    __slots__ = ("positions",)

    def __init__(self, nodes: Iterable[Node] = (), positions: Iterable[Position] = ()) -> None:
        super().__init__(nodes)
        self.positions = list(positions)


@dataclass(frozen=True)
class Source:
    """All of a fleet's files, merged."""

    root: Map
    start: Position
    bases: Mapping[str, Path]  # for each file, where its author's relative paths started
    notes: Mapping[Position, str]  # for each line with a variable, where that is set

    def position(self, *path: str | int) -> Position:
        """Return the position of the path, or else of the nearest entry that would hold it."""
        node: Node = self.root
        position = self.start
        for part in path:
            if isinstance(node, Map) and isinstance(part, int):
                continue  # one item, written without its list
            if isinstance(node, Map) and isinstance(part, str) and part in node.positions:
                position, node = node.positions[part], node.get(part)
            elif isinstance(node, Items) and isinstance(part, int) and part < len(node):
                position, node = node.positions[part], node[part]
            else:
                break
        return position

    def names(self, *path: str) -> set[str]:
        """Return the keys written under a path, valid or not."""
        node: Node = self.root
        for part in path:
            node = node.get(part) if isinstance(node, Map) else None
        return set(node.positions) if isinstance(node, Map) else set()
