"""Records each operation in the audit trail, the journal and the metrics."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass

from fleetspec.contract.actions import State
from fleetspec.contract.control import AuditEvent, Outcome
from fleetspec.contract.risk import TierName
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import logs, metrics
from fleetspec.scheduler.system.errors import OperationError, describe
from fleetspec.scheduler.system.tasks import Tasks
from fleetspec.scheduler.telemetry.metering import Metering
from fleetspec.scheduler.telemetry.pseudonyms import Pseudonyms
from fleetspec.scheduler.telemetry.spans import Tracer
from fleetspec.scheduler.telemetry.views import InstanceView, RegistryView

log = logging.getLogger(__name__)

actor: ContextVar[str] = ContextVar("actor", default="scheduler")


@dataclass
class Entry:
    detail: str = ""
    outcome: Outcome = "ok"
    tier: TierName | None = None
    approval: tuple[str, State] | None = None


class Audit:
    def __init__(self, registry: RegistryView, tasks: Tasks, metering: Metering) -> None:
        self.registry, self._tasks, self._metering = registry, tasks, metering
        self.tracer = Tracer()
        self.pseudonyms = Pseudonyms(
            registry.database,
            lambda: registry.release,
            lambda: (instance.row for instance in registry.loaded.values()),
        )

    def record(
        self, row: InstanceRow | None, action: str, entry: Entry, seconds: float = 0
    ) -> None:
        if row is not None and row.scratch:
            return
        name, instance_id = (row.name, row.id) if row else ("", "")
        event = AuditEvent(
            at=time.time() - seconds,
            host=self.registry.release.host.host,
            actor=actor.get(),
            action=action,
            tenant=row.tenant if row else "",
            instance=name,
            instance_id=instance_id,
            outcome=entry.outcome,
            detail=self.pseudonyms.conceal(entry.detail, name, instance_id),
            seconds=round(seconds, 4),
            tier=entry.tier,
            approval=entry.approval,
        )
        level = logging.INFO if entry.outcome == "ok" else logging.WARNING
        anonymous = self.pseudonyms.anonymous(event)
        what = f"{action} {anonymous.instance}" if row else action
        words = (what, entry.outcome, seconds, event.actor, anonymous.detail)
        agent = row.agent if row else ""
        about = logs.fields(
            action=action,
            outcome=event.outcome,
            tenant=event.tenant,
            agent=agent,
            instance=anonymous.instance,
            instance_id=instance_id,
            actor=event.actor,
            seconds=event.seconds,
        )
        log.log(level, "%s: %s in %.2f s, by %s. %s", *words, extra=about)
        metrics.OPERATIONS.labels(event.tenant, agent, action, event.outcome).inc()
        if seconds and event.outcome == "ok":
            metrics.OPERATION_SECONDS.labels(event.tenant, action).observe(seconds)
        self.tracer.operated(event)
        self._tasks.spawn(self.registry.database.record(event, if_gone=anonymous))

    @contextlib.asynccontextmanager
    async def operation(self, instance: InstanceView | None, action: str) -> AsyncIterator[Entry]:
        """Record how the block ended, and turn a system error into an `OperationError`."""
        entry, started = Entry(), time.monotonic()
        try:
            yield entry
        except BaseException as error:
            entry.outcome, entry.detail = "failed", describe(error)
            if isinstance(error, OSError):
                raise OperationError("failed", f"cannot {action}: {entry.detail}") from error
            raise
        finally:
            seconds = time.monotonic() - started
            self.record(instance.row if instance else None, action, entry, seconds)
            if instance and entry.outcome == "ok":
                self._metering.operated(instance, action, seconds)
