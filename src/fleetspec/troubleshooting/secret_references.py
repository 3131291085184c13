"""Finds and reads every secret that a fleet refers to."""

import dataclasses
from collections.abc import Iterator, Mapping

from fleetspec.spec import Fleet, SecretRef
from fleetspec.spec.secrets import SecretError, resolve


def read_all(fleet: Fleet) -> tuple[list[bytes], list[str]]:
    """Return the values, and why each of the others cannot be read."""
    values, errors = [], []
    for reference in dict.fromkeys(_within(fleet, set())):
        try:
            values.append(resolve(reference))
        except SecretError as error:
            errors.append(str(error))
    return values, list(dict.fromkeys(errors))


def _within(value: object, seen: set[int]) -> Iterator[SecretRef]:
    """It follows every field, so that it also finds the secrets of keys that are added later."""
    if isinstance(value, str | int) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, SecretRef):
        yield value
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if field.name != "source":
                yield from _within(getattr(value, field.name), seen)
    elif isinstance(value, Mapping | tuple | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _within(each, seen)
