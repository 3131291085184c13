"""E2B's control API: creates, lists, pauses, forks and kills sandboxes."""

import asyncio
import dataclasses
import re
import time
from typing import Any

import msgspec
from aiohttp import web

from fleetspec.api import inputs, instances, owners
from fleetspec.api.owners import NOTHING, Hosts, Session
from fleetspec.contract import api, sandboxes
from fleetspec.contract.access import Access, Permission
from fleetspec.contract.sandboxes import View
from fleetspec.e2b import bodies, errors, searches
from fleetspec.e2b.targets import ID
from fleetspec.relay.forwarding import Exchange
from fleetspec.relay.rejections import Rejection

_SANDBOX = "(?:/v2)?/sandboxes/([^/]+)"
# A method, a path, the name of the handler, and what its caller needs.
_ROUTES: tuple[tuple[str, str, str, tuple[Permission, ...]], ...] = (
    ("POST", "(?:/v2)?/sandboxes()", "create", ("manage", "workspace")),
    ("GET", "/v2/sandboxes()", "list", ("read",)),
    ("GET", "/sandboxes/(?!metrics)([^/]+)", "read", ("read",)),
    ("DELETE", _SANDBOX, "kill", ("erase",)),
    ("POST", f"{_SANDBOX}/connect", "connect", ("manage", "workspace")),
    ("POST", f"{_SANDBOX}/pause", "pause", ("manage",)),
    ("POST", f"{_SANDBOX}/timeout", "set_timeout", ("manage",)),
    ("POST", f"{_SANDBOX}/fork", "fork", ("manage", "workspace")),
    ("POST", f"{_SANDBOX}/snapshots", "snapshot", ("manage",)),
    ("GET", f"{_SANDBOX}/metrics", "metrics", ("read",)),
    ("GET", "/snapshots()", "list_snapshots", ("read",)),
    ("DELETE", "/templates/(?!tags)([^/]+)", "delete_snapshot", ("erase",)),
)
_SNAPSHOT = re.compile(rf"({ID})-(\w{{1,64}})", re.ASCII)
# The SDKs keep a sandbox's tokens through any pause. They end with the client's own.
_TOKEN_EXPIRY = 2**33
_NOT_ALL_GONE = "some of its data was not reached; an operator must run `fleetspec agent erase`"


async def answer(exchange: Exchange, access: Access, hosts: Hosts) -> web.StreamResponse:
    request = exchange.request
    if access.role or access.instance:
        raise Rejection("forbidden", "the key must be the token of one of a tenant's `clients`")
    for method, pattern, name, permissions in _ROUTES:
        if request.method == method and (match := re.fullmatch(pattern, request.path)):
            for permission in set(permissions) - access.permissions:
                raise Rejection.for_permission(access, permission)
            work = getattr(_Control(request, Session(hosts, access, access.realm), match[1]), name)
            exchange.sent = True
            response: web.Response = await (work() if method == "GET" else asyncio.shield(work()))
            exchange.answering(response)
            return response
    what = f"{request.method} {request.path[:100]}".encode(errors="replace").decode()
    raise errors.unsupported(what, "templates, egress and secrets come from the fleet's spec")


