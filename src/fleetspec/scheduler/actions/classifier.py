"""Asks a risk policy's classifier about a call. Its answer can only raise the tier."""

import asyncio
import base64

import aiohttp
import msgspec

from fleetspec.contract.actions import Intent
from fleetspec.contract.record import Record
from fleetspec.contract.risk import Classifier, RiskPolicy, TierName
from fleetspec.policy import intents, risk
from fleetspec.scheduler.actions import book
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager

_MAX_ANSWER_BYTES = 2**16


class _Answer(Record, frozen=True, kw_only=True):
    tier: TierName


class _Failure(Exception):
    """The message completes "the classifier ...", and never quotes the classifier."""


async def raised(
    manager: InstanceManager, instance: Instance, policy: RiskPolicy, intent: Intent, tier: TierName
) -> TierName:
    """Return the tier that the call gets, given the one that the rules gave it."""
    is_upkeep = tier == "low" and intents.is_upkeep(intent)
    if policy.classifier is None or tier == "critical" or is_upkeep:
        return tier
    question = _question(manager.release.host.fleet, instance, intent, tier)
    try:
        answer = await _ask(policy.classifier, instance.agent.classifier_token, question)
    except _Failure as failure:
        text = f"{intent.what}: critical, because the classifier {failure}"
        book.note_call(manager, instance, "critical", text, failed=True)
        return "critical"
    if (higher := risk.at_least(policy, tier, answer)) != tier:
        text = f"{intent.what}: the classifier raised it from {tier}"
        book.note_call(manager, instance, higher, text)
    return higher


def _question(fleet: str, instance: Instance, intent: Intent, tier: TierName) -> dict[str, object]:
    row = instance.row
    caller = {"fleet": fleet, "tenant": row.tenant, "agent": row.agent, "instance": row.name}
    keys = ("kind", "service", "method", "path", "query", "tool")
    try:
        body = {"body": intent.body.decode()}
    except UnicodeDecodeError:
        body = {"body_base64": base64.b64encode(intent.body).decode()}
    return {**caller, **{key: getattr(intent, key) for key in keys}, "tier": tier, **body}


async def _ask(classifier: Classifier, token: str | None, question: object) -> TierName:
    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    request = aiohttp.request(
        "POST",
        classifier.url,
        data=msgspec.json.encode(question),
        headers=headers,
        allow_redirects=False,
    )
    try:
        async with asyncio.timeout(classifier.timeout), request as response:
            if response.status != 200:
                raise _Failure(f"answered {response.status}")
            content = b""
            async for piece in response.content.iter_any():
                if len(content := content + piece) > _MAX_ANSWER_BYTES:
                    raise _Failure("gave too long an answer")
        return msgspec.json.decode(content, type=_Answer).tier
    except TimeoutError:
        raise _Failure(f"did not answer within {classifier.timeout:g} s") from None
    except (aiohttp.ClientError, OSError) as error:
        raise _Failure(f"is out of reach ({type(error).__name__})") from None
    except (ValueError, RecursionError):
        raise _Failure("named no tier") from None
