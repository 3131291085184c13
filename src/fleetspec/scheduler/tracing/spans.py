"""Makes the spans of requests, of calls to services, and of the operations within them."""

import contextlib
import contextvars
import os
import random
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fleetspec.contract.control import AuditEvent
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.release import Release
from fleetspec.scheduler.telemetry import spans
from fleetspec.scheduler.tracing.export import CLIENT, INTERNAL, SERVER, Exporter, Finished

_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})")

# An operation belongs to the span in whose task it runs.
_current = contextvars.ContextVar["_Span | None"]("span", default=None)


@dataclass(eq=False)
class _Span(spans.Span):
    tracer: "Tracer"
    trace: str
    parent: str
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    attributes: dict[str, str | int] = field(default_factory=dict)
    instance: str = ""
    failed: bool = False
    is_open: bool = True

    def __post_init__(self) -> None:
        self.traceparent = f"00-{self.trace}-{self.id}-01"

    def concerns(self, row: InstanceRow) -> None:
        self.attributes |= _naming(row)
        self.instance = row.id
        self.tracer.requests.setdefault(row.id, []).append(self)

    def answered(self, status: int | None) -> None:
        self.failed = status is None or status >= 500
        self.attributes |= {"http.response.status_code": status} if status else {}


class Tracer(spans.Tracer):
    def __init__(self, exporter: Exporter) -> None:
        self._exporter = exporter
        self.requests: dict[str, list[_Span]] = {}  # the open ones, by instance

    @property
    def _release(self) -> Release:
        return self._exporter.release()

    @contextlib.contextmanager
    def request(self, traceparent: str) -> Iterator[spans.Span]:
        config, given = self._release.host.tracing, _TRACEPARENT.fullmatch(traceparent)
        if not config or not (int(given[3], 16) & 1 if given else random.random() < config.sample):
            yield spans.Span()
            return
        span = _Span(self, given[1], given[2]) if given else _Span(self, os.urandom(16).hex(), "")
        try:
            with self._recording(span, "request", SERVER):
                yield span
        finally:
            if span.instance:
                self.requests[span.instance].remove(span)
                if not self.requests[span.instance]:
                    del self.requests[span.instance]

    @contextlib.contextmanager
    def call(
        self, row: InstanceRow, service: str, headers: Iterable[tuple[str, str]]
    ) -> Iterator[spans.Span]:
        """A guest can join only the traces of its own open requests."""
        named = next((value for name, value in headers if name.lower() == "traceparent"), "")
        given, requests = _TRACEPARENT.fullmatch(named), self.requests.get(row.id, [])
        if given and any(each.trace == given[1] for each in requests):
            span = _Span(self, given[1], given[2])
        elif len(requests) == 1:
            span = _Span(self, requests[0].trace, requests[0].id)
        else:
            yield spans.Span()
            return
        span.attributes |= _naming(row) | {"peer.service": service}
        with self._recording(span, f"call {service}", CLIENT):
            yield span

    def operated(self, event: AuditEvent) -> None:
        parent, requests = _current.get(), self.requests.get(event.instance_id)
        if not (parent and parent.is_open):
            # A sleep during a wait, and the wake after it, happen in tasks of their own.
            is_plain = requests and (len(requests) == 1 or event.action in ("sleep", "wake"))
            parent = requests[0] if requests and is_plain else None
        if parent:
            about: dict[str, str | int] = {"fleetspec.instance.id": event.instance_id}
            about |= {"fleetspec.tier": event.tier} if event.tier else {}
            about |= {"fleetspec.action.state": event.approval[1]} if event.approval else {}
            place = (parent.trace, os.urandom(8).hex(), parent.id)
            times, failed = (event.at, event.at + event.seconds), event.outcome != "ok"
            self._exporter.add(Finished(*place, event.action, INTERNAL, *times, about, failed))

    @contextlib.contextmanager
    def _recording(self, span: _Span, name: str, kind: int) -> Iterator[None]:
        began = time.time()
        _current.set(span)
        try:
            yield
        finally:
            span.is_open = False
            place, times = (span.trace, span.id, span.parent), (began, time.time())
            self._exporter.add(Finished(*place, name, kind, *times, span.attributes, span.failed))


def _naming(row: InstanceRow) -> dict[str, str | int]:
    about = {"tenant": row.tenant, "agent": row.agent, "instance.id": row.id}
    return {f"fleetspec.{name}": value for name, value in about.items()}
