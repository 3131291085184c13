"""Normalises a guest's request into the one form that is classified, approved and sent."""

import hashlib
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, quote, unquote, unquote_to_bytes

import msgspec

from fleetspec.contract.actions import Intent
from fleetspec.contract.risk import ServiceConfig
from fleetspec.policy import arguments, commands, sameness

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
HOP_BY_HOP = frozenset(
    {"connection", "content-length", "expect", "host", "keep-alive", "te", "trailer"}
    | {"transfer-encoding", "upgrade"}
)

# Credentials, and headers with which a service would do something other than what was classified.
_DROPPED = HOP_BY_HOP | {"authorization", "proxy-authorization", "accept-encoding", "forwarded"}
_DROPPED_PREFIX = ("fleetspec-", "x-http-method", "x-method-", "x-original-", "x-rewrite-")
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+\n[\t -~]*", re.ASCII)
# Servers differ on these, once decoded.
_AMBIGUOUS = re.compile(r"[%\\;#]|[. ](/|\Z)")
# With these, a proxy that decodes a path could change the query or the headers too.
_ESCAPING = re.compile(rb"[?\0-\x1f\x7f]|%(25)*(3f|[01][0-9a-f]|7f)", re.IGNORECASE)
_OVERRIDE = re.compile(r"[_. \[]method(\[.*)?", re.IGNORECASE)
_IN_SEGMENT = "!$&'()*+,=:@"
# MCP's housekeeping and listing methods, which have no effect.
UPKEEP = re.compile(
    r"initialize|ping|server/discover|subscriptions/listen|logging/setLevel|notifications/[\w/]+"
    r"|(tools|prompts|resources|resources/templates)/list"
    r"|tasks/(get|list|result)|completion/complete"
)


def of_request(
    name: str,
    service: ServiceConfig,
    method: str,
    target: str,
    headers: Iterable[tuple[str, str]],
    body: bytes,
) -> Intent:
    """`target` is what follows the service's name. Raises ValueError if it cannot be sent."""
    if method not in METHODS:
        raise ValueError(f"the method must be one of {', '.join(METHODS)}")
    raw_path, _, query = target.partition("?")
    path, doubt = _path(raw_path)
    intent = Intent(
        kind=service.kind,
        service=name,
        method=method,
        path=path,
        query=quote(query.encode("latin-1"), safe=f"{_IN_SEGMENT}%/?;[]"),
        headers=_headers(headers, service),
        body=body,
    )
    if service.kind == "mcp" and path not in ("", "/"):
        raise ValueError("an MCP service has one URL; add no path to it")
    try:
        return msgspec.structs.replace(intent, tool=_tool(intent), unreadable=doubt)
    except ValueError as error:
        return msgspec.structs.replace(intent, unreadable=str(error))


def of_tool(name: str, given: bytes) -> Intent:
    try:
        arguments.parse_json(given)
    except ValueError as error:
        return Intent(kind="guest", tool=name, body=given, unreadable=str(error))
    return Intent(kind="guest", tool=name, body=given)


def of_workspace(operation: str, given: bytes) -> Intent:
    intent = msgspec.structs.replace(of_tool(operation, given), kind="workspace")
    try:
        commands.steps(operation, given)
    except (ValueError, RecursionError) as error:
        return msgspec.structs.replace(intent, unreadable=intent.unreadable or str(error))
    return intent


def is_upkeep(intent: Intent) -> bool:
    return intent.kind == "mcp" and intent.tool is None and not intent.unreadable


def fingerprint(intent: Intent) -> str:
    """Hash the action, ignoring its headers, its JSON layout and its JSON-RPC id."""
    readings = [] if intent.unreadable else arguments.of(intent)
    is_clear = len(readings) == 1
    found = readings[0] if is_clear else arguments.Arguments((), None)
    if found.body is None:
        content_type = dict(intent.headers).get("content-type", "")
        body = sameness.without_boundaries(content_type, intent.body)
    else:
        body = "".join(map(arguments.canonical, (found.body, *found.answers)))
    return _hashed(intent, sorted(found.query) if is_clear else intent.query, body)


