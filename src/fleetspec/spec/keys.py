"""Looks up where the models allow each key."""

import functools
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from fleetspec.spec.model.base import Section
from fleetspec.spec.model.document import Document
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.tree import KeyPath

Place = tuple[str, ...]  # a path with NAME for each name, and without the numbers of list items
_MOST_HOMES = 3


def keys_at(path: KeyPath) -> list[str]:
    return list(_fields(sections()[_place(path)]))


def homes_of(key: str, near: KeyPath) -> list[str]:
    """Return the sections that allow the key and share the longest path with `near`."""
    here = _place(near)

    def shared(place: Place) -> int:
        return sum(place[:length] == here[:length] for length in range(1, len(here) + 1))

    # A secret's `env` and `command` are not the ones that anybody misplaces.
    homes = [at for at, kind in sections().items() if kind is not Secret and key in _fields(kind)]
    most = max(map(shared, homes), default=0)
    closest = sorted((place for place in homes if shared(place) == most), key=len)
    return [".".join(place) for place in closest[:_MOST_HOMES]]


def _place(path: KeyPath) -> Place:
    place: Place = ()
    for part in path:
        if isinstance(part, str):
            place += (part if place in sections() else "NAME",)
    return place


@functools.cache
def sections() -> dict[Place, type[Section]]:
    """Return the kind of section that the models allow at each place."""
    return dict(_walk(Document, ()))


def _walk(kind: Any, place: Place) -> Iterator[tuple[Place, type[Section]]]:
    while get_origin(kind) not in (None, dict):  # `Annotated`, `| None` and lists
        kind = get_args(kind)[0]
    if get_origin(kind) is dict:
        yield from _walk(get_args(kind)[1], (*place, "NAME"))
    elif isinstance(kind, type) and issubclass(kind, Section):
        yield place, kind
        for key, annotation in _fields(kind).items():
            yield from _walk(annotation, (*place, key))


@functools.cache
def _fields(kind: type[Section]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
