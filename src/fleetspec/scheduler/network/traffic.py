"""Measures a VM's egress traffic for the idle policy. Times are from the monotonic clock."""

from dataclasses import dataclass

from fleetspec.policy import idle
from fleetspec.policy.egress import TLS_PORT
from fleetspec.scheduler.network import tls

# Bytes on one connection with no longer pause between them form one burst.
_BURST_GAP_SECONDS = 1.0
# A smaller burst can be a pool's keep-alive probe and its answer.
_TRANSFER_BYTES = 256
# On port 443, a shorter TLS record is taken for an HTTP/2 or WebSocket control frame.
_CONTROL_RECORD_BYTES = 80
_TICKET_SECONDS = 2.0


@dataclass
class Traffic:
    """When a VM last used its egress, on any connection, open or closed."""

    transferred_at: float = idle.NEVER
    touched_at: float = idle.NEVER


class Flow:
    """The traffic of one connection. It awaits a reply if the guest was the last to speak."""

    def __init__(self, traffic: Traffic, port: int, now: float) -> None:
        self.awaits_reply = True  # The guest's SYN is unanswered.
        self.used_at = now
        self._traffic = traffic
        self._burst_bytes = 0
        self._tls: _TlsTurns | None = _TlsTurns(_CONTROL_RECORD_BYTES if port == TLS_PORT else 0)

    def resume(self, used_at: float, *, awaits_reply: bool) -> None:
        """Continues from an earlier scheduler, at an unknown place in the stream."""
        self.used_at, self.awaits_reply, self._tls = used_at, awaits_reply, None

    def passed(self, data: memoryview, now: float, *, from_guest: bool) -> None:
        """Empty `data` is the end of that side's stream."""
        if not data:
            self.awaits_reply &= from_guest
            return
        if now - self.used_at > _BURST_GAP_SECONDS:
            self._burst_bytes = 0
        self._burst_bytes += len(data)
        self.used_at = self._traffic.touched_at = now
        if self._burst_bytes >= _TRANSFER_BYTES:
            self._traffic.transferred_at = now
        try:
            if self._tls and not self._tls.has_message(data, now, from_guest=from_guest):
                return
        except ValueError:
            self._tls = None
        self.awaits_reply = from_guest


class _TlsTurns:
    """Tells requests and replies from the records that TLS and HTTP/2 send by themselves.

    A TLS 1.3 server sends session tickets after the handshake, so they usually arrive after the
    first request. They are encrypted, but they come first, at once, and have one length.
    """

    def __init__(self, control_bytes: int) -> None:
        self._control_bytes = control_bytes
        self._guest, self._server = tls.Records(), tls.Records()
        self._guest_encrypts = self._server_encrypts = False
        self._tickets_until = idle.NEVER
        self._ticket_bytes: int | None = None

    def has_message(self, data: memoryview, now: float, *, from_guest: bool) -> bool:
        records = self._guest if from_guest else self._server
        judge = self._is_request if from_guest else self._is_reply
        verdicts = [
            judge(length, now) if kind == tls.APPLICATION_DATA else kind == tls.HANDSHAKE
            for kind, length in records.feed(data)
        ]
        return any(verdicts)

    def _is_request(self, length: int, now: float) -> bool:
        # Only in TLS 1.3 does the server encrypt first. This record then ends the handshake.
        ends_handshake = self._server_encrypts and not self._guest_encrypts
        self._guest_encrypts = True
        if ends_handshake:
            self._tickets_until = now + _TICKET_SECONDS
        return not ends_handshake and length >= self._control_bytes

    def _is_reply(self, length: int, now: float) -> bool:
        self._server_encrypts = True
        if length < self._control_bytes:
            return False
        if now < self._tickets_until and self._ticket_bytes in (None, length):
            self._ticket_bytes = length
            return False
        self._tickets_until = idle.NEVER
        return True
