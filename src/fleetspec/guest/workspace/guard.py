"""Asks the host's gateway before a command or a change of files, and reports the outcome.

The SDK's gate would do, but its imports take seconds in a small VM.
"""

import contextlib
import json
import socket
from collections.abc import Iterator

from fleetspec.guest.workspace.context import Context
from fleetspec.guest.workspace.errors import Refusal
from fleetspec.guest.workspace.frames import Message

GATEWAY = ("127.0.0.1", 7411)


class Guard:
    def __init__(self, context: Context) -> None:
        self._is_needed = context.is_guarded
        self._action: str | None = None
        self._line: socket.socket | None = None
        self._is_cancelled = False

    def begin(self, operation: str, arguments: Message) -> None:
        """Wait for the tier's checkpoint and approval, or raise."""
        if self._is_needed:
            body = {"kind": "workspace", "tool": operation, "arguments": arguments}
            answer = self._ask("begin", body)
            if not answer["run"]:
                raise Refusal("denied", "the host has a record that this was done already")
            self._action = answer.get("id")
        if self._is_cancelled:
            self.end("it was cancelled before it ran")
            raise Refusal("denied", "it was cancelled before it ran")

    def cancel(self) -> None:
        """Hang up on a `begin`, which makes the host withdraw the action."""
        self._is_cancelled = True
        if self._line and not self._action:
            with contextlib.suppress(OSError):
                self._line.shutdown(socket.SHUT_RDWR)

    def end(self, result: object) -> None:
        """Wait for the tier's review. If that rolls the VM back, `begin` raises instead."""
        if action := self._action:
            with contextlib.suppress(Refusal):  # The host then closes the action by itself.
                self._ask("end", {"id": action, "result": result})
            self._action = None

    @contextlib.contextmanager
    def changing(self, operation: str, paths: list[str]) -> Iterator[None]:
        self.begin(operation, {"paths": paths})
        outcome = "it failed"
        try:
            yield
            outcome = "done"
        finally:
            self.end(outcome)

    def _ask(self, route: str, body: Message) -> Message:
        content = json.dumps(body).encode()
        head = f"POST /-/{route} HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n"
        try:
            with socket.socket() as self._line:
                self._line.connect(GATEWAY)
                if self._is_cancelled and not self._action:
                    raise ConnectionAbortedError
                self._line.sendall(head.encode() + content)
                with self._line.makefile("rb") as reply:
                    answer: Message = json.loads(reply.read().partition(b"\r\n\r\n")[2])
        except (OSError, ValueError):
            cause = "it was cancelled" if self._is_cancelled else "the gateway did not answer"
            raise Refusal("denied", f"{cause} before it ran") from None
        if error := answer.get("error"):
            code = "limited" if error["type"] == "limited" else "denied"
            raise Refusal(code, error["message"].removeprefix("fleetspec: "))
        return answer