@dataclasses.dataclass(frozen=True)
class _Control:
    request: web.BaseRequest
    session: Session
    named: str  # what the path names: a sandbox, or a snapshot

    async def create(self) -> web.Response:
        given = await bodies.parse(self.request, bodies.Creation)
        wanted, access = _creation(given), self.session.access
        receipt = inputs.receipt(self.request, access, wanted)
        session, snapshot = dataclasses.replace(self.session, receipt=receipt), given.template
        if not _SNAPSHOT.fullmatch(snapshot):
            is_allowed = not access.agents or wanted.agent in access.agents
            if is_allowed and (view := await _create_from_agent(session, wanted)):
                return _json(self._with_tokens(view), 201)
            snapshot = await self._snapshot_named(snapshot, "an `on_demand` agent or a snapshot")
        sandbox, _, checkpoint = snapshot.partition("-")
        wanted = msgspec.structs.replace(wanted, agent="snapshot", checkpoint=checkpoint)
        view = await _order(
            dataclasses.replace(session, instance=sandbox), sandboxes.CREATE, wanted
        )
        return _json(self._with_tokens(view), 201)

    async def list(self) -> web.Response:
        return _page(await searches.list_sandboxes(self.session, self.request.query))

    async def read(self) -> web.Response:
        return _json(bodies.describe(await self._order(sandboxes.READ, NOTHING)))

    async def kill(self) -> web.Response:
        return _done(is_all_gone=await self._order(sandboxes.KILL, NOTHING))

    async def connect(self) -> web.Response:
        given = await bodies.parse(self.request, bodies.Resumption)
        wanted = sandboxes.Resumption(timeout=given.timeout, keeps_memory=given.memory)
        return _json(self._with_tokens(await self._order(sandboxes.RESUME, wanted)))

    async def pause(self) -> web.Response:
        given = await bodies.parse(self.request, bodies.Pause)
        if await self._order(sandboxes.PAUSE, sandboxes.Pause(keeps_memory=given.memory)):
            return _done()
        return _json({"code": 409, "message": "the sandbox is paused already"}, 409)

    async def set_timeout(self) -> web.Response:
        given = await bodies.parse(self.request, bodies.NewTimeout)
        await self._order(sandboxes.SET_TIMEOUT, sandboxes.NewTimeout(timeout=given.timeout))
        return _done()

    async def fork(self) -> web.Response:
        given = await bodies.parse(self.request, bodies.Fork)
        if not 1 <= given.count <= api.MAX_FAMILY:
            raise Rejection("invalid", f"`count` is a number from 1 to {api.MAX_FAMILY}")
        wanted = sandboxes.Forks(timeout=given.timeout, count=given.count)
        forks = (await self._order(sandboxes.FORK, wanted)).views
        return _json([{"sandbox": self._with_tokens(view)} for view in forks], 201)

    async def snapshot(self) -> web.Response:
        given = await bodies.parse(self.request, bodies.Snapshot)
        if not given.memory:
            raise errors.unsupported("a snapshot without its memory")
        if len(name := given.name or "") > 256:
            raise Rejection("invalid", "a snapshot's name has up to 256 characters")
        if name and await searches.snapshots(self.session, None, name):
            raise Rejection("invalid", "a snapshot has that name already; delete it first")
        taken = await self._order(sandboxes.SNAPSHOT, sandboxes.Snapshot(name=name))
        return _json(searches.describe_snapshot(f"{self.named}-{taken.id}", name), 201)

    async def metrics(self) -> web.Response:
        """No history is kept, so a range has at most the present sample."""
        try:
            start, end = (int(self.request.query.get(key, 0)) for key in ("start", "end"))
        except ValueError:
            raise Rejection("invalid", "`start` and `end` are seconds since 1970") from None
        now, view = time.time(), await self._order(sandboxes.READ, NOTHING)
        usage = (await self._order(sandboxes.SAMPLE, NOTHING)).usage
        if usage is None or now < start or (end and end + 5 < now):  # E2B's own are 5 s apart.
            return _json([])
        sample = {
            "timestamp": bodies.moment(now),
            "timestampUnix": int(now),
            "cpuCount": view.size.vcpus,
            "cpuUsedPct": round(usage.cpu_share * 100, 2),
            "memUsed": usage.memory_used,
            "memTotal": usage.memory_total,
            "memCache": usage.memory_cached,
            "diskUsed": usage.disk_used,
            "diskTotal": usage.disk_total,
        }
        return _json([sample])

    async def list_snapshots(self) -> web.Response:
        return _page(await searches.list_snapshots(self.session, self.request.query))

    async def delete_snapshot(self) -> web.Response:
        snapshot = self.named
        if not _SNAPSHOT.fullmatch(snapshot):
            snapshot = await self._snapshot_named(snapshot, "a snapshot")
        sandbox, _, checkpoint = snapshot.partition("-")
        session = dataclasses.replace(self.session, instance=sandbox)
        wanted = sandboxes.Snapshot(id=checkpoint)
        return _done(is_all_gone=await _order(session, sandboxes.DELETE_SNAPSHOT, wanted))

    async def _snapshot_named(self, name: str, expected: str) -> str:
        may_list = "read" in self.session.access.permissions
        for found in await searches.snapshots(self.session, None, name) if may_list else ():
            return found
        raise Rejection("unknown", f"`{name[:64]}` is not {expected} that this key may use")

    async def _order(
        self, operation: api.Operation[api.Body, api.Reply], body: api.Body
    ) -> api.Reply:
        if not re.fullmatch(ID, self.named):
            raise Rejection("unknown", "there is no such sandbox")
        return await _order(dataclasses.replace(self.session, instance=self.named), operation, body)

    def _with_tokens(self, view: View) -> dict[str, object]:
        mint = self.session.hosts.mint
        return bodies.describe(view) | {
            "envdAccessToken": mint(view.id, _TOKEN_EXPIRY, "workspace"),
            "trafficAccessToken": mint(view.id, _TOKEN_EXPIRY, "ports"),
        }


