"""The supervisor's connection to the scheduler, which carries JSON lines over vsock.

A snapshot resets the connection, and Firecracker can lose the first one that the host opens
after a load. So the guest dials, and the host repeats any call that it has no answer to.
"""

import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

PORT = 1024
REMEMBERED_ANSWERS = 16
# This asks the host to call `release`.
_ATTENTION = b'{"id": "attention", "generation": 0}\n'

Message = dict[str, Any]


class Channel:
    def __init__(
        self,
        carry_out: Callable[[Message], Any],
        is_slow: Callable[[Message], bool],
        needs_attention: Callable[[], bool] = bool,
    ) -> None:
        self._carry_out = carry_out
        self._is_slow = is_slow
        self._needs_attention = needs_attention
        self._answers: dict[str, bytes] = {}
        self._in_progress: set[str] = set()
        self._lock = threading.Lock()
        self._connection: socket.socket | None = None

    def serve_forever(self) -> None:
        delay = 0.0
        while True:
            try:
                with socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM) as connection:
                    connection.connect((socket.VMADDR_CID_HOST, PORT))
                    delay = 0.0
                    self._serve(connection)
            except (OSError, ValueError):
                time.sleep(delay)
                delay = min(0.5, delay * 2 + 0.002)

    def announce(self) -> None:
        if self._needs_attention():
            with self._lock:
                self._send(_ATTENTION)

    def tell(self, kind: str, generation: int, message: Message) -> None:
        """Send a message that answers no call. It may be lost."""
        line = json.dumps({"id": kind, "generation": generation, "result": message})
        with self._lock:
            self._send(line.encode() + b"\n")

    def _serve(self, connection: socket.socket) -> None:
        self._connection = connection
        self.announce()
        unfinished = b""
        while received := connection.recv(16384):
            *lines, unfinished = (unfinished + received).split(b"\n")
            for line in lines:
                self._dispatch(json.loads(line))

    def _dispatch(self, call: Message) -> None:
        with self._lock:
            if call["id"] in self._answers:
                self._send(self._answers[call["id"]])
                return
            if call["id"] in self._in_progress:
                return
            self._in_progress.add(call["id"])
        if self._is_slow(call):
            threading.Thread(target=self._answer, args=(call,), daemon=True).start()
        else:
            self._answer(call)

    def _answer(self, call: Message) -> None:
        answer = {"id": call["id"], "generation": call["generation"]}
        try:
            answer["result"] = self._carry_out(call)
        except Exception as error:
            answer["error"] = str(error) or type(error).__name__
        line = json.dumps(answer).encode() + b"\n"
        with self._lock:
            self._in_progress.discard(call["id"])
            self._answers[call["id"]] = line
            if len(self._answers) > REMEMBERED_ANSWERS:
                del self._answers[next(iter(self._answers))]
            self._send(line)

    def _send(self, line: bytes) -> None:
        # If an answer is lost, the host repeats its call on the next connection.
        with contextlib.suppress(OSError):
            if self._connection is not None:
                self._connection.sendall(line)
