"""The client for asyncio. It mirrors synchronous.py."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self, Unpack

import httpx2

from fleetspec_client import protocol, streams
from fleetspec_client.async_workspace import AsyncWorkspace
from fleetspec_client.errors import MissingHostsError
from fleetspec_client.protocol import AgentRequest, Reply, Target, instance
from fleetspec_client.records import (
    Action,
    Checkpoint,
    Event,
    Instance,
    InstanceUsage,
    Log,
    MissingHost,
    Page,
    Restored,
    TenantUsage,
    Token,
)
from fleetspec_client.workspace_protocol import WorkspaceRequests


class AsyncClient:
    def __init__(
        self, url: str, tenant: str, token: str, *, ca: str | None = None, retries: int = 5
    ) -> None:
        """`url` is any host's ingress. `ca` is a file of certificates, in place of the system's."""
        self._requests, self._retries = protocol.Requests(url, tenant, token), retries
        limits = httpx2.Limits(max_connections=None)  # Streams must not hold up other calls.
        self._http = httpx2.AsyncClient(verify=protocol.trust(ca), limits=limits)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def call(
        self, target: Target | tuple[str, str], path: str = "/", **request: Unpack[AgentRequest]
    ) -> httpx2.Response:
        """Send a request to an instance, which may also be given as its agent and key."""
        return await self._send(self._requests.to_agent(target, path, request), is_for_agent=True)

    @contextlib.asynccontextmanager
    async def stream(
        self, target: Target | tuple[str, str], path: str = "/", **request: Unpack[AgentRequest]
    ) -> AsyncIterator[httpx2.Response]:
        """Like `call`, but the reply's body is read as it comes."""
        built = self._requests.to_agent(target, path, request)
        response = await self._send(built, is_for_agent=True, stream=True)
        try:
            yield response
        finally:
            await response.aclose()

    def workspace(self, target: Target, user: str = "") -> AsyncWorkspace:
        """Reach an instance's processes, files and ports, as `user` or else as the agent's own."""
        return AsyncWorkspace(WorkspaceRequests(self._requests, target, user), self._send)

    async def create(
        self, agent: str, key: str = "", **settings: Unpack[protocol.Creation]
    ) -> Instance:
        return await self._change(
            "POST", "/instances", Instance, {"agent": agent, "key": key, **settings}
        )

    async def get(self, target: Target) -> Instance:
        return await self._read(instance(target), Instance)

    async def instances(self, **wanted: Unpack[protocol.Filter]) -> AsyncIterator[Instance]:
        """Yield the instances of all hosts, and then raise MissingHostsError if any was missing."""
        missing = set[str]()
        async for page in self._pages("/instances", **wanted):
            missing.update(page.missing_hosts)
            for each in page.instances:
                yield each
        if missing:
            raise MissingHostsError(missing)

    async def update(self, target: Target, **settings: Unpack[protocol.Settings]) -> Instance:
        return await self._change("PATCH", instance(target), Instance, settings)

    async def sleep(self, target: Target) -> Instance:
        return await self._change("POST", f"{instance(target)}/sleep", Instance)

    async def wake(self, target: Target) -> Instance:
        return await self._change("POST", f"{instance(target)}/wake", Instance)

    async def fork(self, target: Target, checkpoint: Checkpoint | str | None = None) -> Instance:
        body = {"checkpoint": protocol.checkpoint(checkpoint)} if checkpoint else None
        return await self._change("POST", f"{instance(target)}/fork", Instance, body)

    async def erase(self, target: Target) -> None:
        await self._send(self._requests.change("DELETE", instance(target)))

    async def checkpoint(self, target: Target, name: str | None = None) -> Checkpoint:
        return await self._change(
            "POST", f"{instance(target)}/checkpoints", Checkpoint, {"name": name}
        )

    async def checkpoints(self, target: Target) -> list[Checkpoint]:
        pages = self._pages(f"{instance(target)}/checkpoints")
        return [each async for page in pages for each in page.checkpoints]

    async def delete_checkpoint(self, target: Target, checkpoint: Checkpoint | str) -> Checkpoint:
        return await self._change(
            "DELETE", protocol.checkpoint_path(target, checkpoint), Checkpoint
        )

    async def restore(self, target: Target, checkpoint: Checkpoint | str) -> Restored:
        body = {"checkpoint": protocol.checkpoint(checkpoint)}
        return await self._change("POST", f"{instance(target)}/restore", Restored, body)

    async def logs(self, target: Target, cursor: str | None = None) -> Log:
        return await self._read(f"{instance(target)}/logs", Log, cursor=cursor)

    async def usage(self, target: Target, since: float | None = None) -> InstanceUsage:
        return await self._read(f"{instance(target)}/usage", InstanceUsage, since=since)

    async def tenant_usage(self) -> TenantUsage:
        return await self._read("/usage", TenantUsage)

    async def actions(self, target: Target) -> list[Action]:
        pages = self._pages(f"{instance(target)}/actions")
        return [each async for page in pages for each in page.actions]

    async def mint_token(self, target: Target, lifetime: int = 900) -> Token:
        return await self._change(
            "POST", f"{instance(target)}/tokens", Token, {"lifetime": lifetime}
        )

    def events(self) -> AsyncIterator[Event | MissingHost]:
        """Yield events from the first iteration on. A broken stream resumes, and misses none."""
        return streams.follow_async(self._send, protocol.EventReader(self._requests))

    async def _read(self, path: str, kind: type[Reply], **query: Any) -> Reply:
        return protocol.decode(await self._send(self._requests.read(path, **query)), kind)

    async def _change(
        self, method: str, path: str, kind: type[Reply], body: Mapping[str, object] | None = None
    ) -> Reply:
        return protocol.decode(await self._send(self._requests.change(method, path, body)), kind)

    async def _pages(self, path: str, **query: Any) -> AsyncIterator[Page]:
        page = await self._read(path, Page, **query)
        yield page
        while page.next:
            page = await self._read(path, Page, cursor=page.next, **query)
            yield page

    async def _send(
        self, request: httpx2.Request, *, is_for_agent: bool = False, stream: bool = False
    ) -> httpx2.Response:
        for attempt in itertools.count():
            is_last = attempt >= self._retries or not protocol.can_be_sent_again(request)
            try:
                response = await self._http.send(request, stream=stream)
                if not protocol.is_error(response, is_for_agent=is_for_agent):
                    break
                await response.aread()
                if is_last or not protocol.may_repeat(response, is_for_agent=is_for_agent):
                    raise protocol.error(response)
            except httpx2.TransportError as error:
                if is_last or not protocol.may_repeat(error, is_for_agent=is_for_agent):
                    raise
            await asyncio.sleep(protocol.pause(attempt))
        return response
