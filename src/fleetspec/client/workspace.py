"""Makes an operator's requests of an instance's workspace, through SSH or the ingress."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import msgspec

from fleetspec.client.schedulers import Pipe
from fleetspec.contract import workspace
from fleetspec.contract.workspace import HEADER, PIECE_BYTES, Batch, Done, Entry, Kind
from fleetspec.errors import FleetspecError
from fleetspec.ssh.errors import HostError, RefusedError, printable

_MOST_FAILURES = 6
_Result = TypeVar("_Result")


class GuestError(FleetspecError):
    """The instance refused a request, or its answer was not valid."""

    def __init__(self, name: str, code: str, problem: str) -> None:
        self.code, self.problem = code, printable(problem[:1000].encode(errors="replace"))
        super().__init__(f"{name}: {self.problem}")


class Workspace:
    """Use it from one thread, and `another` from each other."""

    def __init__(self, pipe: Pipe, name: str, user: str = "") -> None:
        self._pipe, self.name, self._user = pipe, name, user

    def another(self) -> Self:
        return type(self)(self._pipe.channel(), self.name, self._user)

    def call(self, op: str, reply: type[_Result], /, **fields: Any) -> _Result:
        return self._ask(op, reply, False, b"", fields)[0]

    def read(self, kind: Kind, session: str, cursor: str, *, passive: bool) -> tuple[Batch, bytes]:
        """Wait a while for output. A passive read neither wakes the instance nor keeps it awake."""
        fields = {"kind": kind, "id": session, "cursor": cursor, "wait": True}
        return _insist(lambda: self._ask("read", Batch, passive, b"", fields))

    def follow(self, kind: Kind, session: str, *, passive: bool) -> Iterator[tuple[Batch, bytes]]:
        cursor = ""
        while True:
            batch, data = self.read(kind, session, cursor, passive=passive)
            if batch.dropped:
                problem = f"{batch.dropped} bytes of output were dropped, as they went unread"
                raise GuestError(self.name, "limited", problem)
            yield batch, data
            if batch.exit:
                return
            cursor = batch.cursor

    def feed(self, kind: Kind, session: str, pieces: Iterable[bytes]) -> None:
        """Send input until it ends, or until nothing reads it."""
        offset = 0
        try:
            for piece in itertools.chain(pieces, [b""]):
                fields = {"kind": kind, "id": session, "offset": offset, "close": not piece}
                _insist(lambda: self._ask("input", Done, False, piece, fields))  # noqa: B023
                offset += len(piece)
        except GuestError as error:
            if error.code not in ("conflict", "not_found"):
                raise

    def forget(self, kind: Kind, session: str) -> None:
        """End a session if that can be done at once. The guest ends a forgotten one in time."""
        with contextlib.suppress(FleetspecError):
            self.call("forget", Done, kind=kind, id=session)

    def download(self, path: str) -> tuple[Entry, int, Iterator[bytes]]:
        """Return the file, its length and its pieces, which raise unless they are all there."""
        answer = self._send([self._frame("get", {"path": path})], passive=False)
        entry, length = answer.receive(Entry)
        return entry, length, answer.last_pieces(length)

    def upload(self, path: str, mode: int, pieces: Iterable[bytes]) -> None:
        frames = itertools.chain(
            [self._frame("put", {"path": path, "mode": mode, "attributes": {}})],
            (HEADER.pack(0, len(piece)) + piece for piece in pieces),
            [self._frame("", {"end": True})],
        )
        answer = self._send(frames, passive=False)
        answer.receive(Done)
        b"".join(answer.last_pieces(answer.receive(Entry)[1]))

    def _ask(
        self, op: str, reply: type[_Result], passive: bool, data: bytes, fields: dict[str, Any]
    ) -> tuple[_Result, bytes]:
        answer = self._send([self._frame(op, fields, data)], passive=passive)
        result, length = answer.receive(reply)
        if length > workspace.MAX_MESSAGE_BYTES:
            raise answer.malformed()
        return result, b"".join(answer.last_pieces(length))

    def _send(self, frames: Iterable[bytes], *, passive: bool) -> "_Answer":
        body = frames[0] if isinstance(frames, list) else iter(frames)
        while (reply := self._pipe.to_workspace(self.name, body, passive=passive)).status == 204:
            b"".join(reply.chunks())  # The instance still sleeps.
        return _Answer(self.name, reply.chunks())

    def _frame(self, op: str, fields: dict[str, Any], data: bytes = b"") -> bytes:
        """A name that is not UTF-8 keeps its bytes."""
        message = {"op": op, "users": [self._user], **fields}
        text = json.dumps(message, ensure_ascii=False).encode(errors="surrogateescape")
        return HEADER.pack(len(text), len(data)) + text + data


class _Answer:
    def __init__(self, name: str, chunks: Iterator[bytes]) -> None:
        self._name, self._chunks, self._unread = name, chunks, b""

    def receive(self, kind: type[_Result]) -> tuple[_Result, int]:
        size, length = HEADER.unpack(b"".join(self._pieces(HEADER.size)))
        if size > workspace.MAX_MESSAGE_BYTES:
            raise self.malformed()
        text = b"".join(self._pieces(size)).decode(errors="surrogateescape")
        try:
            answer = msgspec.convert(json.loads(text), workspace.Answer)
            if answer.error:
                raise GuestError(self._name, answer.error.code, answer.error.message)
            return msgspec.convert(answer.result, kind), length
        except (ValueError, RecursionError):
            raise self.malformed() from None

    def last_pieces(self, length: int) -> Iterator[bytes]:
        yield from self._pieces(length)
        if self._unread or next(self._chunks, b""):
            raise self.malformed()

    def malformed(self) -> GuestError:
        return GuestError(self._name, "invalid", "its answer is malformed; do not trust this guest")

    def _pieces(self, length: int) -> Iterator[bytes]:
        while length:
            if not (data := self._unread or next(self._chunks, b"")):
                raise HostError(self._name, "it slept or stopped during its answer; try again")
            piece, self._unread = data[:length], data[length:]
            length -= len(piece)
            yield piece


def pieces_of(descriptor: int) -> Iterator[bytes]:
    return iter(lambda: os.read(descriptor, PIECE_BYTES), b"")


def _insist(request: Callable[[], _Result]) -> _Result:
    """Repeat a request that a sleep or a restart of the scheduler has cut."""
    for failures in range(_MOST_FAILURES):
        try:
            return request()
        except HostError as error:
            if isinstance(error, RefusedError) and error.code != "unavailable":
                raise
            time.sleep(0.1 * 2**failures)
    return request()
