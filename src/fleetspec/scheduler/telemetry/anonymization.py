"""Takes users' keys out of the audit trail once their instances are no longer on this host."""

import hmac
import os

import msgspec

from fleetspec.contract import layout
from fleetspec.contract.control import AuditEvent
from fleetspec.scheduler.state.ledger import Ledger
from fleetspec.scheduler.telemetry import pseudonyms
from fleetspec.scheduler.telemetry.audit import Audit

_SALT = os.urandom(32)
# An instance may have been created on another host, by a clock that was a little ahead.
_CLOCK_SLACK_SECONDS = 1


async def catch_up(audit: Audit) -> None:
    """Rewrite the events of every instance that was erased or has left. It is safe to repeat."""
    database = audit.registry.database
    while events := database.events_without_id():
        await database.identify_events({n: _identified(audit, e) for n, e in events.items()})
    while instance_id := database.next_forgotten():
        await database.rewrite_events_of(instance_id, audit.pseudonyms.anonymous)


async def purge(audit: Audit, ledger: Ledger) -> list[str]:
    """Catch up, clear deleted rows from the databases' logs, and describe what is left."""
    await catch_up(audit)
    return [
        f"its rows in {each.path}-wal, until the program that is reading that database has ended"
        for each in (audit.registry.database, ledger)
        if not await each.empty_log()
    ]


def _identified(audit: Audit, event: AuditEvent) -> AuditEvent:
    """Earlier releases stored no id, and named instances by their keys in the detail too."""
    instance_id = _id_of(audit, event) if event.instance else ""
    detail = audit.pseudonyms.conceal(event.detail, event.instance, instance_id)
    return msgspec.structs.replace(event, instance_id=instance_id, detail=detail)


def _id_of(audit: Audit, event: AuditEvent) -> str:
    """The id of an instance that is gone is not known, so its name gets a random one."""
    tenant, name, key = pseudonyms.split(event.instance)
    ended_at = event.at + event.seconds + _CLOCK_SLACK_SECONDS
    for of_tenant, agent in audit.registry.database.counts.of_agent:
        row = audit.registry.database.named(tenant, agent, key) if of_tenant == tenant else None
        if row and name in (agent, *row.former_agents) and ended_at > row.created:
            return row.id
    digest = hmac.digest(_SALT, event.instance.encode(), "sha256")
    return digest.hex()[: layout.INSTANCE_ID_LENGTH]
