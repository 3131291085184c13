"""Copies the keys that pass unchanged from one form of a spec to the next."""

from typing import TypeVar

T = TypeVar("T")


def by_name(kind: type[T], source: object, /, **computed: object) -> T:
    """Build a record from `computed` and the attributes of `source` that match its other fields.

    A field that neither supplies raises AttributeError, so its default never ships by mistake.
    """
    copied = {name: getattr(source, name) for name in kind.__annotations__ if name not in computed}
    return kind(**copied, **computed)