def paths(intent: Intent) -> set[str] | None:
    """Return each path that a server may read, or None if they cannot be listed."""
    path = intent.path or "/"
    decoded = unquote(path)
    if _AMBIGUOUS.search(decoded):
        return None
    return {decoded, re.sub("/+", "/", decoded), unquote(path.replace("%2F", "%252F"))}


def verbatim_fingerprints(intent: Intent) -> set[str]:
    """Return the fingerprints that a scheduler which did not parse the body would have stored."""
    queries = (intent.query, sorted(parse_qsl(intent.query, keep_blank_values=True)))
    return {_hashed(intent, query, intent.body) for query in queries}


def idempotency_key(
    instance_id: str, name: str, service: ServiceConfig, headers: Iterable[tuple[str, str]]
) -> str | None:
    """Return the client's key, scoped so that instances which share a credential cannot collide."""
    wanted = service.idempotency_header.lower()
    given = [value for header, value in headers if header.lower() == wanted and value]
    # An MCP client sets its headers once, for all its calls.
    if not given or service.kind == "mcp":
        return None
    return hashlib.sha256(msgspec.json.encode([instance_id, name, given])).hexdigest()[:32]


def _hashed(intent: Intent, query: object, body: object) -> str:
    place = (intent.service, intent.method, (intent.path or "").rstrip("/"), intent.tool)
    return hashlib.sha256(msgspec.json.encode([place, query, body])).hexdigest()


def _path(raw: str) -> tuple[str, str | None]:
    segments: list[bytes] = []
    for segment in map(unquote_to_bytes, raw.encode("latin-1").split(b"/")):
        if segment == b".." and segments:
            segments.pop()
        elif b".." in re.split(rb"[/\\;]", unquote_to_bytes(segment)):
            raise ValueError("the path leads out of the service's URL")
        elif segment not in (b"", b"."):
            segments.append(segment)
    path = "".join(f"/{quote(segment, safe=_IN_SEGMENT)}" for segment in segments)
    doubtful = any(_ESCAPING.search(segment) for segment in segments)
    return path + "/" * raw.endswith("/"), "servers read its path differently" if doubtful else None


def _headers(
    given: Iterable[tuple[str, str]], service: ServiceConfig
) -> tuple[tuple[str, str], ...]:
    added = (*service.headers, *service.plain_headers, service.idempotency_header)
    dropped = _DROPPED | {name.lower() for name in added}
    kept = []
    for name, value in given:
        if not _HEADER.fullmatch(f"{name}\n{value}"):
            raise ValueError("a header is malformed, or is not ASCII")
        plain = name.lower().replace("_", "-")  # as CGI and its heirs read it
        if not ({plain, name.lower()} & dropped or plain.startswith(_DROPPED_PREFIX)):
            kept.append((name.lower(), value))
    return tuple(kept)


def _overrides_method(found: arguments.Arguments) -> bool:
    """Some services take a plain `method` for `_method`, if it names one."""
    fields = [*found.query, *(found.body if isinstance(found.body, arguments.Pairs) else ())]
    return any(_OVERRIDE.fullmatch(key) for key, _ in fields) or any(
        isinstance(each.value, str) and each.value.strip().upper() in METHODS
        for each in found.named("_method")
    )


def _tool(intent: Intent) -> str | None:
    """Return the MCP tool that is called, if any. Raise ValueError if the call cannot be parsed."""
    if intent.kind != "mcp":
        if any(map(_overrides_method, arguments.of(intent))):
            raise ValueError("its `_method` may override its method")
        return None
    if intent.method in ("GET", "DELETE") and not intent.body:
        return None
    message = arguments.mcp_message(intent)
    method, name = message.method, message.name
    for header, value in intent.headers:
        if value != {"mcp-method": method, "mcp-name": name or value}.get(header, value):
            raise ValueError(f"its {header} header contradicts its body")
    if method is None or UPKEEP.fullmatch(method):
        return None
    if method == "tools/call" and not name:
        raise ValueError("it names no tool")
    return name if method == "tools/call" else method
