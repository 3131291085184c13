"""Picks the arguments of a pyinfra operation that its title may show. Any other may be secret."""

import inspect
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

# What these names mean is known only for pyinfra's own operations.
_STOCK = "pyinfra.operations."
_SUBJECTS = ("dest", "path", "packages", "service", "user", "group")
# This leaves out a URL, such as that of a private package, which may hold a password.
_PLAIN = re.compile(r"[\w ./@+~=<>*\[\]-]+")


def subjects(command_generator: Callable[[], Any], masked: Callable[[str], str]) -> list[str]:
    # pyinfra's own record of the call is text, in which a value can pass for `name=value`.
    call = inspect.getclosurevars(command_generator).nonlocals
    if not call["func"].__module__.startswith(_STOCK):
        return []
    given = inspect.signature(call["func"]).bind(*call["args"], **call["kwargs"]).arguments
    values: list[object] = []
    for name in _SUBJECTS:
        value = given.get(name)
        values += value if isinstance(value, list | tuple) else [value]
    texts = (masked(str(value)) for value in values if isinstance(value, str | PurePath))
    return [text for text in texts if _PLAIN.fullmatch(text)]
