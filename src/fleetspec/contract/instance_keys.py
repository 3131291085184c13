"""An agent's only instance becomes its instance 1 when `count` is added, and the reverse."""

from collections.abc import Container

from fleetspec.contract.names import split_name

_OTHER_KEY = {"": "1", "1": ""}


def aliases(key: str) -> tuple[str, ...]:
    """Return the keys that a declared instance may have had, with the given one first."""
    return (key, _OTHER_KEY[key]) if key in _OTHER_KEY else (key,)


def current(key: str, declared: Container[str]) -> str:
    """Return the key under which `declared` has that instance, or else the given key."""
    return next((alias for alias in aliases(key) if alias in declared), key)


def unit_aliases(unit: str) -> list[str]:
    """Like `aliases`, for TENANT/AGENT[/KEY]. A shard's key has two digits, so it has no other."""
    tenant, agent, key = split_name(unit)
    return [f"{tenant}/{agent}/{alias}".rstrip("/") for alias in aliases(key)]
