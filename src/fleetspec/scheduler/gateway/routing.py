"""Takes a call to the pipeline or to the gate, and always answers it."""

import functools
import logging
import re

from fleetspec.contract.actions import Intent
from fleetspec.contract.risk import GATE, ServiceConfig
from fleetspec.policy import intents
from fleetspec.scheduler.actions import pipeline, tools
from fleetspec.scheduler.actions.errand import Denied
from fleetspec.scheduler.applications.receipts import Receipts
from fleetspec.scheduler.gateway import answers, mcp, self_service
from fleetspec.scheduler.gateway.call import Call
from fleetspec.scheduler.gateway.upstream import Upstream
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError, harmless
from fleetspec.scheduler.telemetry import audit

log = logging.getLogger(__name__)

_TARGET = re.compile(r"/([^/?]*)(.*)", re.DOTALL)


async def answer(
    manager: InstanceManager, upstream: Upstream, receipts: Receipts, call: Call, body: bytes
) -> None:
    audit.actor.set("agent")
    name, _ = _split(call)
    known = name if _service(call, name) else "gate"  # No text that a guest chose enters a trace.
    with manager.audit.tracer.call(call.instance.row, known, call.attempt.headers) as span:
        await _answer(manager, upstream, receipts, call, body)
        span.answered(call.status)


def _split(call: Call) -> tuple[str, str]:
    match = _TARGET.fullmatch(call.attempt.target)
    return (match[1], match[2]) if match else ("", "")


def _service(call: Call, name: str) -> ServiceConfig | None:
    agent = call.instance.declared
    return agent.config.services.get(name) if agent else None


async def _answer(
    manager: InstanceManager, upstream: Upstream, receipts: Receipts, call: Call, body: bytes
) -> None:
    name, rest = _split(call)
    service = _service(call, name)
    request_id = mcp.request_id(body) if service and service.kind == "mcp" else None
    try:
        if name == GATE and rest in self_service.ROUTES:
            return call.finish(await self_service.answer(manager, receipts, call, rest))
        if name == GATE:
            return call.finish(await tools.answer(manager, call, rest, body))
        if service is None:
            raise Denied("no_such_service", f"this agent has no service {harmless(name, 80)!r}")
        intent = await _intent(call, name, service, rest, body)
        key = intents.idempotency_key(call.instance.row.id, name, service, call.attempt.headers)
        send = functools.partial(upstream.send, call, intent)
        reply = await pipeline.perform(manager, call, intent, send, key)
        if reply and request_id is not None:
            reply = mcp.readdressed(reply, request_id)
        return call.finish(reply)
    except Denied as error:
        denied = error
    except Exception as error:
        is_unexpected = not isinstance(error, OperationError)
        log.error("%s: %s", call.instance.row.name, error, exc_info=is_unexpected)
        denied = Denied("unknown_outcome", "the gateway failed; the host's journal says why")
    if call.is_under_way:
        return call.finish(broken=True)
    return call.finish(answers.denial(denied, request_id))


async def _intent(
    call: Call, name: str, service: ServiceConfig, target: str, body: bytes
) -> Intent:
    row, attempt = call.instance.row, call.attempt
    if row.sandboxed or row.reason == "drill":
        raise Denied("forbidden", "a sandbox reaches no service")
    read = functools.partial(
        intents.of_request, name, service, attempt.method, target, attempt.headers, body
    )
    try:
        intent = await pipeline.examine(len(body), read)
    except ValueError as error:
        raise Denied("invalid", f"the call cannot be sent: {error}") from None
    if service.kind == "mcp":
        mcp.refuse_standing(intent)
    return intent
