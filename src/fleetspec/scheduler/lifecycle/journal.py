"""Who did what, for the audit trail, the journal and the metrics."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass

from fleetspec.contract.control import AuditEvent, Outcome
from fleetspec.contract.risk import TierName
from fleetspec.scheduler.lifecycle import metering
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.state.rows import InstanceRow, Notice
from fleetspec.scheduler.system import logs, metrics
from fleetspec.scheduler.system.refusal import Refused, describe

log = logging.getLogger(__name__)

actor: ContextVar[str] = ContextVar("actor", default="scheduler")


@dataclass
class Entry:
    detail: str = ""
    outcome: Outcome = "ok"
    tier: TierName | None = None


def record(
    host: Host, row: InstanceRow | None, action: str, entry: Entry, seconds: float = 0
) -> None:
    if row is not None and row.scratch:
        return
    name, instance_id = (row.name, row.id) if row else ("", "")
    event = AuditEvent(
        at=time.time() - seconds,
        host=host.release.host.host,
        actor=actor.get(),
        action=action,
        tenant=row.tenant if row else "",
        instance=name,
        instance_id=instance_id,
        outcome=entry.outcome,
        detail=host.pseudonyms.conceal(entry.detail, name, instance_id),
        seconds=round(seconds, 4),
        tier=entry.tier,
    )
    level = logging.INFO if entry.outcome == "ok" else logging.WARNING
    anonymous = host.pseudonyms.anonymous(event)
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
    host.spawn(host.database.record(event, if_gone=anonymous))


@contextlib.asynccontextmanager
async def audited(host: Host, instance: Instance | None, action: str) -> AsyncIterator[Entry]:
    """Records how the block ended, and turns a system error into a refusal."""
    entry, started = Entry(), time.monotonic()
    try:
        yield entry
    except BaseException as error:
        entry.outcome, entry.detail = "failed", describe(error)
        if isinstance(error, OSError):
            raise Refused("failed", f"cannot {action}: {entry.detail}") from error
        raise
    finally:
        seconds = time.monotonic() - started
        record(host, instance.row if instance else None, action, entry, seconds)
        if instance and entry.outcome == "ok":
            metering.operated(host, instance, action, seconds)


def notice(text: str, generation: int) -> Notice:
    return Notice(text=text, at=time.time(), generation=generation)
