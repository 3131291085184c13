"""Finds a request's route, checks its token against that route, and answers."""

import asyncio
import dataclasses
import functools
from collections.abc import Awaitable, Callable
from typing import Protocol

import msgspec
from aiohttp import hdrs, web

from fleetspec.api import inputs, openapi, operators, owners, routes
from fleetspec.api.events import EventStream
from fleetspec.api.owners import Hosts, Session
from fleetspec.api.routes import Route
from fleetspec.api.workspace import ports
from fleetspec.api.workspace.guest import Workspace
from fleetspec.api.workspace.handlers import Handlers
from fleetspec.contract import api, control, orders, workspace
from fleetspec.contract.access import OPERATOR_PATH, Access, Identity, Permission
from fleetspec.contract.ingress import Address
from fleetspec.contract.workspace import Purpose
from fleetspec.relay import pipe
from fleetspec.relay.forwarding import Exchange
from fleetspec.relay.rejections import RefusedError, Rejection

_INNER_PREFIXES = (routes.HOSTS_PATH, OPERATOR_PATH)
_PREFIXES = ("/v1/tenants", routes.OPENAPI_PATH, workspace.PIPE_PATH, *_INNER_PREFIXES)
_CONTROL = routes.pattern_of(routes.CONTROL_PATH)
_HEADERS: dict[str, str] = {hdrs.SERVER: "fleetspec", hdrs.CACHE_CONTROL: "no-store"}
_MOST_INNER_BYTES = 2**19


class Workspaces(Protocol):
    async def enter(
        self,
        address: Address,
        purpose: Purpose,
        work: Callable[[Workspace], Awaitable[web.StreamResponse]],
    ) -> web.StreamResponse:
        """Do the work if the instance is on this host, and else relay the request to its own."""


def serves(raw_path: str) -> bool:
    return raw_path.startswith(_PREFIXES)


async def answer(
    exchange: Exchange, access: Access, hosts: Hosts, workspaces: Workspaces, *, is_from_peer: bool
) -> web.StreamResponse:
    request = exchange.request
    path = request.raw_path.partition("?")[0]
    if path.startswith(_INNER_PREFIXES):
        try:
            body = await _answer_inner(exchange, path, access, hosts, is_from_peer=is_from_peer)
            return _respond(exchange, 200, body)
        except RefusedError as error:
            refused = {control.REFUSED_HEADER: control.BY_SCHEDULER}
            return _respond(exchange, 409, msgspec.json.encode(error.refused), refused)
    if (request.method, path) == (hdrs.METH_GET, routes.OPENAPI_PATH):
        return _respond(exchange, 200, openapi.document())
    purpose = Purpose(is_operator=access.role is not None)
    if (request.method, path) == (hdrs.METH_POST, workspace.PIPE_PATH):
        tenant, agent, key = [*request.query.get("instance", "").split("/", 2), "", ""][:3]
        if not access.has_role("admin"):
            raise Rejection(
                "forbidden", f"this needs the role `admin`, and yours is `{access.role}`"
            )
        _authorize(access, tenant, "workspace")
        address = Address(tenant=tenant, agent=agent, key=key)
        return await workspaces.enter(address, purpose, lambda at: pipe.carry(exchange, at.lease))
    if named := routes.PORT_PATH.match(request.raw_path):
        _authorize(access, named[1], "workspace")
        address, port = Address(tenant=named[1], id=named[2]), int(named[3])
        target = f"/{request.raw_path[named.end() :]}"
        return await workspaces.enter(
            address, purpose, lambda place: ports.relay(exchange, place, port, target)
        )
    route, in_path = _find(request.method, path)
    tenant, instance = in_path.pop("tenant"), in_path.pop("id", "")
    _authorize(access, tenant, route.operation.permission)
    if route.is_in_workspace:
        work = functools.partial(_answer_in_workspace, exchange, access, route, in_path)
        return await workspaces.enter(Address(tenant=tenant, id=instance), purpose, work)
    return await _answer_by_order(
        exchange, Session(hosts, access, tenant, instance), route, in_path
    )


