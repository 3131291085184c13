"""What the scheduler tells a tracer. These defaults serve a host without `tracing`."""

import contextlib
from collections.abc import Iterable

from fleetspec.contract.control import AuditEvent
from fleetspec.scheduler.state.rows import InstanceRow


class Span:
    traceparent = ""  # for the agent, if its request is traced

    def concerns(self, row: InstanceRow) -> None:
        """Name the instance. Its operations and calls belong to this span from now on."""

    def answered(self, status: int | None) -> None:
        """`status` is None if there was no reply."""


class Tracer:
    def request(self, traceparent: str) -> contextlib.AbstractContextManager[Span]:
        return contextlib.nullcontext(_UNTRACED)

    def call(
        self, row: InstanceRow, service: str, headers: Iterable[tuple[str, str]]
    ) -> contextlib.AbstractContextManager[Span]:
        return contextlib.nullcontext(_UNTRACED)

    def operated(self, event: AuditEvent) -> None:
        """An operation has ended."""


_UNTRACED = Span()
