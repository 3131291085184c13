"""The parts of a request that stay the same when a client makes it again."""

import hashlib
import re
from email.message import Message

import msgspec

from fleetspec.contract.actions import Intent

_MAX_NESTING = 4
_MAX_PARTS = 10_000
# Headers that describe the attempt or the client, and not the effect.
_PER_ATTEMPT = re.compile(
    r"(.*-)?(trace(parent|state|id)?|span(id)?|b3|baggage|(request|correlation|invocation)-?id"
    r"|retry|retries|attempts?|idempotency|nonce|signature|telemetry|user-agent)(-.*)?"
    r"|(x-(amz-|ms-|goog-|request-)?)?(date|timestamp|timeout|deadline)"
    r"|(x-stainless|x-datadog|x-newrelic|x-amz-checksum)-.*"
    r"|accept|amz-sdk-request|content-(md5|digest)|digest|dpop|newrelic|sw8|x-amz-content-sha256"
    r"|x-goog-api-client|x-request-start|mcp-(session-id|protocol-version)|last-event-id"
)


def headers_digest(intent: Intent) -> str:
    """Hash the headers that may change what the service does, such as `Stripe-Account`."""
    counted = [
        (name, value.partition(";")[0].strip().lower() if name == "content-type" else value)
        for name, value in sorted(intent.headers, key=lambda header: header[0])
        if not _PER_ATTEMPT.fullmatch(name.replace("_", "-"))
    ]
    return hashlib.sha256(msgspec.json.encode(counted)).hexdigest()


def without_boundaries(content_type: str, body: bytes, depth: int = 0) -> object:
    """Split a multipart body into its parts, since its boundary is random. Return others as is."""
    header = Message()
    header["content-type"] = content_type
    boundary = header.get_boundary() if header.get_content_maintype() == "multipart" else None
    if not (boundary and boundary.isascii()) or depth == _MAX_NESTING:
        return body
    delimiter = rb"\r\n--%s(?=(?:--)?[ \t]*(?:\r\n|\Z))" % re.escape(boundary.encode())
    parts = re.split(delimiter, b"\r\n" + body, maxsplit=_MAX_PARTS)
    return [_part(part, depth) for part in parts]


def _part(part: bytes, depth: int) -> object:
    head, _, content = part.partition(b"\r\n\r\n")
    nested = re.search(rb"(?i)\r\ncontent-type: *(multipart/[\w-]+)[ -~]{0,200}", head)
    if nested is None:
        return part
    content_type = nested[0].partition(b":")[2].decode().strip()
    inner = without_boundaries(content_type, content, depth + 1)
    return [head.replace(nested[0], nested[1]), inner]
