"""Sends finished spans to the spec's endpoint."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import aiohttp

from fleetspec import __version__
from fleetspec.scheduler.system.release import Release

INTERNAL, SERVER, CLIENT = 1, 2, 3

_EVERY_SECONDS = 5
_MOST_WAITING = 4096
_ERROR = 2
_REPORTED_SECONDS = 600
_TIMEOUT = aiohttp.ClientTimeout(total=10)


class Finished(NamedTuple):
    trace: str
    id: str
    parent: str
    name: str
    kind: int
    began: float
    ended: float
    attributes: Mapping[str, str | int]
    failed: bool


class Exporter:
    def __init__(self, release: Callable[[], Release]) -> None:
        self.release = release
        self._waiting: list[Finished] = []
        self._failure: str | None = None
        self._dropped, self._dropped_at = 0, 0.0

    def add(self, span: Finished) -> None:
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append(span)
        else:
            self._dropped, self._dropped_at = self._dropped + 1, time.monotonic()

    def problems(self) -> list[str]:
        if time.monotonic() - self._dropped_at > _REPORTED_SECONDS:
            self._dropped = 0
        failure = f"traces are not delivered ({self._failure}); check `tracing.endpoint`"
        loss = f"{self._dropped} spans were dropped; lower `tracing.sample`, or mend the endpoint"
        return [failure] * bool(self._failure) + [loss] * bool(self._dropped)

    async def send_forever(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_SECONDS)
            await self.send()

    async def send(self) -> None:
        release, batch = self.release(), list(self._waiting)
        self._failure = await _post(release, batch) if batch else None
        if self._failure is None:
            del self._waiting[: len(batch)]


async def _post(release: Release, batch: list[Finished]) -> str | None:
    """Return why the delivery failed."""
    if (config := release.host.tracing) is None:
        return None
    host = {"service.name": "fleetspec", "service.namespace": release.host.fleet}
    resource = {"attributes": _attributes({**host, "host.name": release.host.host})}
    scope = {"scope": {"name": "fleetspec", "version": __version__}, "spans": [*map(_span, batch)]}
    try:
        async with aiohttp.request(
            "POST",
            config.endpoint,
            json={"resourceSpans": [{"resource": resource, "scopeSpans": [scope]}]},
            headers=release.tracing_headers,
            allow_redirects=False,
            timeout=_TIMEOUT,
        ) as response:
            return None if 200 <= response.status < 300 else f"status {response.status}"
    except (aiohttp.ClientError, TimeoutError) as error:
        return type(error).__name__  # Its text may hold the headers.


def _span(span: Finished) -> dict[str, object]:
    return {
        "traceId": span.trace,
        "spanId": span.id,
        "parentSpanId": span.parent,
        "name": span.name,
        "kind": span.kind,
        "startTimeUnixNano": str(round(span.began * 1e9)),
        "endTimeUnixNano": str(round(span.ended * 1e9)),
        "attributes": _attributes(span.attributes),
        "status": {"code": _ERROR} if span.failed else {},
    }


def _attributes(given: Mapping[str, str | int]) -> list[dict[str, object]]:
    return [
        {"key": key, "value": {"intValue" if isinstance(own, int) else "stringValue": str(own)}}
        for key, own in given.items()
    ]
