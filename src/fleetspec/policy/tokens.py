"""Counts the tokens that a model call used, from its reply as it streams."""

import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

import msgspec

from fleetspec.contract.metering import Tokens

BYTES_PER_TOKEN = 4
# An estimate counts an image or another file as this many, whatever its size.
MEDIA_TOKENS = 1000
UNKNOWN_MODEL = "(unknown)"

_MEDIA_BYTES = MEDIA_TOKENS * BYTES_PER_TOKEN
_BASE64 = bytes(ord("x" if re.match(rb"[\w+/\\-]", bytes([n])) else " ") for n in range(256))
_COUNTING = re.compile(r"[/:](count[-_]?tokens|responses/input_tokens|tokenize)/?\Z", re.IGNORECASE)

# Where a reply, or an event of one, states its usage. Anywhere else the model may have written it.
_USAGE_PATHS = {
    (b"usage",),
    (b"usageMetadata",),
    (b"amazon-bedrock-invocationMetrics",),
    (b"meta", b"billed_units"),
    *((outer, b"usage") for outer in (b"message", b"response", b"delta", b"x_groq")),
}
_PARTS = {
    "input": (
        "input_tokens",
        "prompt_tokens",
        "inputTokens",
        "inputTokenCount",
        "promptTokenCount",
    ),
    "output": (
        "output_tokens",
        "completion_tokens",
        "outputTokens",
        "outputTokenCount",
        "candidatesTokenCount",
    ),
    "cache read": ("cache_read_input_tokens", "cacheReadInputTokens", "cacheReadInputTokenCount"),
    "cache write": (
        "cache_creation_input_tokens",
        "cacheWriteInputTokens",
        "cacheWriteInputTokenCount",
    ),
    "total": ("total_tokens", "totalTokens", "totalTokenCount"),
}
_HEADERS = {
    "x-amzn-bedrock-input-token-count": "input",
    "x-amzn-bedrock-output-token-count": "output",
    "x-amzn-bedrock-cache-read-input-token-count": "cache read",
    "x-amzn-bedrock-cache-write-input-token-count": "cache write",
}
_MODEL_IN_PATH = re.compile(r"/(?:models/([^/:]+):|(?:model|deployments)/([^/]+)/)")
_MODEL_NAME = re.compile(r"[\w.:/@-]{1,128}", re.ASCII)
_MAX_TOKENS = 10**12
_MAX_USAGE_BYTES = 2**16
_MAX_FORM_PARTS = 256
_MAX_KEY_BYTES = 32
_MAX_DEPTH = 4
_MARK = re.compile(rb'["{}\[\]]')
_STRING = re.compile(rb'(?:[^"\\\n]+|\\.)*+', re.DOTALL)
_EVENT = b"\ndata:"
_PRELUDE = struct.Struct("!II4x")
_CHECKSUM_BYTES = 4


def only_counts(path: str) -> bool:
    """Return whether the route only measures a prompt, and runs no model."""
    return _COUNTING.search(path) is not None


def prompt_bytes(body: bytes) -> int:
    """Return a request's size for an estimate, in which images and files have a fixed size."""
    boundary = re.match(rb"--[ -~]{1,70}(?=\r\n)", body)
    text = _TextSize()
    for part in body.split(boundary[0], _MAX_FORM_PARTS) if boundary else [body]:
        text.feed(part[:_MEDIA_BYTES] if boundary and b"\0" in part else part)
    return text.size


class _Request(msgspec.Struct):
    model: str = ""


def model_of(path: str, body: bytes) -> str:
    """Gemini, Bedrock and Azure name the model in the path, and other services in the body."""
    if named := _MODEL_IN_PATH.search(f"/{path}"):
        name = unquote(named[1] or named[2])
    else:
        try:
            name = msgspec.json.decode(body, type=_Request).model
        except (ValueError, RecursionError):
            name = ""
    return name if _MODEL_NAME.fullmatch(name) else UNKNOWN_MODEL