async def _answer_in_workspace(
    exchange: Exchange, access: Access, route: Route, in_path: dict[str, str], place: Workspace
) -> web.StreamResponse:
    given = await inputs.parse(exchange.request, route, {})
    receipt = inputs.receipt(exchange.request, access, given) if route.takes_receipt else None
    handlers = Handlers(exchange, place, in_path.get("session", ""), receipt)
    reply = await getattr(handlers, route.operation.name)(given)
    if isinstance(reply, web.StreamResponse):
        return reply
    return _respond(
        exchange, route.statuses[0], b"" if reply is None else msgspec.json.encode(reply)
    )


async def _answer_by_order(
    exchange: Exchange, session: Session, route: Route, in_path: dict[str, str]
) -> web.StreamResponse:
    request, access = exchange.request, session.access
    given = await inputs.parse(request, route, in_path)
    receipt = inputs.receipt(request, access, given) if route.takes_receipt else None
    wait = 202 not in route.statuses or inputs.waits(request)
    session, exchange.sent = dataclasses.replace(session, receipt=receipt, wait=wait), True
    with owners.for_applications():
        if route.operation is routes.EVENTS:
            return await EventStream(session, exchange).run()
        if route.handler:
            work = route.handler(session, given)
        else:
            work = owners.order_at_owner(session, route.operation, given)
        done = await (asyncio.shield(work) if route.takes_receipt else work)
    return _respond(exchange, done.status, done.body)


def _find(method: str, path: str) -> tuple[Route, dict[str, str]]:
    found = {
        route.method: (route, m) for route in routes.ROUTES if (m := route.pattern.fullmatch(path))
    }
    if method in found:
        return found[method][0], found[method][1].groupdict()
    if not found:
        raise Rejection("unknown", "there is no such route; see /v1/openapi.json")
    rejection = Rejection("unsupported")
    rejection.headers[hdrs.ALLOW] = ", ".join(found)
    raise rejection


def _authorize(access: Access, tenant: str, permission: Permission | None) -> None:
    if not access.reaches(tenant):
        raise Rejection.for_tenant(access)
    if permission and permission not in access.permissions:
        raise Rejection.for_permission(access, permission)


async def _answer_inner(
    exchange: Exchange, path: str, access: Access, hosts: Hosts, *, is_from_peer: bool
) -> bytes:
    request = exchange.request
    if is_from_peer and (request.method, path) == (hdrs.METH_POST, routes.ORDER_PATH):
        body = await inputs.read_body(request, _MOST_INNER_BYTES)
        order = msgspec.json.decode(body, type=api.Order)
        _authorize(access, order.tenant, orders.OPERATIONS[order.operation].permission)
        limits = {"agents": access.agents, "instance": access.instance or order.instance}
        order, exchange.sent = msgspec.structs.replace(order, **limits), True
        return msgspec.json.encode(await hosts.order(hosts.here, order))
    if access.role is None:
        raise Rejection("forbidden", "this needs the token of one of the `operators`")
    if (request.method, path) == (hdrs.METH_GET, routes.HOSTS_PATH):
        return msgspec.json.encode(sorted([hosts.here, *hosts.others]))
    if (request.method, path) == (hdrs.METH_GET, OPERATOR_PATH):
        name, known = access.actor.partition(":")[2], (hosts.here, *hosts.others)
        return msgspec.json.encode(Identity(name=name, role=access.role, hosts=known))
    if request.method == hdrs.METH_POST and (match := _CONTROL.fullmatch(path)):
        body, exchange.sent = await inputs.read_body(request, _MOST_INNER_BYTES), True
        return await operators.answer(hosts, access, match["host"], match["call"], body)
    raise Rejection("unknown", "there is no such route; use the hosts' version of fleetspec")


def _respond(
    exchange: Exchange, status: int, body: bytes, headers: dict[str, str] | None = None
) -> web.Response:
    kind = {"Content-Type": "application/json"} if body else {}
    response = web.Response(
        status=status, body=body, headers={**_HEADERS, **kind, **(headers or {})}
    )
    exchange.answering(response)
    return response
