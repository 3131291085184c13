"""Tells approvers of each action that waits for them, until their webhook accepts the message."""

import asyncio
import collections
from collections.abc import Iterator

from fleetspec.contract.actions import PAGE_PATH, UNDECIDED, Action
from fleetspec.policy.webhooks import Message
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.webhook import Webhook
from fleetspec.scheduler.telemetry import audit

_FIRST_PAUSE = 2.0
_LONGEST_PAUSE = 60.0


def problems(manager: InstanceManager) -> Iterator[str]:
    counts = collections.Counter(
        (action.tenant, action.approvers, failure)
        for action_id, failure in manager.alerts.unannounced.items()
        if (action := manager.ledger.open.get(action_id)) and webhook_owed(manager, action)
    )
    for (tenant, approvers, failure), count in counts.items():
        yield (
            f"actions not yet announced to {tenant}/{approvers}: {count} ({failure}); "
            "check their `notify`, and see `fleetspec action list`"
        )


def message(manager: InstanceManager, action: Action) -> Message:
    """The message holds no arguments, and nothing that would let its reader approve."""
    doubt = f", a possible repeat of {action.repeats}" if action.repeats else ""
    event = "approval needed" if action.state == "pending" else "review breached"
    text = f"{action.what}{doubt}; see `fleetspec action show {action.id}`"
    ingress = manager.release.host.ingress
    url = (
        ingress and ingress.public_url and f"{ingress.public_url}{PAGE_PATH}#/approvals/{action.id}"
    )
    alert = manager.alerts.message(manager.release, event, action.instance, text)
    names = ("id", "tier", "approvers", "expires", "repeats")
    fields = {**alert.fields, **{name: getattr(action, name) for name in names}}
    pseudonyms = manager.audit.pseudonyms
    fields["what"] = pseudonyms.conceal(action.what, action.instance, action.instance_id)
    if ingress:
        fields |= {"page": {"port": ingress.port, "path": PAGE_PATH}, "url": url}
    return Message(
        f"{alert.text} or {url}" if url else alert.text, alert.source, fields, is_failure=False
    )


def webhook_owed(manager: InstanceManager, action: Action) -> Webhook | None:
    tenant = manager.release.tenants.get(action.tenant)
    is_owed = action.state in UNDECIDED and not action.announced
    return tenant.webhooks.get(action.approvers or "") if tenant and is_owed else None


async def announce(manager: InstanceManager, action: Action) -> None:
    """The ledger records each delivery, so a new scheduler takes up those that are left."""
    pause, failures = _FIRST_PAUSE, manager.alerts.unannounced
    try:
        # Each attempt reads the release again, so an apply can fix a wrong URL.
        while (now := manager.ledger.open.get(action.id)) and now.state == action.state:
            webhook = webhook_owed(manager, now)
            failure = await webhook.post(message(manager, now)) if webhook else "no webhook"
            if failure is None or action.id not in failures:
                said = f"{action.id} to {action.approvers}: {failure or 'delivered'}"
                entry = audit.Entry(said, "failed" if failure else "ok", action.tier)
                row = manager.database.instance(action.instance_id)
                manager.audit.record(row, "announce", entry)
            if failure is None:
                await manager.ledger.change(action.id, [action.state], announced=True)
                break
            failures[action.id] = failure
            await asyncio.sleep(pause)
            pause = min(_LONGEST_PAUSE, pause * 2)
    finally:
        failures.pop(action.id, None)
