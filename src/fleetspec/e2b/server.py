"""Answers a request from one of E2B's SDKs, whose token has been checked."""

import dataclasses
import re

import aiohttp
from aiohttp import hdrs, web

from fleetspec.api.owners import Hosts, Session
from fleetspec.api.server import Workspaces
from fleetspec.api.workspace import ports, streams
from fleetspec.api.workspace.guest import Workspace
from fleetspec.contract.access import Access
from fleetspec.contract.ingress import Address
from fleetspec.contract.workspace import Purpose
from fleetspec.e2b import control, errors, targets, uploads
from fleetspec.e2b.filesystem import Filesystem
from fleetspec.e2b.processes import Processes
from fleetspec.e2b.rpc import Rpc
from fleetspec.e2b.targets import Target
from fleetspec.relay.forwarding import Exchange
from fleetspec.relay.rejections import Rejection

# E2B's default user, and else the agent's own.
_DEFAULT_USERS = ("user", "")
_SERVICES = dict(zip(errors.RPC_PREFIXES, (Processes, Filesystem), strict=True))


def refuse_signed_url(request: web.BaseRequest, target: Target) -> None:
    if request.path == "/files" and not (target.token or target.is_port):
        raise errors.unsupported("signed URLs", "use `files.read` and `files.write`")


async def answer(
    exchange: Exchange, target: Target, access: Access, hosts: Hosts, workspaces: Workspaces
) -> web.StreamResponse:
    if target.sandbox is None:
        return await control.answer(exchange, access, hosts)
    needed = "ports" if target.is_port else "workspace"
    if target.token and (needed not in access.permissions or not access.instance):
        raise Rejection("forbidden", "this needs the token that came with the sandbox")
    if (exchange.request.path, target.is_port) == ("/health", False):
        if access.instance != target.sandbox:
            raise Rejection("forbidden", "this token is for another sandbox")
        await control.require_running(Session(hosts, access, access.realm, target.sandbox))
        return web.Response(status=204)

    async def work(place: Workspace) -> web.StreamResponse:
        if not target.is_port:
            return await _answer_inside(exchange, place)
        for name in (targets.TRAFFIC_TOKEN, targets.ID_HEADER, targets.PORT_HEADER):
            exchange.headers.popall(name, None)
        return await ports.relay(exchange, place, target.port, exchange.request.raw_path)

    purpose = Purpose(as_sandbox=True, public_port=0 if target.token else target.port or -1)
    return await workspaces.enter(Address(tenant=access.realm, id=target.sandbox), purpose, work)


async def _answer_inside(exchange: Exchange, place: Workspace) -> web.StreamResponse:
    request = exchange.request
    user = request.query.get("username") or _basic_user(request)
    place = dataclasses.replace(place, users=(user,) if user else _DEFAULT_USERS)
    if (request.method, request.path) == (hdrs.METH_GET, "/files"):
        return await streams.download(exchange, place, request.query.get("path", ""))
    if (request.method, request.path) == (hdrs.METH_POST, "/files"):
        return await uploads.receive(exchange, place)
    prefix, _, call = request.path.rpartition("/")
    service, name = _SERVICES.get(f"{prefix}/"), re.sub("(?<=.)(?=[A-Z])", "_", call).lower()
    if request.method == hdrs.METH_POST and service and call.isalpha() and name in vars(service):
        response: web.StreamResponse = await getattr(service(Rpc(exchange), place), name)()
        return response
    what = f"{request.method} {request.path[:100]}".encode(errors="replace").decode()
    raise errors.unsupported(what)


def _basic_user(request: web.BaseRequest) -> str:
    try:
        given = request.headers.get(hdrs.AUTHORIZATION)
        return aiohttp.BasicAuth.decode(given, "utf-8").login if given else ""
    except ValueError:
        raise Rejection("invalid", "`Authorization` does not name a user") from None
