"""A call's arguments, with every reading that a service might give them."""

import json
import re
from decimal import Decimal
from typing import NamedTuple
from urllib.parse import parse_qsl

from fleetspec.contract.actions import Intent

MAX_DEPTH = 64
MAX_FIELDS = 10_000

_JSON = re.compile(r"application/([\w.-]+\+)?json(\s*;\s*charset=\"?utf-?8\"?)?")
_FORM = re.compile(r"application/x-www-form-urlencoded(\s*;\s*charset=\"?utf-?8\"?)?")


class Pairs(list[tuple[str, object]]):
    """An object as it was written, with any key that it repeats."""


class Arguments(NamedTuple):
    query: tuple[tuple[str, str], ...]
    body: object  # None if there is none that we can read
    opaque: bool = False  # there is one, and it may hold any argument

    def named(self, name: str) -> list[tuple[bool, object]]:
        """Each value that might be taken for it, and whether its key is spelled just so."""
        return [*_find(Pairs(self.query), name), *_find(self.body, name)]


class McpMessage(NamedTuple):
    method: str | None  # None: an answer to the server
    name: str | None
    arguments: object


def of(intent: Intent) -> Arguments:
    """Raises ValueError if a body is not what it says that it is."""
    query = _form(intent.query)
    if intent.kind == "mcp":
        return Arguments(query, mcp_message(intent).arguments if intent.body else None)
    if not intent.body:
        return Arguments(query, None)
    declared = _content_type(intent)
    looks_like_json = intent.body.lstrip()[:1] in (b"{", b"[")
    if _JSON.fullmatch(declared) or (looks_like_json and not declared):
        return Arguments(query, parse_json(intent.body))
    if _FORM.fullmatch(declared) and not looks_like_json:
        return Arguments(query, Pairs(_form(intent.body.decode("latin-1"))))
    return Arguments(query, None, opaque=True)


def mcp_message(intent: Intent) -> McpMessage:
    if not _JSON.fullmatch(_content_type(intent)):
        raise ValueError("its Content-Type is not JSON in UTF-8")
    message = _unambiguous(parse_json(intent.body))
    params = _unambiguous(message.get("params", Pairs()))
    method, name = message.get("method"), params.get("name")
    if not (isinstance(method, str | None) and isinstance(name, str | None)):
        raise ValueError("its method or its name is not text")
    given = params.get("arguments", Pairs()) if method == "tools/call" else message.get("params")
    return McpMessage(method, name, given)


def parse_json(content: bytes) -> object:
    def refuse(word: str) -> object:
        raise ValueError(word)

    try:
        value = json.loads(
            content.decode(),
            object_pairs_hook=Pairs,
            parse_float=Decimal,
            parse_int=Decimal,
            parse_constant=refuse,
        )
    except (ValueError, ArithmeticError, RecursionError):
        raise ValueError("its body is not JSON in UTF-8") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        if not (level := [inner for each in level for inner in _inside(each)]):
            return value
    raise ValueError(f"its body is nested over {MAX_DEPTH} deep")


def canonical(value: object) -> str:
    if isinstance(value, Pairs):
        members = sorted(f"{json.dumps(key)}:{canonical(inner)}" for key, inner in value)
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(canonical, value)) + "]"
    if isinstance(value, Decimal):
        sign, digits, exponent = value.as_tuple()
        kept = "".join(map(str, digits)).rstrip("0")
        return f"{'-' * sign}{kept}e{int(exponent) + len(digits) - len(kept)}" if kept else "0"
    return json.dumps(value)


def _inside(value: object) -> list[object]:
    if isinstance(value, Pairs):
        return [inner for _, inner in value]
    return value if isinstance(value, list) else []


def _content_type(intent: Intent) -> str:
    types = {value.lower() for name, value in intent.headers if name == "content-type"}
    if len(types) > 1 or any(name == "content-encoding" for name, _ in intent.headers):
        raise ValueError("its body is encoded, or has two types")
    return "".join(types)


def _form(text: str) -> tuple[tuple[str, str], ...]:
    try:
        if ";" not in text:
            return tuple(parse_qsl(text, keep_blank_values=True, max_num_fields=MAX_FIELDS))
    except ValueError:
        pass
    raise ValueError(f"its query or form has a bare `;`, or over {MAX_FIELDS:,} fields")


def _unambiguous(value: object) -> dict[str, object]:
    if not isinstance(value, Pairs):
        raise ValueError("it is not one JSON-RPC message")
    ours = ("method", "params", "name", "arguments")
    keys = [key for key, _ in value if _loosely(key) in ours]
    if len(set(keys)) < len(keys) or set(keys) - set(ours):
        raise ValueError("a key of its message is repeated, or in another case")
    return dict(value)


def _loosely(key: str) -> str:
    """Many servers ignore a key's case, and some its separators."""
    return re.sub(r"[\s_.\[\]-]", "", key).casefold()


def _find(value: object, name: str) -> list[tuple[bool, object]]:
    """A dot in `name` goes into an object."""
    if not isinstance(value, Pairs):
        # In a list, as in a bulk call, the rule cannot tell which one counts.
        return [(False, found) for inner in _inside(value) for _, found in _find(inner, name)]
    first, _, rest = name.partition(".")
    wanted, outer = _loosely(name), _loosely(first)
    found: list[tuple[bool, object]] = []
    for key, inner in value:
        if wanted in (_loosely(key), _loosely(key.partition("[")[0])):
            found.append((key == name, inner))
        elif rest and _loosely(key) == outer:
            found += [(exact and key == first, deep) for exact, deep in _find(inner, rest)]
    return found
