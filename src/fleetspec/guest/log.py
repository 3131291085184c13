"""Buffers the agent's latest output until the host collects it."""

import re
import threading
import time

LIMIT = 2**18

# contract/guest.py describes this mark, which gives the time of the lines that follow it.
_MARK = re.compile(rb"\x1e[0-9.]+ ")


class Log:
    def __init__(self) -> None:
        self._text = bytearray()
        self._ends_a_line = True
        self._dropped = 0
        self._lock = threading.Lock()

    def add(self, text: bytes) -> None:
        if not text:
            return
        mark = b"\x1e%.3f " % time.time()
        with self._lock:
            # A mark inside a line could split a character.
            if self._ends_a_line:
                self._text += mark + text
            else:
                rest, newline, later = text.partition(b"\n")
                self._text += rest + newline + (later and mark + later)
            self._ends_a_line = text.endswith(b"\n")
            if (excess := len(self._text) - LIMIT) > 0:
                excess = self._text.find(b"\n", excess, excess + 4096) + 1 or excess
                self._dropped += len(_MARK.sub(b"", self._text[:excess]))
                del self._text[:excess]

    def note(self, text: str) -> None:
        self.add(b"\n" * (not self._ends_a_line) + f"fleetspec: {text}\n".encode())

    def tail(self) -> str:
        return _MARK.sub(b"", self._text[-2000:])[-600:].decode(errors="replace").strip()

    def take(self) -> str:
        with self._lock:
            text = self._text.decode(errors="replace")
            if self._dropped:
                text = f"fleetspec: {self._dropped} bytes of output were dropped\n{text}"
            self._text.clear()
            self._dropped = 0
        return text
