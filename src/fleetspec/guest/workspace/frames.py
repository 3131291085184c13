"""The frames on a connection from the host: two lengths, a JSON message, and raw data."""

import json
import socket
import struct
from typing import Any

HEADER = struct.Struct("<IQ")
MOST_BYTES = 2**21  # of a frame from the host

Message = dict[str, Any]


class Line:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def receive(self) -> tuple[Message, bytes]:
        """Raise EOFError if the host has gone."""
        size, length = HEADER.unpack(self._read(HEADER.size))
        if size + length > MOST_BYTES:
            raise EOFError
        text = self._read(size).decode(errors="surrogateescape")
        return json.loads(text) if size else {}, self._read(length)

    def send(self, message: Message, data: bytes = b"", *, length: int | None = None) -> None:
        """With `length`, the caller then writes that much data to the socket itself.

        A name that is not UTF-8 keeps its bytes.
        """
        text = json.dumps(message, ensure_ascii=False).encode(errors="surrogateescape")
        header = HEADER.pack(len(text), len(data) if length is None else length)
        try:
            self.socket.sendall(header + text + data)
        except OSError:
            raise EOFError from None

    def _read(self, length: int) -> bytes:
        content = b""
        try:
            while len(content) < length:
                if not (piece := self.socket.recv(length - len(content), socket.MSG_WAITALL)):
                    raise EOFError
                content += piece
        except OSError:
            raise EOFError from None
        return content