class Meter:
    """Reads the usage fields of OpenAI's, Anthropic's, Gemini's, Bedrock's and Cohere's APIs."""

    def __init__(self, request_bytes: int, *, estimates: bool = True) -> None:
        self._request_bytes, self._estimates = request_bytes, estimates
        self._highest = dict.fromkeys(_PARTS, 0)
        self._scanner, self._text = _Scanner(), _TextSize()
        self._frames: _Frames | None = None
        self._tail = b"\n"
        self._events = 0
        self._cached_input = 0  # OpenAI and Gemini count these as a part of the input.

    def read_headers(self, headers: Iterable[tuple[str, str]]) -> None:
        for name, value in headers:
            if (part := _HEADERS.get(name.lower())) and re.fullmatch("[0-9]{1,12}", value):
                self._highest[part] = int(value)

    def feed(self, piece: bytes, *, is_media: bool = False) -> None:
        if is_media:
            self._text.size = min(self._text.size + len(piece), _MEDIA_BYTES)
            return
        if not self._text.size and piece.startswith(b"\0"):
            self._frames = _Frames()
        for content in self._frames.payloads(piece) if self._frames else [piece]:
            for usage in self._scanner.usages(content):
                self._note(usage)
        self._text.feed(piece)
        text = self._tail + piece
        self._events += text.count(_EVENT)
        self._tail = text[1 - len(_EVENT) :]

    def used(self, *, succeeded: bool) -> Tokens:
        """A reply that states no usage is estimated, so that leaving it out saves nothing."""
        stated = self._highest
        if not any(stated.values()) and succeeded and self._estimates:
            written = self._events or self._text.size // BYTES_PER_TOKEN
            return Tokens(input=self._request_bytes // BYTES_PER_TOKEN, output=written)
        # A total beyond its parts holds a model's thinking. With no parts, it is an embedding's.
        parts = sum(stated.values()) - stated["total"]
        rest, cached = max(0, stated["total"] - parts), min(self._cached_input, stated["input"])
        return Tokens(
            input=stated["input"] - cached + (0 if parts else rest),
            output=stated["output"] + (rest if parts else 0),
            cache_read=stated["cache read"] + cached,
            cache_write=stated["cache write"],
        )

    def _note(self, content: bytes) -> None:
        try:
            usage = msgspec.json.decode(content, type=dict[str, Any])
        except (ValueError, RecursionError):
            return
        if isinstance(billed := usage.get("billed_units"), dict):
            usage = billed
        for part, names in _PARTS.items():
            for number in map(usage.get, names):
                self._highest[part] = max(self._highest[part], _count(number))
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        cached = details.get("cached_tokens") if isinstance(details, dict) else None
        counts = map(_count, (cached, usage.get("cachedContentTokenCount")))
        self._cached_input = max(self._cached_input, *counts)


def _count(number: object) -> int:
    return int(number) if isinstance(number, int | float) and 0 < number < _MAX_TOKENS else 0


class _TextSize:
    """Counts bytes, but no more than `_MEDIA_BYTES` of each run of base64."""

    def __init__(self) -> None:
        self.size = 0
        self._run = b""

    def feed(self, piece: bytes) -> None:
        shape, at = self._run + piece.translate(_BASE64), 0
        self.size += len(piece)
        while (start := shape.find(b"x" * _MEDIA_BYTES, at)) >= 0:
            end = shape.find(b" ", start)
            at = len(shape) if end < 0 else end
            self.size -= at - start - _MEDIA_BYTES
        self._run = shape[-_MEDIA_BYTES:].rpartition(b" ")[2]


class _Scanner:
    """Follows the nesting of JSON documents, and keeps only their usage objects.

    A reply can be too large to hold. Text between documents, as in an event stream, is skipped.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._open: list[tuple[bytes, bytes]] = []  # the outermost brackets, each with its key
        self._key = self._escape = b""
        self._in_string = False
        self._usage, self._usage_depth = b"", 0

    def usages(self, piece: bytes) -> Iterator[bytes]:
        text, self._escape = self._escape + piece, b""
        at = kept_from = 0
        while at < len(text):
            if self._in_string:
                at = self._skip_string(text, at)
                continue
            if (mark := _MARK.search(text, at)) is None:
                break
            at = mark.end()
            if mark[0] == b'"':
                self._in_string, self._key = self._depth > 0, b""
            elif mark[0] in b"{[":
                if self._enter(mark[0]) and not self._usage_depth:
                    self._usage, self._usage_depth, kept_from = b"", self._depth, mark.start()
            elif self._depth:
                if self._depth == self._usage_depth:
                    self._usage_depth = 0
                    yield self._usage + text[kept_from:at]
                self._depth -= 1
                del self._open[self._depth :]
        if self._usage_depth and len(self._usage) < _MAX_USAGE_BYTES:
            self._usage += text[kept_from : len(text) - len(self._escape)]

    def _enter(self, bracket: bytes) -> bool:
        """Enter a bracket, and return whether a usage object begins there."""
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            return False
        self._open.append((bracket, self._key))
        # Gemini streams an array of replies.
        nest = self._open[self._open[0][0] == b"[" :]
        return (
            all(each == b"{" for each, _ in nest) and tuple(k for _, k in nest[1:]) in _USAGE_PATHS
        )

    def _skip_string(self, text: bytes, start: int) -> int:
        content = _STRING.match(text, start)
        assert content is not None
        self._key = (self._key + content[0][:_MAX_KEY_BYTES])[:_MAX_KEY_BYTES]
        stop = text[content.end() : content.end() + 1]
        if stop == b"\\":
            self._escape = stop
        elif stop:
            self._in_string = False
        if stop == b"\n":  # it was not JSON
            self._depth, self._open, self._usage_depth = 0, [], 0
        return content.end() + 1


class _Frames:
    """Takes the payloads out of Amazon's binary event stream."""

    def __init__(self) -> None:
        self._held = bytearray()

    def payloads(self, piece: bytes) -> Iterator[bytes]:
        self._held += piece
        while len(self._held) >= _PRELUDE.size:
            length, headers = _PRELUDE.unpack_from(self._held)
            if len(self._held) < length:
                return
            payload = self._held[_PRELUDE.size + headers : max(0, length - _CHECKSUM_BYTES)]
            yield _unwrapped(bytes(payload))
            del self._held[: max(length, _PRELUDE.size)]


class _Chunk(msgspec.Struct):
    content: bytes = msgspec.field(name="bytes")


def _unwrapped(payload: bytes) -> bytes:
    """InvokeModelWithResponseStream sends each of the model's own events in base64."""
    try:
        return msgspec.json.decode(payload, type=_Chunk).content
    except (ValueError, RecursionError):
        return payload
