"""Describes the routes in OpenAPI 3.1."""

import functools
import re
from typing import Any

import msgspec

from fleetspec import __version__
from fleetspec.api.routes import ROUTES, Route
from fleetspec.contract import api, layout
from fleetspec.relay.rejections import ERRORS

_REFERENCE = "#/components/schemas/{name}"
_TEXT = {"type": "string"}
_IN_PATH = {
    "tenant": {**_TEXT, "pattern": "^[a-z0-9][a-z0-9_-]{0,62}$"},
    "id": {**_TEXT, "pattern": f"^[0-9a-f]{{{layout.INSTANCE_ID_LENGTH}}}$"},
    "session": {**_TEXT, "pattern": "^[0-9a-f]{16}$"},
}
_BYTES: dict[str, Any] = {"content": {"application/octet-stream": {}}}
_SCOPES = {"erase": "`manage`", "mint": "`call` and `manage`"}
_ABOUT = f"""\
Manages a tenant's instances through any of its hosts. A body is JSON of up to \
{api.MAX_BODY_BYTES:,} bytes. Requests for an agent go to `/v1/agents/TENANT/AGENT[/KEY]/-/PATH`, \
or with the scope `read` to `/v1/tenants/TENANT/instances/ID/-/PATH`.

A change answers once its work is done, which goes on if the caller leaves. With an \
`Idempotency-Key`, the instance's host gives a repeat the first reply, for \
{api.RECEIPT_SECONDS // 3600} hours. A change that failed is tried again. If a crash interrupted a \
checkpoint, fork or restore, its repeat gets 409. With `Prefer: respond-async`, a change answers \
202 with the instance at once; repeat it with the same key and without that header for its result.

An instance may have {api.MAX_FAMILY} forks and {api.MAX_ASKED_CHECKPOINTS} checkpoints that \
callers asked for. A tenant may have {api.MAX_OPEN_CALLS} API calls and event streams open \
on a host.

With the scope `workspace`, a request or a WebSocket to \
`/v1/tenants/TENANT/instances/ID/ports/PORT/PATH` reaches any port of the guest, loopback \
included. A workspace's routes wake the instance. Its streams and idle WebSockets do not keep it \
awake, and go on after its next wake. A stream that fails ends with the event `error`. An instance \
may have 256 each of running processes, watches and connections.\
"""
_ERROR = {
    "type": "object",
    "required": ["error", "message"],
    "properties": {"error": {"enum": list(ERRORS)}, "message": _TEXT},
}


@functools.cache
def document() -> bytes:
    kinds = {route.operation.body for route in ROUTES} | {api.Instance}
    kinds |= {route.operation.reply for route in ROUTES if 204 not in route.statuses}
    named = sorted(kinds, key=lambda kind: kind.__name__)
    schemas = msgspec.json.schema_components(named, ref_template=_REFERENCE)[1]
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    described = {
        "openapi": "3.1.0",
        "info": {"title": "fleetspec", "version": __version__, "description": _ABOUT},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": {**schemas, "Error": _ERROR},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
    return msgspec.json.encode(described)


def _operation(route: Route, schemas: dict[str, Any]) -> dict[str, Any]:
    operation = route.operation
    body = schemas[operation.body.__name__]
    fields, in_path = body.get("properties", {}), re.findall(r"\{(\w+)\}", route.path)
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": _IN_PATH.get(name) or fields[name]}
        for name in in_path
    ]
    if not route.takes_body:
        for name in (name for name in fields if name not in in_path):
            schema = next(iter(fields[name].get("anyOf", ())), fields[name])  # A query has no null.
            is_needed = name in body.get("required", ())
            parameters.append(
                {"name": name, "in": "query", "required": is_needed, "schema": schema}
            )
    if route.takes_receipt:
        schema = {**_TEXT, "pattern": f"^{api.IDEMPOTENCY_KEY}$"}
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": schema})
    if 202 in route.statuses:
        schema = {**_TEXT, "examples": ["respond-async"]}
        parameters.append({"name": "Prefer", "in": "header", "schema": schema})
    scope = _SCOPES.get(operation.permission or "", f"`{operation.permission}`")
    described: dict[str, Any] = {
        "operationId": operation.name,
        "summary": route.summary,
        "description": f"It needs {scope}.",
        "parameters": parameters,
        "responses": {str(status): _response(route, status) for status in route.statuses},
    }
    described["responses"]["default"] = {"description": "An error.", **_content("Error")}
    if route.takes_body:
        required = {"required": bool(body.get("required"))}
        described["requestBody"] = required | _content(operation.body.__name__)
    if route.content == "bytes in":
        described["requestBody"] = _BYTES
    return described


def _response(route: Route, status: int) -> dict[str, Any]:
    if status == 202:
        return {"description": "The work has begun.", **_content("Instance")}
    if route.content == "events":
        described = f"Each `data` has the schema {route.operation.reply.__name__}."
        return {"description": described, "content": {"text/event-stream": {}}}
    if route.content == "bytes out":
        return {"description": "A reply that is shorter than its length is not whole.", **_BYTES}
    return {
        "description": "Done.",
        **(_content(route.operation.reply.__name__) if status != 204 else {}),
    }


def _content(name: str) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": {"$ref": _REFERENCE.format(name=name)}}}}
