"""The supervisor's side of the write log. contract/write_log.py describes its requests.

The host has one request at a time. Its reply takes effect only while the agent is thawed, so the
index that a freeze reports is exactly the one in the snapshot.
"""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from fleetspec.guest import filesystem
from fleetspec.guest.channel import Message

MAX_ENTRY_BYTES = 2**18
MAX_BATCH_BYTES = 2**20

_REPEAT_SECONDS = 2
_LONGEST_LINE = 2 * MAX_ENTRY_BYTES
_INTERRUPTED = "a restore or a crash interrupted it; the entry is replayed if it was kept"


class _Append:
    def __init__(self, entry: str, epoch: int) -> None:
        self.entry, self.epoch = entry, epoch
        self.answer: Message | None = None


class WriteLog:
    def __init__(self, directory: Path, send: Callable[[Message], None]) -> None:
        self._send, self._replay_file = send, directory / "replay"
        self._index: int | None = None  # the last entry that the agent's process has, if known
        self._epoch = 0  # It rises when the appends under way are given up.
        self._is_frozen = False
        self._reply: Message = {}
        self._waiting: list[_Append] = []
        self._changed = threading.Condition()
        self._turn = threading.Lock()
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(str(directory / "log"))
        os.chmod(directory / "log", 0o666)
        self.listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return self._turn.locked()

    def receive(self, reply: Message) -> Message:
        with self._changed:
            self._reply = reply
            self._changed.notify_all()
        return {}

    def freeze(self) -> int | None:
        with self._changed:
            self._is_frozen = True
            return self._index

    def thaw(self) -> None:
        with self._changed:
            self._is_frozen = False
            self._changed.notify_all()

    def interrupt(self, *, is_new_process: bool) -> None:
        """Fail the appends under way, after a restore or the end of the agent's process."""
        with self._changed:
            self._epoch += 1
            self._index = None if is_new_process else self._index
            self._changed.notify_all()

    def replay(self, apply: Callable[[], str | None]) -> str | None:
        """Have `apply` take each page of the entries that are owed. Return the first failure."""
        epoch = self._epoch
        while True:
            with self._turn, self._changed:
                reply = self._ask([], epoch)
                if reply["error"]:
                    return f"the write log was not replayed: {reply['error']}"
                if not reply["entries"]:
                    self._index = reply["index"]
                    return None
            line = '{{"index": {index}, "time": {time}, "entry": {entry}}}\n'
            filesystem.replace(self._replay_file, "".join(map(line.format_map, reply["entries"])))
            failure = apply()
            self._replay_file.unlink()
            if failure:
                return failure
            with self._changed:
                self._index = reply["index"] if epoch == self._epoch else self._index

    def _accept(self) -> None:
        while self.listener.fileno() >= 0:
            try:
                connection, _ = self.listener.accept()
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            except (OSError, RuntimeError):
                time.sleep(0.1)  # Descriptors or threads have run out.

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as lines:
            while line := lines.readline(_LONGEST_LINE):
                connection.sendall(json.dumps(self._answer(line)).encode() + b"\n")
                if not line.endswith(b"\n"):
                    return

    def _answer(self, line: bytes) -> Message:
        too_large = {"error": f"an entry has at most {MAX_ENTRY_BYTES} bytes, as JSON in ASCII"}
        if len(line) >= _LONGEST_LINE:
            return too_large
        try:
            entry = json.dumps(json.loads(line)["entry"], allow_nan=False, separators=(",", ":"))
        except (ValueError, KeyError, TypeError, RecursionError):
            return {"error": 'send one line of JSON, such as {"entry": "text"}'}
        if len(entry) > MAX_ENTRY_BYTES:
            return too_large
        self._waiting.append(own := _Append(entry, self._epoch))
        while own.answer is None:
            with self._turn, self._changed:
                if own.answer is None:
                    self._append_waiting()
        return own.answer

    def _append_waiting(self) -> None:
        batch, size, epoch = list[_Append](), 0, self._waiting[0].epoch
        for each in list(self._waiting):
            size += len(each.entry) + 3
            if size > MAX_BATCH_BYTES or each.epoch != epoch:
                break
            batch.append(self._waiting.pop(0))
        reply = self._ask([each.entry for each in batch], epoch)
        if not reply["error"]:
            self._index = reply["index"]
        for index, each in enumerate(batch, reply["index"] - len(batch) + 1):
            each.answer = {"error": reply["error"]} if reply["error"] else {"index": index}

    def _ask(self, entries: list[str], epoch: int) -> Message:
        """Repeat a request until it has a reply, since a snapshot or a restart may lose either."""
        request = {"id": os.urandom(8).hex(), "after": self._index, "entries": entries}
        while epoch == self._epoch:
            if not self._is_frozen:
                if self._reply.get("id") == request["id"]:
                    reply, self._reply = self._reply, {}
                    return reply
                self._send(request)
            self._changed.wait(_REPEAT_SECONDS)
        return {"error": _INTERRUPTED, "index": 0}
