"""Messages and sockets between two processes, over a Unix stream socket."""

import array
import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

_HEADER = struct.Struct("<IB")  # a message's length, and the number of its sockets
_READ_BYTES = 2**16
_MOST_SOCKETS = 8
_BATCH_SECONDS = 0.02
_MOST_REPORT_BYTES = 2**22


class Link:
    def __init__(
        self,
        connected: socket.socket,
        kind: Any,
        receive: Callable[[Any, list[socket.socket]], None],
        most_bytes: int,
    ) -> None:
        """`receive` gets each message of `kind`, and owns the sockets that came with it."""
        connected.setblocking(False)
        self._socket, self._receive, self._most_bytes = connected, receive, most_bytes
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._read_bytes = bytearray()
        self._read_sockets: deque[socket.socket] = deque()
        self._unsent: deque[tuple[bytearray, list[socket.socket]]] = deque()
        self._batch: asyncio.TimerHandle | None = None
        self._is_blocked = False
        self._loop.add_reader(connected, self._read)

    def send(self, message: object, *sockets: socket.socket) -> None:
        """The caller keeps its sockets. Nothing is sent once the link has ended."""
        self._queue(message, [each.dup() for each in sockets])
        self._flush()

    def report(self, message: object) -> None:
        """Send a message with others, a little later, or drop it if the reader is far behind."""
        if not (self._unsent and len(self._unsent[-1][0]) > _MOST_REPORT_BYTES):
            self._queue(message, [])
            self._batch = self._batch or self._loop.call_later(_BATCH_SECONDS, self._flush)

    def close(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()
        for each in (*self._read_sockets, *(s for _, own in self._unsent for s in own)):
            each.close()
        self._unsent.clear()

    def _queue(self, message: object, sockets: list[socket.socket]) -> None:
        content = msgspec.msgpack.encode(message)
        if sockets or not self._unsent:
            self._unsent.append((bytearray(), sockets))
        self._unsent[-1][0].extend(_HEADER.pack(len(content), len(sockets)) + content)

    def _flush(self) -> None:
        if self._batch:
            self._batch.cancel()
            self._batch = None
        try:
            while self._unsent:
                content, sockets = self._unsent[0]
                descriptors = [each.fileno() for each in sockets]
                if sockets:
                    del content[: socket.send_fds(self._socket, [content], descriptors)]
                else:
                    del content[: self._socket.send(content)]
                while sockets:
                    sockets.pop().close()
                if not content:
                    self._unsent.popleft()
        except BlockingIOError:
            self._is_blocked = True
            self._loop.add_writer(self._socket, self._flush)
        except OSError:
            self.close()
        else:
            if self._is_blocked:
                self._is_blocked = False
                self._loop.remove_writer(self._socket)

    def _read(self) -> None:
        try:
            space = socket.CMSG_SPACE(4 * _MOST_SOCKETS)
            data, extras, flags, _ = self._socket.recvmsg(
                _READ_BYTES, space, socket.MSG_CMSG_CLOEXEC
            )
            for _, _, numbers in extras:
                self._read_sockets += (socket.socket(fileno=n) for n in array.array("i", numbers))
            if not data or flags & socket.MSG_CTRUNC:
                raise ConnectionError
            self._read_bytes += data
            messages = self._take_messages()
        except BlockingIOError:
            return
        except (OSError, ValueError, IndexError):
            self.close()
            return
        for message, sockets in messages:
            try:
                self._receive(message, sockets)
            except Exception:
                self.close()  # The two sides may disagree now, so they start again.
                raise

    def _take_messages(self) -> list[tuple[object, list[socket.socket]]]:
        buffer, messages = self._read_bytes, []
        while len(buffer) >= _HEADER.size:
            length, count = _HEADER.unpack_from(buffer)
            if length > self._most_bytes:
                raise ValueError("the message is too long")
            if len(buffer) < (end := _HEADER.size + length):
                break
            message = self._decode(buffer[_HEADER.size : end])
            messages.append((message, [self._read_sockets.popleft() for _ in range(count)]))
            del buffer[:end]
        return messages
