"""Log records go to the journal with fields, so that `journalctl FLEETSPEC_TENANT=x` finds them."""

import logging
import os
import socket
import struct
from collections.abc import Callable

from fleetspec.scheduler.system.errors import harmless

_JOURNAL = "/run/systemd/journal/socket"
_LONGEST_MESSAGE = 4000
_LONGEST_TRACE = 16_000
_FIELDS = "journal_fields"


def fields(**values: object) -> dict[str, object]:
    """Return a log call's `extra`, in which `tenant="x"` becomes FLEETSPEC_TENANT=x."""
    return {_FIELDS: values}


def begin() -> "JournalHandler":
    handler = JournalHandler(_JOURNAL if "JOURNAL_STREAM" in os.environ else None)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    if os.environ.get("FLEETSPEC_DEBUG"):
        logging.getLogger("fleetspec").setLevel(logging.DEBUG)
    return handler


class JournalHandler(logging.Handler):
    """Speaks the journal's native protocol, and falls back on standard error."""

    def __init__(self, address: str | None) -> None:
        super().__init__()
        self.conceal: Callable[[str], str] = str  # It takes users' keys out of a message.
        self._address = address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(1)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            priority = {"DEBUG": 7, "INFO": 6, "WARNING": 4}.get(record.levelname, 3)
            # A user's key may hold a newline, and must not pass for a line of ours.
            message = harmless(self.conceal(record.getMessage()), _LONGEST_MESSAGE)
            if record.exc_info:
                trace = logging.Formatter().formatException(record.exc_info)[-_LONGEST_TRACE:]
                lines = self.conceal(trace).split("\n")
                message += "".join(f"\n  {harmless(line)}" for line in lines)
            entry = {"MESSAGE": message, "PRIORITY": priority, "SYSLOG_IDENTIFIER": "fleetspec"}
            for name, value in getattr(record, _FIELDS, {}).items():
                if value not in ("", None):
                    entry[f"FLEETSPEC_{name.upper()}"] = value
            if not self._send(entry):
                os.write(2, f"<{priority}>{message}\n".encode())
        except Exception:
            self.handleError(record)

    def _send(self, entry: dict[str, object]) -> bool:
        if self._address is None:
            return False
        datagram = b""
        for name, value in entry.items():
            content = str(value).encode(errors="replace")
            datagram += b"%s\n%s%s\n" % (name.encode(), struct.pack("<Q", len(content)), content)
        try:
            self._socket.sendto(datagram, self._address)
        except OSError:
            return False
        return True
