"""Reads a request's body, query and idempotency key, within their limits."""

import asyncio
import hashlib
import re

import msgspec
from aiohttp import web

from fleetspec.api.routes import Route
from fleetspec.contract import api
from fleetspec.contract.access import Access
from fleetspec.relay import forwarding
from fleetspec.relay.rejections import Rejection

_NOT_TEXT = ("limit", "since", "depth", "mode", "close")


async def read_body(request: web.BaseRequest, most: int = api.MAX_BODY_BYTES) -> bytes:
    body = b""
    try:
        async with asyncio.timeout(forwarding.STALL_SECONDS):
            while max(len(body), request.content_length or 0) <= most:
                if not (piece := await request.content.readany()):
                    return body
                body += piece
    except TimeoutError:
        raise Rejection("stalled") from None
    except web.RequestPayloadError:
        raise Rejection("invalid") from None
    raise Rejection("too_large", f"a body may have up to {most:,} bytes")


async def parse(request: web.BaseRequest, route: Route, in_path: dict[str, str]) -> api.Input:
    kind: type[api.Input] = route.operation.body
    query, place = request.query, "the body" if route.takes_body else "the query"
    repeated = [name for name in query if name != "label" and len(query.getall(name)) > 1]
    if repeated or (query and route.takes_body) or in_path.keys() & query.keys():
        advice = f"give `{repeated[0][:64]}` once" if repeated else "this route takes no query"
        raise Rejection("invalid", f"the query is not valid: {advice}")
    try:
        if route.takes_body:
            return msgspec.json.decode((await read_body(request)).strip() or b"{}", type=kind)
        given = {name: query.getall(name) if name == "label" else query[name] for name in query}
        texts = {key: value for key, value in given.items() if key not in _NOT_TEXT}
        numbers = {key: msgspec.json.decode(query[key]) for key in given.keys() - texts.keys()}
        return msgspec.convert(texts | numbers | in_path, kind)
    except (ValueError, RecursionError) as error:
        cause = str(error)[:300].encode(errors="replace").decode()
        raise Rejection("invalid", f"{place} is not valid: {cause}; see /v1/openapi.json") from None


def receipt(request: web.BaseRequest, access: Access, given: api.Input) -> api.Receipt | None:
    if (key := request.headers.get("Idempotency-Key")) is None:
        return None
    if not re.fullmatch(api.IDEMPOTENCY_KEY, key):
        message = "an Idempotency-Key has 1 to 255 ASCII characters without spaces; use a UUID"
        raise Rejection("invalid", message)
    whose, what = (access.realm, access.actor, key), (request.method, request.path, given)
    return api.Receipt(key=_digest(whose), request=_digest(what))


def waits(request: web.BaseRequest) -> bool:
    preferences = ",".join(request.headers.getall("Prefer", ())).lower().split(",")
    return "respond-async" not in map(str.strip, preferences)


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()
