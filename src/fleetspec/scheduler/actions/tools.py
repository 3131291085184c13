"""Serves `/-/`, where a guest asks to run a tool of its own, or lists undone actions."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from fleetspec.contract.actions import Action, Intent
from fleetspec.contract.record import Record
from fleetspec.contract.wire import Head
from fleetspec.policy import intents
from fleetspec.scheduler.actions import book, payloads, pipeline, repeats, reviews
from fleetspec.scheduler.actions.errand import ABANDONED, AgentCall, Denied, Reply
from fleetspec.scheduler.lifecycle.manager import InstanceManager

_MOST_RECALLED = 200
_SHOWN_BYTES = 2**12
_JSON = Head(status=200, headers=(("Content-Type", "application/json"),))

_Name = Annotated[str, Meta(min_length=1, max_length=200)]


class _Begin(Record, frozen=True, kw_only=True):
    kind: Literal["guest", "workspace"] = "guest"
    tool: _Name
    arguments: msgspec.Raw = msgspec.Raw(b"{}")
    key: _Name | None = None


class _End(Record, frozen=True, kw_only=True):
    id: _Name
    result: msgspec.Raw = msgspec.Raw(b"null")


async def answer(manager: InstanceManager, errand: AgentCall, route: str, body: bytes) -> Reply:
    try:
        match errand.attempt.method, route:
            case "POST", "/begin":
                said = await _begin(manager, errand, msgspec.json.decode(body, type=_Begin))
            case "POST", "/end":
                said = await _end(manager, errand, msgspec.json.decode(body, type=_End))
            case "GET", "/undone":
                said = {"actions": _undone(manager, errand)}
            case _:
                raise Denied("invalid", "the gate has POST /begin, POST /end and GET /undone")
    except (msgspec.DecodeError, RecursionError) as error:
        raise Denied("invalid", f"a bad {route} request: {error}") from None
    return Reply(head=_JSON, body=msgspec.json.encode(said))


async def _begin(manager: InstanceManager, errand: AgentCall, asked: _Begin) -> dict[str, object]:
    instance, given = errand.instance, bytes(asked.arguments)
    if instance.row.sandboxed or instance.row.reason == "drill":
        return {"run": True}  # A sandbox reaches nothing, and exists to be tried out.
    read = intents.of_workspace if asked.kind == "workspace" else intents.of_tool
    intent = await pipeline.examine(len(given), lambda: read(asked.tool, given))
    if asked.key and (earlier := await _replayed(manager, errand, intent, asked.key)):
        return _recorded(errand, earlier)
    action = await pipeline.clear(manager, errand, intent, asked.key)
    if not isinstance(action, Action):
        book.note_call(manager, instance, action, intent.what)
        return {"run": True}
    if await pipeline.release(manager, errand, action, intent) and errand.abandoned:
        # The caller hung up during the commit, so it never learns that the tool may run.
        await book.move(manager, action, ["dispatching"], "failed", ABANDONED)
    action = manager.ledger.get(action.id) or action
    if manager.ledger.is_undone(action, action.sent):
        why = action.detail if action.state in ("rolling_back", "rolled_back") else "by a restore"
        raise Denied("rolled_back", f"action {action.id} ({action.what}) was rolled back: {why}")
    if action.state == "dispatching":
        return {"run": True, "id": action.id}
    return _recorded(errand, action)


async def _replayed(
    manager: InstanceManager, errand: AgentCall, intent: Intent, key: str
) -> Action | None:
    """Find the action that an earlier process began for this call of a saved conversation."""
    row = errand.instance.row
    fingerprint = await pipeline.examine(len(intent.body), lambda: intents.fingerprint(intent))
    for earlier in manager.ledger.alike(repeats.family(manager, row), fingerprint):
        ours = (earlier.key, earlier.instance_id) == (key, row.id)
        ran = earlier.sent and earlier.state != "failed" and earlier.call != errand.attempt.id
        if ours and ran and not manager.ledger.is_undone(earlier, earlier.sent):
            await book.lose_track(manager, earlier, "its agent started again before it had ended")
            return await reviews.conclude(manager, errand, earlier.id)
    return None


def _recorded(errand: AgentCall, action: Action) -> dict[str, object]:
    result = pipeline.outcome(errand.instance, action).body
    return {"run": False, "id": action.id, "result": msgspec.Raw(result)}


async def _end(manager: InstanceManager, errand: AgentCall, told: _End) -> dict[str, object]:
    action, instance = manager.ledger.get(told.id), errand.instance
    # A fork ends the tool that its parent had begun.
    if action and action.in_guest and action.instance_id == instance.row.id:
        if action.state == "dispatching":
            result = bytes(told.result) if len(told.result) <= payloads.MAX_REPLY_BYTES else b"null"
            await pipeline.finish(manager, instance, action, Reply(head=_JSON, body=result))
        await reviews.conclude(manager, errand, action.id)
    return {}


def _undone(manager: InstanceManager, errand: AgentCall) -> list[dict[str, object]]:
    ledger, instance, found = manager.ledger, errand.instance, []
    for action in reversed(ledger.latest(instance.row.id, _MOST_RECALLED)):
        happened = action.sent and action.state != "failed"
        if action.state == "unknown" or (happened and ledger.is_undone(action, action.sent)):
            intent = payloads.load(instance, action.id, Intent)
            reply = payloads.load(instance, action.id, Reply)
            fields = ("id", "what", "tier", "state", "detail", "sent", "in_guest")
            shown = {name: getattr(action, name) for name in fields}
            shown["arguments"] = _text(intent.body or intent.query.encode()) if intent else ""
            shown["result"] = _text(reply.body) if reply else None
            found.append(shown)
    return found


def _text(content: bytes) -> str:
    return content[:_SHOWN_BYTES].decode(errors="replace")
