"""The body that each kind of webhook takes, within its limits and with no markup or mention."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from fleetspec.contract.risk import WebhookFormat
from fleetspec.contract.wording import one_line

Body = dict[str, object]

# A zero-width space, which breaks up markup without changing how the text looks.
_BREAK = "\u200b"
_ELLIPSIS = " ... "
_TEXT_BYTES = 4000
_DISCORD_BYTES = 2000
_DISCORD_SUPPRESS_EMBEDS = 4
_PAGERDUTY_SUMMARY_BYTES = 1024


@dataclass(frozen=True)
class Message:
    text: str
    source: str  # FLEET/HOST
    fields: Mapping[str, object] = field(default_factory=dict)  # for programs
    is_failure: bool = True


def body(kind: WebhookFormat, message: Message, routing_key: str = "") -> Body:
    text = one_line(message.text)
    if kind == "teams":
        return _teams(text)
    if kind == "discord":
        return _discord(text)
    if kind == "pagerduty":
        return _pagerduty(text, message, routing_key)
    return {**_slack(text), **message.fields}


def _slack(text: str) -> Body:
    # Mattermost takes this format too, and reads a bare @name as a mention.
    text = _clipped(re.sub(r"(?<![^\W_])@", f"@{_BREAK}", text), _TEXT_BYTES)
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return {"text": text, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


def _teams(text: str) -> Body:
    # A TextRun has no Markdown, but it does expand {{DATE(...)}}.
    text = _clipped(re.sub(r"\{(?=\{)|<", rf"\g<0>{_BREAK}", text), _TEXT_BYTES)
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}],
    }
    kind = "application/vnd.microsoft.card.adaptive"
    attachment = {"contentType": kind, "contentUrl": None, "content": card}
    return {"type": "message", "attachments": [attachment]}


def _discord(text: str) -> Body:
    block = "```\n{}\n```"
    text = _clipped(re.sub("`(?=`)", f"`{_BREAK}", text), _DISCORD_BYTES - len(block))
    return {
        "content": block.format(text),
        "allowed_mentions": {"parse": []},
        "flags": _DISCORD_SUPPRESS_EMBEDS,
    }


def _pagerduty(text: str, message: Message, routing_key: str) -> Body:
    details = {
        name: _clipped(value, _TEXT_BYTES) if isinstance(value, str) else value
        for name, value in message.fields.items()
    }
    return {
        "routing_key": routing_key,
        "event_action": "trigger",
        # A repeat of the message joins the open incident.
        "dedup_key": hashlib.sha256(text.encode()).hexdigest(),
        "payload": {
            "summary": _clipped(text, _PAGERDUTY_SUMMARY_BYTES),
            "source": message.source,
            "severity": "error" if message.is_failure else "warning",
            "custom_details": details,
        },
    }


def _clipped(text: str, limit: int) -> str:
    """Cut the middle, as the end names the next step. No receiver counts more than UTF-8 bytes."""
    content = text.encode(errors="replace")
    if len(content) <= limit:
        return text
    half = (limit - len(_ELLIPSIS)) // 2
    return _ELLIPSIS.join(end.decode(errors="ignore") for end in (content[:half], content[-half:]))
