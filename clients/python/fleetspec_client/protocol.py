"""Builds the requests, reads the replies and decides on retries, for both clients."""

import random
import ssl
import uuid
from collections.abc import Mapping
from typing import Any, TypedDict, TypeVar
from urllib.parse import quote

import httpx2
import msgspec

from fleetspec_client.errors import ApiError
from fleetspec_client.records import Checkpoint, Event, Instance, MissingHost

Reply = TypeVar("Reply")
Target = Instance | str  # an instance, or its id

# A first start bakes a template, and an agent may wait long for a person.
TIMEOUT = httpx2.Timeout(3600, connect=20)
# A host sends something on an event stream at least every 20 s.
EVENT_TIMEOUT = httpx2.Timeout(90, connect=20)

_UNSENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)


class Settings(TypedDict, total=False):
    labels: Mapping[str, str]
    lifetime: int | None


class Creation(Settings, total=False):
    env: Mapping[str, str]
    image: str
    size: str


class Filter(TypedDict, total=False):
    agent: str
    key: str
    state: str
    labels: Mapping[str, str]
    limit: int  # for each page


class AgentRequest(TypedDict, total=False):
    method: str  # by default, POST with a body and otherwise GET
    json: Any
    content: bytes | str
    params: Mapping[str, str]
    headers: Mapping[str, str]


class Requests:
    def __init__(self, url: str, tenant: str, token: str) -> None:
        self._url, self._tenant = url.rstrip("/"), segment(tenant)
        self._headers = {"Authorization": f"Bearer {token.strip()}"}

    def read(self, path: str, timeout: httpx2.Timeout = TIMEOUT, **query: Any) -> httpx2.Request:
        labels = [f"{name}={value}" for name, value in query.pop("labels", {}).items()]
        given = {name: value for name, value in query.items() if value is not None}
        return self.request("GET", path, timeout, params={**given, "label": labels})

    def change(
        self, method: str, path: str, body: Mapping[str, object] | None = None
    ) -> httpx2.Request:
        request = self.request(method, path, TIMEOUT, json=body)
        request.headers["Idempotency-Key"] = str(uuid.uuid4())
        return request

    def to_agent(
        self, target: Target | tuple[str, str], path: str, given: AgentRequest
    ) -> httpx2.Request:
        if isinstance(target, Instance) and not target.forked_from:
            target = (target.agent, target.key)  # That address needs no scope but `call`.
        if isinstance(target, tuple):
            name = "/".join(map(segment, filter(None, target)))
            base = f"/v1/agents/{self._tenant}/{name}/-/"
        else:
            base = f"/v1/tenants/{self._tenant}{instance(target)}/-/"
        return self.below(self._url + base, path, given)

    def below(self, base: str, path: str, given: AgentRequest) -> httpx2.Request:
        # A URL's `..` is resolved before it is sent, and could lead to another user's instance.
        if ".." in path.partition("?")[0].split("/"):
            raise ValueError("the path has a `..`; resolve it first")
        options: dict[str, Any] = {
            **given,
            "headers": {**given.get("headers", {}), **self._headers},
        }
        method = options.pop("method", "POST" if given.keys() & {"json", "content"} else "GET")
        url = base + path.removeprefix("/")
        return httpx2.Request(method, url, extensions={"timeout": TIMEOUT.as_dict()}, **options)

    def url(self, path: str) -> str:
        return f"{self._url}/v1/tenants/{self._tenant}{path}"

    def request(
        self, method: str, path: str, timeout: httpx2.Timeout, **options: Any
    ) -> httpx2.Request:
        url, limits = self.url(path), {"timeout": timeout.as_dict()}
        return httpx2.Request(method, url, headers=self._headers, extensions=limits, **options)


class EventReader:
    """Turns the lines of an event stream into events, and keeps the position to resume at."""

    def __init__(self, requests: Requests) -> None:
        self._requests, self._position = requests, ""
        self._fields: dict[str, str] = {}

    def request(self) -> httpx2.Request:
        request, self._fields = self._requests.read("/events", EVENT_TIMEOUT), {}
        if self._position:
            request.headers["Last-Event-ID"] = self._position
        return request

    def take(self, line: str) -> Event | MissingHost | None:
        if line:
            name, _, self._fields[name] = line.partition(": ")
            return None
        fields, self._fields = self._fields, {}
        self._position = fields.get("id", self._position)
        if fields.get("event") == "host":
            return msgspec.json.decode(fields["data"], type=MissingHost)
        return msgspec.json.decode(fields["data"], type=Event) if "data" in fields else None


def instance(target: Target) -> str:
    if (instance_id := target if isinstance(target, str) else target.id) is None:
        raise ValueError("the instance has never started, so it has no id; create it first")
    return f"/instances/{segment(instance_id)}"


def checkpoint(which: Checkpoint | str) -> str:
    return which if isinstance(which, str) else which.id


def checkpoint_path(target: Target, which: Checkpoint | str) -> str:
    return f"{instance(target)}/checkpoints/{segment(checkpoint(which))}"


def trust(ca: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca)


def may_repeat(outcome: httpx2.Response | httpx2.TransportError, *, is_for_agent: bool) -> bool:
    if isinstance(outcome, httpx2.TransportError):
        return isinstance(outcome, _UNSENT) or not is_for_agent
    if is_for_agent:
        return outcome.headers.get("Fleetspec-Refused") in ("limited", "unavailable")
    return outcome.status_code in (429, 502, 503, 504)


def can_be_sent_again(request: httpx2.Request) -> bool:
    """A body that streams has been used up, and its rest would pass for all of it."""
    return isinstance(request.stream, httpx2.ByteStream)


def pause(attempt: int) -> float:
    """The seconds before a retry: about 0.5, 1, 2, 4 and then 8."""
    return min(0.5 * 2.0**attempt, 8) * random.uniform(0.75, 1.25)


def is_error(response: httpx2.Response, *, is_for_agent: bool) -> bool:
    """An agent's own error is a reply like any other."""
    return "Fleetspec-Refused" in response.headers if is_for_agent else not response.is_success


def error(response: httpx2.Response) -> ApiError:
    try:
        said = msgspec.json.decode(response.content, type=dict[str, str])
        return ApiError(response.status_code, said["error"], said["message"])
    except (ValueError, KeyError):
        return ApiError(response.status_code, "failed", "the answer was not fleetspec's")


def decode(response: httpx2.Response, kind: type[Reply]) -> Reply:
    return msgspec.json.decode(response.content, type=kind)


def segment(text: str) -> str:
    return quote(text, safe="").replace(".", "%2E") if not text.strip(".") else quote(text, safe="")
