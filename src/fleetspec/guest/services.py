"""Accepts the agent's HTTP calls on loopback, and forwards them to the gateway over vsock.

Each call gets an id that is unique across restores and forks, and is resent after a reset.
contract/wire.py describes the protocol.
"""

import contextlib
import itertools
import json
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, BinaryIO

PORT = 7411
VSOCK_PORT = 1025
MAX_BODY_BYTES = 8 * 2**20
MAX_HEAD_BYTES = 2**15

_LENGTH = struct.Struct("<I")
_BROKEN = 2**32 - 1
_RECEIVED, _ABANDONED = b"k", b"x"


class _BadRequest(Exception):
    """The request is refused. The arguments are the HTTP status and the message for the client."""


class _Disconnected(Exception):
    """The client has disconnected, or its connection must be closed."""


def dial_host() -> socket.socket:
    line = socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM)
    try:
        line.connect((socket.VMADDR_CID_HOST, VSOCK_PORT))
    except OSError:
        line.close()
        raise
    return line


class Door:
    def __init__(
        self,
        identity: Callable[[], tuple[str, int]],
        on_count: Callable[[int], None],
        dial: Callable[[], socket.socket] = dial_host,
        port: int = PORT,
    ) -> None:
        """`identity` returns the instance id and generation. `on_count` gets the open calls."""
        self._identity, self._on_count, self._dial = identity, on_count, dial
        self._numbers = itertools.count(1)
        self._open = 0
        self._count_lock = threading.Lock()
        self.listener = socket.create_server(("127.0.0.1", port), backlog=128)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while self.listener.fileno() >= 0:
            try:
                client, _ = self.listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                time.sleep(0.1)

    def _serve(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError, _Disconnected), client, client.makefile("rb") as source:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                request = _read_request(source, client)
                if not self._identity()[1]:
                    raise _BadRequest(
                        503, "a template has no services; call them once it has started"
                    )
            except _BadRequest as error:
                return _refuse(client, source, *error.args)
            self._count(1)
            try:
                return self._forward(request)
            finally:
                self._count(-1)

    def _count(self, change: int) -> None:
        with self._count_lock:
            self._open += change
            self._on_count(self._open)

    def _forward(self, request: "_Request") -> None:
        instance, generation = self._identity()
        call = {"id": f"{instance}-{generation}-{next(self._numbers)}", "began": time.time()}
        call |= request.head
        delay = 0.0
        for attempt in itertools.count():
            call |= {"generation": self._identity()[1], "offset": request.relayed_bytes}
            call["repeat"] = attempt > 0
            with contextlib.suppress(OSError, EOFError, ValueError), self._dial() as line:
                line.sendall(json.dumps(call).encode() + b"\n" + request.body)
                try:
                    request.relay(line)
                except _Disconnected:
                    with contextlib.suppress(OSError):
                        line.sendall(_ABANDONED)
                    raise
                with contextlib.suppress(OSError):
                    line.sendall(_RECEIVED)
                return
            delay = min(0.5, delay * 2 + 0.01)
            time.sleep(delay)


class _Request:
    def __init__(self, client: socket.socket, head: dict[str, Any], body: bytes) -> None:
        self.head, self.body = head, body
        self.relayed_bytes: int | None = (
            None  # reply body bytes relayed; None until the head is sent
        )
        self._client = client
        self._chunked = head.pop("version") != "HTTP/1.0"

    def relay(self, line: socket.socket) -> None:
        head = json.loads(self._frame(line))
        if self.relayed_bytes is None:
            self._send_head(head["status"], head["headers"])
        while piece := self._frame(line):
            self._send(b"%x\r\n%s\r\n" % (len(piece), piece) if self._chunked else piece)
            self.relayed_bytes = (self.relayed_bytes or 0) + len(piece)
        if self._chunked:
            self._send(b"0\r\n\r\n")

    def _send_head(self, status: int, headers: list[list[str]]) -> None:
        if self.head["method"] == "HEAD" or status in (204, 304):
            self._chunked = False
        framing = [["Transfer-Encoding", "chunked"]] * self._chunked
        self._send(_head(status, [*headers, *framing]))
        self.relayed_bytes = 0

    def _frame(self, line: socket.socket) -> bytes:
        (length,) = _LENGTH.unpack(self._read(line, _LENGTH.size))
        if length == _BROKEN:
            # Reset the connection, since an HTTP/1.0 client takes a close as the end of the body.
            self._client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise _Disconnected
        return self._read(line, length)

    def _read(self, line: socket.socket, length: int) -> bytes:
        poll, content = select.poll(), b""
        poll.register(line, select.POLLIN)
        poll.register(self._client, select.POLLRDHUP)
        while len(content) < length:
            if any(ready == self._client.fileno() for ready, _ in poll.poll()):
                raise _Disconnected
            if not (piece := line.recv(length - len(content))):
                raise EOFError
            content += piece
        return content

    def _send(self, content: bytes) -> None:
        try:
            self._client.sendall(content)
        except OSError:
            raise _Disconnected from None


def _read_request(source: BinaryIO, client: socket.socket) -> _Request:
    lines, left = [], MAX_HEAD_BYTES
    while (line := source.readline(left)).strip():
        lines.append(line.decode("latin-1").rstrip("\r\n"))
        if (left := left - len(line)) <= 0:
            raise _BadRequest(431, f"the headers are over {MAX_HEAD_BYTES} bytes")
    if not line:
        raise _Disconnected
    try:
        method, target, version = lines[0].split(" ")
        headers = [(name, value.strip()) for name, value in (f.split(":", 1) for f in lines[1:])]
        named = {name.lower(): value.lower() for name, value in headers}
        if named.get("expect") == "100-continue":
            client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        if "transfer-encoding" in named:
            body = _read_chunks(source)
        else:
            body = _read_body(source, int(named.get("content-length", 0)), MAX_BODY_BYTES)
    except (ValueError, IndexError):
        raise _BadRequest(400, "the request is not valid HTTP") from None
    head = {"method": method, "target": target, "version": version, "headers": headers}
    return _Request(client, {**head, "length": len(body)}, body)


def _read_chunks(source: BinaryIO) -> bytes:
    body = bytearray()
    while length := int(source.readline(256).partition(b";")[0], 16):
        body += _read_body(source, length, MAX_BODY_BYTES - len(body))
        source.readline(2)
    while source.readline(MAX_HEAD_BYTES).strip():
        pass
    return bytes(body)


def _read_body(source: BinaryIO, length: int, limit: int) -> bytes:
    if not 0 <= length <= limit:
        raise _BadRequest(413, f"a call's body may be up to {MAX_BODY_BYTES >> 20} MiB")
    if len(body := source.read(length)) < length:
        raise _Disconnected
    return body


def _head(status: int, headers: list[list[str]]) -> bytes:
    """Build a reply's head. Keep-alive is off, since idle connections hold threads in snapshots."""
    lines = [f"HTTP/1.1 {status} -", *map(": ".join, headers), "Connection: close", "", ""]
    return "\r\n".join(lines).encode(errors="replace")


def _refuse(client: socket.socket, source: BinaryIO, status: int, message: str) -> None:
    body = json.dumps({"error": {"type": "invalid", "message": f"fleetspec: {message}"}}).encode()
    headers = [["Content-Type", "application/json"], ["Content-Length", str(len(body))]]
    client.sendall(_head(status, [*headers, ["Fleetspec-Refused", "invalid"]]) + body)
    # Drain the request. Closing with unread data would reset the client before it reads the reply.
    client.shutdown(socket.SHUT_WR)
    client.settimeout(5)
    while source.read(2**16):
        pass
