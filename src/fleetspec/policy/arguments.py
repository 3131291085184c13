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


class Reading(NamedTuple):
    value: object
    spelled: bool = True  # its key is in the rule's own case, with the same separators
    exact: bool = True  # and it is not in a list, in text or under a bracketed key


ABSENT = Reading(object(), exact=False)


class Arguments(NamedTuple):
    query: tuple[tuple[str, str], ...]
    body: object  # None if there is none that we can read
    opaque: bool = False  # there is an unreadable body, which may hold any argument
    answers: tuple[object, ...] = ()  # to an MCP tool's questions

    def named(self, name: str) -> list[Reading]:
        """Return each value that a service may read for `name`, and ABSENT if it may find none."""
        query, body = _find(Pairs(self.query), name), _find(self.body, name)
        answered = self.answered(name)
        # A service that takes its arguments from the body would not see one in the query.
        main, other = (query, []) if self.body is None else (body, query)
        found = [*main, *answered, *(each._replace(exact=False) for each in other)]
        is_given = any(each.spelled for each in (*main, *answered))
        return found if is_given else [*found, ABSENT]

    def answered(self, name: str) -> list[Reading]:
        return [each for answer in self.answers for each in _find(answer, name)]


class McpMessage(NamedTuple):
    method: str | None  # None: an answer to the server
    name: str | None
    arguments: object
    answers: tuple[object, ...]


def of(intent: Intent) -> list[Arguments]:
    """Return every reading of the call. Raise ValueError if a body does not match its type."""
    bodies = _bodies(intent)
    return [body._replace(query=query) for query in _forms(intent.query) for body in bodies]


def _bodies(intent: Intent) -> list[Arguments]:
    if not intent.body:
        return [Arguments((), None)]
    if intent.kind == "mcp":
        message = mcp_message(intent)
        return [Arguments((), message.arguments, answers=message.answers)]
    declared = _content_type(intent)
    looks_like_json = intent.body.lstrip()[:1] in (b"{", b"[")
    if _JSON.fullmatch(declared) or (looks_like_json and not declared):
        return [Arguments((), parse_json(intent.body))]
    if _FORM.fullmatch(declared) and not looks_like_json:
        return [Arguments((), Pairs(form)) for form in _forms(intent.body.decode("latin-1"))]
    return [Arguments((), None, opaque=True)]


def mcp_message(intent: Intent) -> McpMessage:
    if not _JSON.fullmatch(_content_type(intent)):
        raise ValueError("its Content-Type is not JSON in UTF-8")
    message = _unambiguous(parse_json(intent.body))
    params = _unambiguous(message.get("params", Pairs()))
    method, name = message.get("method"), params.get("name")
    if not (isinstance(method, str | None) and isinstance(name, str | None)):
        raise ValueError("its method or its name is not text")
    given = params.get("arguments", Pairs()) if method == "tools/call" else message.get("params")
    results = [each.value for each in _find(Pairs(message.items()), "result")]
    for responses in _find(Pairs(params.items()), "inputResponses"):
        results += _inside(responses.value)
    contents = [each.value for result in results for each in _find(result, "content")]
    return McpMessage(method, name, given, tuple(c for c in contents if isinstance(c, Pairs)))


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


def _forms(text: str) -> list[tuple[tuple[str, str], ...]]:
    """Servers take a bare `;` for text, for a separator, or for a reason to skip its field."""
    skipped = "&".join(field for field in text.split("&") if ";" not in field)
    try:
        return [
            tuple(parse_qsl(form, keep_blank_values=True, max_num_fields=MAX_FIELDS))
            for form in dict.fromkeys([text, text.replace(";", "&"), skipped])
        ]
    except ValueError:
        raise ValueError(f"its query or form has over {MAX_FIELDS:,} fields") from None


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


def _find(value: object, name: str) -> list[Reading]:
    """A dot in `name` goes into an object, or into text that holds one as JSON."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            value = [parse_json(value.encode())]
        except ValueError:
            return [Reading([], exact=False)]  # like any list, it may meet any condition
    if isinstance(value, Pairs):
        return [each for key, inner in value for each in _under(key, inner, name)]
    # In a list, as in a bulk call, the rule cannot tell which one counts.
    name = re.sub(r"\A\d+\.", "", name)
    return [
        each._replace(exact=False)
        for inner in _inside(value)
        for each in _find(inner, name) or ([ABSENT] if isinstance(inner, Pairs) else [])
    ]


def _under(key: str, value: object, name: str) -> list[Reading]:
    """A key may be a path of its own, as a form's `items[0][amount]` is."""
    if _loosely(name) in (_loosely(key), _loosely(key.partition("[")[0])):
        return [Reading(value, _steps(key) == _steps(name), key == name)]
    steps, wanted = _steps(key), _steps(name)
    if not wanted or any(_loosely(a) != _loosely(b) for a, b in zip(steps, wanted, strict=False)):
        return []
    spelled = steps == wanted[: len(steps)]
    if len(steps) >= len(wanted):
        return [Reading(value, spelled, exact=False)]
    rest = ".".join(wanted[len(steps) :])
    return [
        Reading(each.value, each.spelled and spelled, each.exact and name == f"{key}.{rest}")
        for each in _find(value, rest)
    ]


def _steps(key: str) -> list[str]:
    """Split a key into its path, without list indexes."""
    return [step for step in re.split(r"[.\[\]]", key) if step and not step.isdigit()]
