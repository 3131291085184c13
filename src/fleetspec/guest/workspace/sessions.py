"""What commands, watches and connections share: output that is read by offset, and input.

All of it is in the guest, so a reader goes on where it was after a sleep, a move or a restart of
the scheduler.
"""

import threading
import time
from collections import deque

from fleetspec.guest.workspace.errors import Refusal
from fleetspec.guest.workspace.frames import Message

KEPT_BYTES = 2**20
PIECE = 2**16
# While a reader is attached, output waits for it. This is how long after its last read.
PATIENCE_SECONDS = 600.0
POLL_SECONDS = 20.0
MOST_OPEN = 256  # of each kind
MOST_ENDED, MOST_ENDED_BYTES = 128, 8 * 2**20

_BATCH_BYTES = 2**18
_MOST_MARKS = 4096


class Session:
    """Subclasses put output with `append`, and end with `finish`."""

    kind = ""
    abandoned_after: float | None = None  # It is closed once it has been unread for this long.

    def __init__(self, session_id: str, *, attached: bool) -> None:
        self.id = session_id
        self.has_begun, self.is_background = True, not attached
        self.exit: Message | None = None
        self.patience = PATIENCE_SECONDS
        self.changed = threading.Condition()
        self._kept = bytearray()
        self._marks: deque[tuple[int, int, str]] = deque()  # each run's start, end and stream
        self._end = self._acknowledged = self._delivered = self._accepted = 0
        self._is_attached, self._read_at = attached, time.monotonic()
        self._input_lock = threading.Lock()

    @property
    def kept_bytes(self) -> int:
        return len(self._kept)

    @property
    def is_awaited(self) -> bool:
        return self._is_attached and time.monotonic() < self._read_at + self.patience

    @property
    def is_abandoned(self) -> bool:
        limit = self.abandoned_after
        return limit is not None and time.monotonic() > self._read_at + limit

    def describe(self) -> Message:
        return {"id": self.id}

    def append(self, stream: str, data: bytes) -> None:
        """The oldest output makes room, once it has been read or nobody is waiting for it."""
        with self.changed:
            while len(self._kept) >= KEPT_BYTES or len(self._marks) >= _MOST_MARKS:
                start, end, _ = self._marks[0]
                if end > self._acknowledged and self.is_awaited:
                    self.changed.wait(POLL_SECONDS)
                else:
                    del self._kept[: end - start]
                    self._marks.popleft()
            start, last = self._end, self._marks[-1] if self._marks else None
            if last and last[2] == stream and last[1] - last[0] < PIECE:
                start = self._marks.pop()[0]
            self._kept += data
            self._end += len(data)
            self._marks.append((start, self._end, stream))
            self.changed.notify_all()

    def finish(self, ending: Message) -> None:
        with self.changed:
            self.exit = self.exit or ending
            self.changed.notify_all()

    def detach(self) -> None:
        with self.changed:
            self._is_attached = False
            self.changed.notify_all()

    def close(self) -> None:
        self.detach()

    def read(self, cursor: str, lineage: str, *, wait: bool) -> tuple[Message, bytes]:
        """Return what follows a cursor, and take all before it as read."""
        with self.changed:
            offset, knows_start = self._offset(cursor, lineage), bool(cursor.partition(":")[0])
            self._acknowledged = max(self._acknowledged, offset)
            self._is_attached, self._read_at = True, time.monotonic()
            self.changed.notify_all()
            self.changed.wait_for(
                lambda: self._end > offset or self.exit or self.has_begun > knows_start,
                POLL_SECONDS if wait else 0,
            )
            first = self._end - len(self._kept)
            at = start = max(offset, first)
            runs = []
            for _, end, stream in self._marks:
                if at < end and at - start < _BATCH_BYTES:
                    runs.append([stream, end - at])
                    at = end
            self._delivered = max(self._delivered, at)
            self._is_attached = not (self.exit and at == self._end)
            batch = {
                "cursor": f"{lineage if self.has_begun else ''}:{at}",
                "dropped": start - offset,
                "runs": runs,
                "exit": self.exit if at == self._end else None,
                "pid": self.describe().get("pid"),
            }
            return batch, bytes(self._kept[start - first : at - first])

    def accept(self, data: bytes, offset: int | None, *, close: bool) -> None:
        """Take input. With `offset`, a repeat skips what was taken already."""
        with self._input_lock:
            new = data if offset is None else data[max(0, self._accepted - offset) :]
            if new:
                self.write(new)
                self._accepted += len(new)
            if close:
                self.close_input()

    def write(self, data: bytes) -> None:
        raise Refusal("conflict", f"a {self.kind} takes no input")

    def close_input(self) -> None:
        self.write(b"")

    def _offset(self, cursor: str, lineage: str) -> int:
        if cursor in (named := {"": 0, "end": self._end, "unread": self._delivered}):
            return named[cursor]
        seen, _, offset = cursor.partition(":")
        if not (self.has_begun and seen):
            return 0
        if seen != lineage:
            message = "the instance was restored since that output; read again from the start"
            raise Refusal("conflict", message)
        if not 0 <= int(offset) <= self._end:
            raise Refusal("invalid", "the cursor is not of this output")
        return int(offset)


class Sessions:
    def __init__(self) -> None:
        self._by_id: dict[str, Session] = {}  # oldest first
        self._lock = threading.Lock()

    def of_kind(self, kind: str) -> list[Session]:
        return [each for each in list(self._by_id.values()) if each.kind == kind]

    def add(self, session: Session) -> Session:
        """Return the earlier one if the id is taken, which makes a repeated request harmless."""
        with self._lock:
            if session.id not in self._by_id:
                self._make_room()
                if sum(not each.exit for each in self.of_kind(session.kind)) >= MOST_OPEN:
                    message = f"the instance has {MOST_OPEN} of this kind open: {session.kind}"
                    raise Refusal("limited", message)
            return self._by_id.setdefault(session.id, session)

    def find(self, kind: str, selector: str) -> Session:
        """A running process may also be named as `pid:PID` or `tag:TAG`."""
        field, _, value = selector.partition(":")
        if (session := self._by_id.get(selector)) and session.kind == kind:
            return session
        for each in self.of_kind(kind) if value else ():
            if not each.exit and str(each.describe().get(field)) == value:
                return each
        raise Refusal("not_found", f"the instance has no such {kind}")

    def forget(self, session: Session) -> None:
        self._by_id.pop(session.id, None)
        session.close()

    def _make_room(self) -> None:
        ended = kept = 0
        for each in reversed(list(self._by_id.values())):
            if each.exit and not each.is_awaited:
                ended, kept = ended + 1, kept + each.kept_bytes
                if ended > MOST_ENDED or kept > MOST_ENDED_BYTES:
                    self.forget(each)
            if each.is_abandoned:
                self.forget(each)
