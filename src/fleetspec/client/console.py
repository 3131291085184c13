"""Serves the console on loopback, and answers its part of the API over SSH."""

import contextlib
import hmac
import http.server
import re
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import msgspec

from fleetspec.client.approver import Signer
from fleetspec.client.host import HostClient
from fleetspec.console import files
from fleetspec.contract import access, actions, control
from fleetspec.errors import FleetspecError
from fleetspec.policy import roles
from fleetspec.spec import Fleet, Host
from fleetspec.ssh.control import Control, actor
from fleetspec.ssh.errors import RefusedError

_CALL = re.compile(r"/v1/hosts/([\w.-]+)/(?:control/(\w+)|approvals)", re.ASCII)
_MOST_BYTES = 2**19
_CALL_SECONDS = 3600
_RETRY_SECONDS = 5


class _Line:
    """One host's SSH connection, which is made when it is first needed and after a failure."""

    def __init__(self, host: Host) -> None:
        self._host, self._lock = host, threading.Lock()
        self._client: HostClient | None = None
        self._idle: list[Control] = []
        self._failure: tuple[float, FleetspecError] | None = None

    def call(self, call: control.Call[Any, Any], request: Any) -> Any:
        client, channel = self._take()
        try:
            reply = channel.call(call, request, timeout=_CALL_SECONDS)
        except RefusedError:
            self._give_back(client, channel)
            raise
        except FleetspecError:
            self._drop(client)
            raise
        self._give_back(client, channel)
        return reply

    def _drop(self, client: HostClient) -> None:
        with self._lock, client:
            if client is self._client:
                self._client, self._idle = None, []

    def _take(self) -> tuple[HostClient, Control]:
        with self._lock:
            if self._failure and time.monotonic() < self._failure[0] + _RETRY_SECONDS:
                raise self._failure[1]
            try:
                self._client = self._client or HostClient(self._host)
            except FleetspecError as error:
                self._failure = (time.monotonic(), error)
                raise
            return self._client, self._idle.pop() if self._idle else self._client.channel()

    def _give_back(self, client: HostClient, channel: Control) -> None:
        with self._lock:
            if client is self._client:
                self._idle.append(channel)


class Server(http.server.ThreadingHTTPServer):
    """Other users of this machine can reach the port, so each call needs this run's token."""

    def __init__(self, fleet: Fleet, port: int) -> None:
        self.fleet, self.token = fleet, secrets.token_urlsafe(32)
        self.lines = {host.name: _Line(host) for host in fleet.living_hosts}
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}{files.PATH}#token={self.token}"

    def answer(self, method: str, path: str, body: bytes) -> object:
        if (method, path) == ("GET", access.OPERATOR_PATH):
            hosts = tuple(self.lines)
            return access.Identity(name=actor(), role="admin", hosts=hosts, signs=True)
        match = _CALL.fullmatch(path)
        if method != "POST" or not match or match[1] not in self.lines:
            raise LookupError
        if match[2]:
            call = roles.CALLS[match[2]]
            return self.lines[match[1]].call(call, msgspec.json.decode(body, type=call.request))
        statement = msgspec.json.decode(body, type=actions.Statement)
        signed = Signer(self.fleet, None).sign(match[1], statement)
        return self.lines[match[1]].call(control.APPROVER, signed)


@contextlib.contextmanager
def serving(fleet: Fleet, port: int = 0) -> Iterator[Server]:
    with Server(fleet, port) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Server
    timeout = 60

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        if page := files.find(path):
            self._send(200, page.content, page.headers)
        else:
            self.do_POST()

    def do_POST(self) -> None:
        given = self.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, f"Bearer {self.server.token}".encode()):
            return self._refuse(
                401, "unauthorized", "open the link that `fleetspec console` printed"
            )
        try:
            if not 0 <= (length := int(self.headers.get("Content-Length", 0))) <= _MOST_BYTES:
                raise ValueError(f"a body may have up to {_MOST_BYTES:,} bytes")
            reply = self.server.answer(self.command, self.path, self.rfile.read(length))
        except RefusedError as error:
            return self._json(409, control.Refusal(code=error.code, message=error.problem))
        except FleetspecError as error:
            return self._refuse(503, "unavailable", str(error))
        except LookupError:
            return self._refuse(404, "unknown", "there is no such route")
        except (ValueError, RecursionError) as error:
            return self._refuse(400, "invalid", str(error))
        return self._json(200, reply)

    def log_message(self, *_: Any) -> None:
        """The page asks every few seconds, and shows its own errors."""

    def _refuse(self, status: int, error: str, message: str) -> None:
        self._json(status, {"error": error, "message": message})

    def _json(self, status: int, reply: object) -> None:
        headers = {"Content-Type": "application/json", "Cache-Control": "no-store"}
        self._send(status, msgspec.json.encode(reply), headers)

    def _send(self, status: int, content: bytes, headers: dict[str, str]) -> None:
        with contextlib.suppress(ConnectionError):  # The page has moved on.
            self.send_response(status)
            for name, value in {**headers, "Content-Length": str(len(content))}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)
