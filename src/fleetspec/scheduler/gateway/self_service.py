"""Serves an agent that checkpoints or forks itself.

The call is open in the snapshot, so a restored agent and a fork each ask for it again.
"""

import asyncio
import time

import msgspec

from fleetspec.contract import api
from fleetspec.contract.control import BY_AGENT
from fleetspec.contract.wire import Head
from fleetspec.scheduler.actions.errand import AgentCall, Denied, Reply
from fleetspec.scheduler.applications import copies
from fleetspec.scheduler.applications.receipts import Receipts
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError

ROUTES = ("/checkpoint", "/fork")

_JSON = Head(status=200, headers=(("Content-Type", "application/json"),))


async def answer(
    manager: InstanceManager, receipts: Receipts, call: AgentCall, route: str
) -> Reply:
    instance, attempt, what = call.instance, call.attempt, route.removeprefix("/")
    row, agent = instance.row, instance.declared
    if what == "fork" and attempt.origin != row.id and row.forked_from:
        return _reply({"id": row.id, "is_fork": True})
    if attempt.method != "POST" or not (agent and what in agent.config.self_service):
        raise Denied("forbidden", f"this needs a POST, and `{what}` in the agent's `self_service`")
    if row.sandboxed or row.scratch:
        raise Denied("forbidden", f"a sandbox, or a fork that is still starting, may not {what}")
    if what == "fork" and attempt.repeat and time.time() - attempt.began > api.RECEIPT_SECONDS:
        raise Denied("unknown_outcome", "this fork was asked for over a day ago; ask again")

    async def work() -> tuple[str, api.Answer]:
        said: dict[str, object]
        if what == "fork":
            said = {"id": (await copies.fork(manager, instance))[0].row.id, "is_fork": False}
        else:
            said = {"id": (await copies.checkpoint(manager, instance, BY_AGENT)).id}
        return row.id, api.Answer(status=200, body=msgspec.json.encode(said))

    try:
        receipt = api.Receipt(key=f"{row.id}/{attempt.id}", request=what)
        done = await asyncio.shield(receipts.begin(receipt, work, is_repeatable=what != "fork"))
    except OperationError as error:
        if error.code == "limited":
            raise Denied("limited", str(error)) from None
        cause = "the host restarted meanwhile" if receipts.has(receipt) else "the host could not"
        raise Denied("not_run", f"the {what} failed: {cause}; see `fleetspec audit`") from None
    return Reply(head=_JSON, body=done.body)


def _reply(said: object) -> Reply:
    return Reply(head=_JSON, body=msgspec.json.encode(said))
