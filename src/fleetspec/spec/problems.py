"""Positions in a spec, the problems found there, and helpers that word them."""

import bisect
import difflib
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fleetspec.errors import UsageError

MAX_SHOWN = 200
PLAIN_KEY = re.compile(r"[\w.-]{1,63}")
_MAX_COMPARED = 200  # on each side of a name, in alphabetical order
_HARMLESS = re.compile(r"[\w .,:/%+*-]{1,40}")


class Position(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Problem(NamedTuple):
    position: Position
    message: str  # "what is wrong; what to do"

    def __str__(self) -> str:
        return f"{self.position}: {self.message}"


class SpecError(UsageError):
    """Every problem that one pass found, in the order of the files."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(sorted(set(problems)))
        lines = [str(problem) for problem in self.problems[:MAX_SHOWN]]
        if len(self.problems) > MAX_SHOWN:
            lines.append(f"and {len(self.problems) - MAX_SHOWN} more; fix these first")
        super().__init__("\n".join(lines))


def shown(text: object) -> str:
    """Quote a short, plain value. Anything else may be a pasted secret, and is not repeated."""
    return f"`{text}`" if isinstance(text, str) and _HARMLESS.fullmatch(text) else "this value"


def shown_key(key: str) -> str:
    """`NAME:value` and `NAME value` are parsed as keys, so only what looks like a name is shown."""
    return f"`{key}`" if PLAIN_KEY.fullmatch(key) else "this key"


def abridged(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    names = sorted(known)
    middle = bisect.bisect(names, name)
    candidates = names[max(0, middle - _MAX_COMPARED) : middle + _MAX_COMPARED]
    matches = difflib.get_close_matches(name[:100].lower(), candidates, n=1, cutoff=cutoff)
    return matches[0] if matches else None


def suggest(name: str, known: Iterable[str], otherwise: str = "define it") -> str:
    """Return the remedy for a name that is not among the known ones."""
    names = sorted(known)
    if match := nearest(name, names):
        return f"did you mean `{match}`?"
    if not names:
        return otherwise
    return f"use one of {', '.join(names[:24])}{', ...' if len(names) > 24 else ''}"


def left_blank(key: str) -> str:
    return f"`{key}` has no value, which leaves it off; write `{key}: {{}}` for it, or remove it"