def _creation(given: bodies.Creation) -> sandboxes.NewSandbox:
    paused: sandboxes.Ending = "paused" if given.auto_pause_memory else "paused-disk"
    terms = sandboxes.Terms(
        timeout=given.timeout,
        on_timeout=paused if given.auto_pause else "killed",
        auto_resume=bool(given.auto_resume and given.auto_resume.enabled),
        is_public=given.network.allow_public_traffic if given.network else None,
    )
    if any("\0" in value for value in (given.env_vars or {}).values()):
        raise Rejection("invalid", "a variable's value holds a NUL; remove it")
    is_name = re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,62}", given.template)
    return sandboxes.NewSandbox(
        agent=given.template if is_name else "NONE",  # No agent's name has capitals.
        labels=given.metadata or {},
        variables=given.env_vars or {},
        terms=terms,
        vcpus=given.cpu_count,
        memory=given.memory_mb and given.memory_mb * bodies.MIB,
        is_offline=not given.allow_internet_access,
    )


async def _create_from_agent(session: Session, wanted: sandboxes.NewSandbox) -> View | None:
    """Return None if there is no such agent."""
    try:
        with owners.for_applications():
            done = await instances.create(session, wanted, sandboxes.CREATE)
    except Rejection as error:
        if error.error != "unknown":
            raise
        return None
    return msgspec.json.decode(done.body, type=View)


async def _order(
    session: Session, operation: api.Operation[api.Body, api.Reply], body: api.Body
) -> api.Reply:
    with owners.for_applications():
        done = await owners.order_at_owner(session, operation, body)
    return msgspec.json.decode(done.body, type=operation.reply)


async def require_running(session: Session) -> None:
    """A sandbox that only sleeps is running, and is not woken for this."""
    if (await _order(session, sandboxes.READ, NOTHING)).sandbox.state != "running":
        raise Rejection("unknown", "it is paused")


def _json(body: Any, status: int = 200) -> web.Response:
    content, headers = (
        msgspec.json.encode(body),
        {"Server": "fleetspec", "Cache-Control": "no-store"},
    )
    return web.Response(
        status=status, body=content, content_type="application/json", headers=headers
    )


def _page(page: searches.Page) -> web.Response:
    response = _json(page[0])
    response.headers.update({"X-Next-Token": page[1]} if page[1] else {})
    return response


def _done(*, is_all_gone: bool = True) -> web.Response:
    if not is_all_gone:
        raise Rejection("incomplete", _NOT_ALL_GONE)
    return web.Response(status=204, headers={"Server": "fleetspec"})
