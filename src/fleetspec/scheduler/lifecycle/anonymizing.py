"""Takes users' keys out of the audit trail once their instances are no longer on this host."""

import hmac
import os

import msgspec

from fleetspec.contract import layout
from fleetspec.contract.control import AuditEvent
from fleetspec.scheduler.lifecycle import pseudonyms
from fleetspec.scheduler.lifecycle.host import Host

_SALT = os.urandom(32)
# An instance may have been created on another host, by a clock that was a little ahead.
_CLOCK_SLACK_SECONDS = 1


async def catch_up(host: Host) -> None:
    """Rewrites the rows of every instance that was erased or has left. Safe to repeat."""
    database = host.database
    while events := database.events_without_id():
        await database.identify_events({n: _identified(host, e) for n, e in events.items()})
    while instance_id := database.next_forgotten():
        await database.rewrite_events_of(instance_id, host.pseudonyms.anonymous)


async def purge(host: Host) -> list[str]:
    """Also clears the databases' logs of what was deleted. Returns what is left."""
    await catch_up(host)
    databases = {host.storage.database: host.database, host.storage.ledger: host.ledger}
    return [
        f"its rows in {path}-wal, until the program that is reading that database has ended"
        for path, database in databases.items()
        if not await database.empty_log()
    ]


def _identified(host: Host, event: AuditEvent) -> AuditEvent:
    """Earlier releases stored no id, and named instances by their keys in the detail too."""
    instance_id = _id_of(host, event) if event.instance else ""
    detail = host.pseudonyms.conceal(event.detail, event.instance, instance_id)
    return msgspec.structs.replace(event, instance_id=instance_id, detail=detail)


def _id_of(host: Host, event: AuditEvent) -> str:
    """The id of an instance that is gone is not known, so its name gets a random one."""
    tenant, name, key = pseudonyms.split(event.instance)
    ended_at = event.at + event.seconds + _CLOCK_SLACK_SECONDS
    for of_tenant, agent in host.database.census.of_agent:
        row = host.database.named(tenant, agent, key) if of_tenant == tenant else None
        if row and name in (agent, *row.former_agents) and ended_at > row.created:
            return row.id
    digest = hmac.digest(_SALT, event.instance.encode(), "sha256")
    return digest.hex()[: layout.INSTANCE_ID_LENGTH]
