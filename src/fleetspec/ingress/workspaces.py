"""Relays a request to its instance's host, and there connects it to the workspace."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web

from fleetspec.api.workspace.guest import Workspace
from fleetspec.contract.ingress import Address
from fleetspec.contract.workspace import Purpose
from fleetspec.ingress.agents import Agents
from fleetspec.ingress.scheduler import Scheduler
from fleetspec.ingress.visits import Visit
from fleetspec.relay.lines import Line
from fleetspec.relay.rejections import Rejection


class Workspaces:
    def __init__(self, scheduler: Scheduler, agents: Agents, visit: Visit) -> None:
        self._scheduler, self._agents, self._visit = scheduler, agents, visit

    async def enter(
        self,
        address: Address,
        purpose: Purpose,
        work: Callable[[Workspace], Awaitable[web.StreamResponse]],
    ) -> web.StreamResponse:
        """Do the work if the instance is on this host, and else relay the request to its own."""
        visit = self._visit
        if visit.caller.access.instance not in ("", address.id):
            raise Rejection("forbidden", "this token is for another instance")
        if (relayed := await self._agents.relay_if_elsewhere(visit, address)) is not None:
            return relayed

        @contextlib.asynccontextmanager
        async def lease(own: Purpose) -> AsyncIterator[Line]:
            held, line = await self._agents.acquire(visit, address, own), Line()
            try:
                if held.line is None:
                    raise Rejection("unavailable", "the instance has moved; ask again")
                held.on_cut, line.is_cut, visit.sent = line.abort, held.is_cut, True
                await line.connect(held.line, held.grant.port)
                yield line
            finally:
                line.abort()
                self._scheduler.release(held)

        visit.ask_for_body()
        return await work(Workspace(lease, purpose))
