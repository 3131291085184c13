"""HTTP to a host's scheduler, through socat on an SSH channel."""

import contextlib
import functools
import http.client
import io
import logging
import socket
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import msgspec

from fleetspec.contract import control, layout, workspace
from fleetspec.ssh import errors
from fleetspec.ssh.connection import CHUNK, Command, Connection
from fleetspec.ssh.route import local_user

log = logging.getLogger(__name__)

NOT_PROVISIONED = 69
RELAY = (
    f"[ -e {layout.CURRENT} ] || exit {NOT_PROVISIONED}; "
    f"exec socat -b 65536 -t 0.1 - UNIX-CONNECT:{layout.CONTROL_SOCKET}"
)
JOURNAL = f"`journalctl -u {layout.SCHEDULER_UNIT}`"


@functools.cache
def actor() -> str:
    """Return the operator's name, for locks and the audit log."""
    return f"{local_user()}@{socket.gethostname()}"


class _Socket(io.RawIOBase):
    """Adapts a command's streams to the socket methods that http.client uses."""

    def __init__(self, command: Command) -> None:
        self._command = command

    def sendall(self, data: bytes) -> None:
        # An early refusal may still be waiting to be read.
        self._command.write(bytes(data))

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Socket(self._command), CHUNK)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._command.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Response:
    """Read `chunks()` or `read()` before the next request."""

    def __init__(
        self, host: str, command: Command, raw: http.client.HTTPResponse, timeout: float
    ) -> None:
        self.status, self.reason = raw.status, raw.reason
        self.headers = raw.headers  # case-insensitive
        self._host = host
        self._command = command
        self._raw = raw
        self._timeout = timeout
        self.keep_alive = False

    def chunks(self) -> Iterator[bytes]:
        """Yield the body as it arrives. The timeout applies to each chunk."""
        with contextlib.suppress(http.client.HTTPException):
            while data := self._raw.read1(CHUNK):
                yield data
                self._command.allow(self._timeout)
            if not self._raw.length:
                self.keep_alive = not self._raw.will_close
                return
        raise errors.HostError(self._host, "the answer broke off before its end; ask again")

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def refusal(self) -> errors.RefusedError:
        body = self.read()
        try:
            refusal = msgspec.json.decode(body, type=control.Refusal)
        except msgspec.DecodeError:
            said = f"the scheduler answered {self.status} {self.reason}; see {JOURNAL}"
            return errors.RefusedError(self._host, "failed", said)
        return errors.RefusedError(self._host, refusal.code, refusal.message, refusal.owner)


class Control:
    """Calls the scheduler, one request at a time. Calls share a channel, so sudo runs once."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._host = connection.host.name
        self._relay: Command | None = None
        self._last: Response | None = None

    def close(self) -> None:
        if self._relay:
            self._relay.close()
        self._relay = self._last = None

    def call(
        self,
        call: control.Call[control.Request, control.Reply],
        request: control.Request | None = None,
        *,
        timeout: float = 120,
    ) -> control.Reply:
        log.info("%s: asking the scheduler: %s", self._host, call.name)
        body = msgspec.json.encode(call.request() if request is None else request)
        headers = {"Content-Type": "application/json"}
        response = self.send("POST", call.path, headers, body, timeout)
        if response.status >= 400:
            raise response.refusal()
        try:
            return msgspec.json.decode(response.read(), type=call.reply)
        except msgspec.DecodeError as error:
            raise errors.HostError(
                self._host,
                f"cannot read the scheduler's answer to {call.name} ({error}); "
                "run `fleetspec apply` to bring the host to this version",
            ) from None

    def channel(self) -> "Control":
        """Return a client for another thread, which shares this one's connection."""
        return Control(self._connection)

    def to_workspace(
        self, instance: str, frames: bytes | Iterator[bytes], *, passive: bool
    ) -> Response:
        path = workspace.pipe_target(instance, passive=passive)
        if (response := self.send("POST", path, {}, frames, workspace.MAX_TIMEOUT)).status >= 400:
            raise response.refusal()
        return response

    def send(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | Iterator[bytes] | None,
        timeout: float,
    ) -> Response:
        relay = self._open(timeout)
        http_link = http.client.HTTPConnection("localhost")
        http_link.sock = _Socket(relay)
        named = {**headers, control.ACTOR_HEADER: quote(actor(), safe="@")}
        http_link.request(method, path, body, named)
        try:
            raw = http_link.getresponse()
        except (http.client.HTTPException, OSError):
            raise self._no_answer_error(relay) from None
        self._last = Response(self._host, relay, raw, timeout)
        return self._last

    def _open(self, timeout: float) -> Command:
        if self._relay and not self._relay.ended and self._last and self._last.keep_alive:
            self._relay.allow(timeout)
        else:
            self.close()
            self._relay = self._connection.start(["sh", "-c", RELAY], timeout)
        self._last = None
        return self._relay

    def _no_answer_error(self, relay: Command) -> errors.HostError:
        result = relay.finish()
        if result.status == NOT_PROVISIONED:
            return errors.NotProvisionedError(
                self._host, "this host is not provisioned; run `fleetspec apply` first"
            )
        problem = f"hung up before it answered, so the outcome is unknown; see {JOURNAL}"
        if result.status:
            problem = f"is not running; see {JOURNAL}, or run `fleetspec apply` to fix it"
        return errors.SchedulerDownError(self._host, f"the scheduler {problem}")
