"""An MCP client cancels a request with a notification, and may leave the request itself open."""

import hashlib
from collections import OrderedDict

import msgspec

from fleetspec.contract.actions import UNSENT, Action, Intent
from fleetspec.contract.record import Record
from fleetspec.scheduler.actions import book, payloads
from fleetspec.scheduler.actions.errand import AgentCall, Denied
from fleetspec.scheduler.gateway import mcp
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.recency import remember

_MOST_REMEMBERED = 4096
_WHY = "its agent cancelled it"


class _Parameters(Record, frozen=True):
    request: str | int = msgspec.field(name="requestId")


class _Notification(Record, frozen=True):
    method: str
    params: _Parameters


class Cancellations:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        # When each request was cancelled, for one that was not in the ledger yet.
        self._cancelled: OrderedDict[str, float] = OrderedDict()
        # The request of each action, so that its payload is read only once.
        self._requests: OrderedDict[str, str] = OrderedDict()

    def why(self, call: AgentCall, intent: Intent) -> str | None:
        """Return a reason if this request was cancelled."""
        if intent.kind != "mcp" or (number := mcp.request_id(intent.body)) is None:
            return None
        cancelled = self._cancelled.get(_name(call, intent, number))
        # A later request may use the same id.
        return _WHY if cancelled is not None and call.attempt.began <= cancelled else None

    async def withdraw_named(self, call: AgentCall, intent: Intent) -> None:
        """Raise Denied for a cancelled request. A cancellation withdraws what it names."""
        if self.why(call, intent):
            raise Denied("not_run", _WHY)
        if (number := _cancelled_id(intent.body)) is not None:
            name = _name(call, intent, number)
            remember(self._cancelled, name, call.attempt.began, _MOST_REMEMBERED)
            for action in self._manager.ledger.open_of(call.instance.row.id):
                if action.state in UNSENT and self._request_of(call, action) == name:
                    await book.move(self._manager, action, UNSENT, "withdrawn", _WHY)

    def _request_of(self, call: AgentCall, action: Action) -> str:
        if action.id not in self._requests:
            intent, name = payloads.load(call.instance, action.id, Intent), ""
            if intent and intent.kind == "mcp":
                name = _name(call, intent, mcp.request_id(intent.body))
            remember(self._requests, action.id, name, _MOST_REMEMBERED)
        return self._requests[action.id]


def _cancelled_id(body: bytes) -> str | int | None:
    try:
        message = msgspec.json.decode(body, type=_Notification)
    except (ValueError, RecursionError):
        return None
    return message.params.request if message.method == "notifications/cancelled" else None


def _name(call: AgentCall, intent: Intent, number: str | int | None) -> str:
    """The name is a digest, since the guest chooses how long an id is."""
    session = dict(intent.headers).get(mcp.SESSION)
    parts = (call.instance.row.id, intent.service, session, str(number))
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()
