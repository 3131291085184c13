"""The client that blocks."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self, Unpack

import httpx2

from fleetspec_client import protocol, streams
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
from fleetspec_client.workspace import Workspace
from fleetspec_client.workspace_protocol import WorkspaceRequests


class Client:
    def __init__(
        self, url: str, tenant: str, token: str, *, ca: str | None = None, retries: int = 5
    ) -> None:
        """`url` is any host's ingress. `ca` is a file of certificates, in place of the system's."""
        self._requests, self._retries = protocol.Requests(url, tenant, token), retries
        limits = httpx2.Limits(max_connections=None)  # Streams must not hold up other calls.
        self._http = httpx2.Client(verify=protocol.trust(ca), limits=limits)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def call(
        self, target: Target | tuple[str, str], path: str = "/", **request: Unpack[AgentRequest]
    ) -> httpx2.Response:
        """Send a request to an instance, which may also be given as its agent and key."""
        return self._send(self._requests.to_agent(target, path, request), is_for_agent=True)

    @contextlib.contextmanager
    def stream(
        self, target: Target | tuple[str, str], path: str = "/", **request: Unpack[AgentRequest]
    ) -> Iterator[httpx2.Response]:
        """Like `call`, but the reply's body is read as it comes."""
        built = self._requests.to_agent(target, path, request)
        response = self._send(built, is_for_agent=True, stream=True)
        try:
            yield response
        finally:
            response.close()

    def workspace(self, target: Target, user: str = "") -> Workspace:
        """Reach an instance's processes, files and ports, as `user` or else as the agent's own."""
        return Workspace(WorkspaceRequests(self._requests, target, user), self._send)

    def create(self, agent: str, key: str = "", **settings: Unpack[protocol.Creation]) -> Instance:
        return self._change(
            "POST", "/instances", Instance, {"agent": agent, "key": key, **settings}
        )

    def get(self, target: Target) -> Instance:
        return self._read(instance(target), Instance)

    def instances(self, **wanted: Unpack[protocol.Filter]) -> Iterator[Instance]:
        """Yield the instances of all hosts, and then raise MissingHostsError if any was missing."""
        missing = set[str]()
        for page in self._pages("/instances", **wanted):
            missing.update(page.missing_hosts)
            yield from page.instances
        if missing:
            raise MissingHostsError(missing)

    def update(self, target: Target, **settings: Unpack[protocol.Settings]) -> Instance:
        return self._change("PATCH", instance(target), Instance, settings)

    def sleep(self, target: Target) -> Instance:
        return self._change("POST", f"{instance(target)}/sleep", Instance)

    def wake(self, target: Target) -> Instance:
        return self._change("POST", f"{instance(target)}/wake", Instance)

    def fork(self, target: Target, checkpoint: Checkpoint | str | None = None) -> Instance:
        body = {"checkpoint": protocol.checkpoint(checkpoint)} if checkpoint else None
        return self._change("POST", f"{instance(target)}/fork", Instance, body)

    def erase(self, target: Target) -> None:
        self._send(self._requests.change("DELETE", instance(target)))

    def checkpoint(self, target: Target, name: str | None = None) -> Checkpoint:
        return self._change("POST", f"{instance(target)}/checkpoints", Checkpoint, {"name": name})

    def checkpoints(self, target: Target) -> list[Checkpoint]:
        pages = self._pages(f"{instance(target)}/checkpoints")
        return [each for page in pages for each in page.checkpoints]

    def delete_checkpoint(self, target: Target, checkpoint: Checkpoint | str) -> Checkpoint:
        return self._change("DELETE", protocol.checkpoint_path(target, checkpoint), Checkpoint)

    def restore(self, target: Target, checkpoint: Checkpoint | str) -> Restored:
        body = {"checkpoint": protocol.checkpoint(checkpoint)}
        return self._change("POST", f"{instance(target)}/restore", Restored, body)

    def logs(self, target: Target, cursor: str | None = None) -> Log:
        return self._read(f"{instance(target)}/logs", Log, cursor=cursor)

    def usage(self, target: Target, since: float | None = None) -> InstanceUsage:
        return self._read(f"{instance(target)}/usage", InstanceUsage, since=since)

    def tenant_usage(self) -> TenantUsage:
        return self._read("/usage", TenantUsage)

    def actions(self, target: Target) -> list[Action]:
        pages = self._pages(f"{instance(target)}/actions")
        return [each for page in pages for each in page.actions]

    def mint_token(self, target: Target, lifetime: int = 900) -> Token:
        return self._change("POST", f"{instance(target)}/tokens", Token, {"lifetime": lifetime})

    def events(self) -> Iterator[Event | MissingHost]:
        """Yield events from the first iteration on. A broken stream resumes, and misses none."""
        return streams.follow(self._send, protocol.EventReader(self._requests))

    def _read(self, path: str, kind: type[Reply], **query: Any) -> Reply:
        return protocol.decode(self._send(self._requests.read(path, **query)), kind)

    def _change(
        self, method: str, path: str, kind: type[Reply], body: Mapping[str, object] | None = None
    ) -> Reply:
        return protocol.decode(self._send(self._requests.change(method, path, body)), kind)

    def _pages(self, path: str, **query: Any) -> Iterator[Page]:
        page = self._read(path, Page, **query)
        yield page
        while page.next:
            page = self._read(path, Page, cursor=page.next, **query)
            yield page

    def _send(
        self, request: httpx2.Request, *, is_for_agent: bool = False, stream: bool = False
    ) -> httpx2.Response:
        for attempt in itertools.count():
            is_last = attempt >= self._retries or not protocol.can_be_sent_again(request)
            try:
                response = self._http.send(request, stream=stream)
                if not protocol.is_error(response, is_for_agent=is_for_agent):
                    break
                response.read()
                if is_last or not protocol.may_repeat(response, is_for_agent=is_for_agent):
                    raise protocol.error(response)
            except httpx2.TransportError as error:
                if is_last or not protocol.may_repeat(error, is_for_agent=is_for_agent):
                    raise
            time.sleep(protocol.pause(attempt))
        return response
