"""How many tokens a call to a model used, read from its reply as that passes."""

import re

BYTES_PER_TOKEN = 4

# A quote inside a JSON string is escaped, so the model's own words never match.
_USAGE = re.compile(
    rb'(?<!\\)"(total_tokens|totalTokenCount|(?:prompt|completion|input|output)_tokens'
    rb'|cache_(?:creation|read)_input_tokens)"\s{0,8}:\s{0,8}([0-9]{1,12})'
)
_OVERLAP = 80
_TOTALS = (b"total_tokens", b"totalTokenCount")


class Meter:
    """Knows the usage fields of OpenAI's, Anthropic's and Gemini's APIs."""

    def __init__(self, request_bytes: int) -> None:
        self._request_bytes = request_bytes
        self._highest: dict[bytes, int] = {}
        self._tail = b""
        self._bytes = self._events = 0

    def feed(self, piece: bytes) -> None:
        text = self._tail + piece
        for name, number in _USAGE.findall(text):
            self._highest[name] = max(self._highest.get(name, 0), int(number))
        self._events += text.count(b"data:") - self._tail.count(b"data:")
        self._bytes += len(piece)
        self._tail = text[-_OVERLAP:]

    def total(self, *, succeeded: bool) -> int:
        """A reply that states no usage is estimated, so that leaving it out saves nothing."""
        parts = sum(number for name, number in self._highest.items() if name not in _TOTALS)
        stated = max(parts, *(self._highest.get(name, 0) for name in _TOTALS))
        if stated or not succeeded:
            return stated
        written = self._events or self._bytes // BYTES_PER_TOKEN
        return self._request_bytes // BYTES_PER_TOKEN + written
