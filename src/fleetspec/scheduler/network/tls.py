"""Reads the unencrypted parts of a TLS stream (RFC 8446). Nothing is decrypted or changed."""

import re
from collections.abc import Iterator

HANDSHAKE, APPLICATION_DATA = 22, 23
MAX_HELLO_BYTES = 2**15

_HEADER_BYTES = 5
_RECORD_TYPES = range(20, 25)
_HANDSHAKE_START = bytes([HANDSHAKE, 3])
_CLIENT_HELLO = b"\x01"
_VERSION_AND_RANDOM_BYTES = 34
_SERVER_NAME = bytes(2)
_HOST_NAME = re.compile(rb"[A-Za-z0-9_.-]{1,254}")


class Records:
    """Finds the record headers in one direction of a stream, however it is cut into pieces."""

    def __init__(self) -> None:
        self._header = b""
        self._body_left = 0

    def feed(self, data: memoryview) -> Iterator[tuple[int, int]]:
        """Yields the type and length of each record. Raises ValueError if the stream is not TLS."""
        while len(data) > self._body_left:
            end = self._body_left + _HEADER_BYTES - len(self._header)
            self._header += data[self._body_left : end]
            data, self._body_left = data[end:], 0
            if self._header[0] not in _RECORD_TYPES or self._header[1:2] not in (b"", b"\x03"):
                raise ValueError("the stream is not TLS")
            if len(self._header) == _HEADER_BYTES:
                header, self._header = self._header, b""
                self._body_left = int.from_bytes(header[3:])
                yield header[0], self._body_left
        self._body_left -= len(data)


def server_name(stream: bytes) -> str | None:
    """The name in the ClientHello that begins a stream, or None while the hello is incomplete.

    Raises ValueError, with the reason as a sentence about the client, if there is no such name.
    """
    message, at = bytearray(), 0
    while len(message) < 4 + int.from_bytes(message[1:4]):
        header = stream[at : at + _HEADER_BYTES]
        if not _HANDSHAKE_START.startswith(header[:2]) or message[:1] not in (b"", _CLIENT_HELLO):
            raise ValueError("it did not begin with a TLS hello")
        start, at = at + _HEADER_BYTES, at + _HEADER_BYTES + int.from_bytes(header[3:])
        if at > MAX_HELLO_BYTES:
            raise ValueError(f"its TLS hello is longer than {MAX_HELLO_BYTES} bytes")
        if at > len(stream):
            return None
        message += stream[start:at]
    if message[:1] != _CLIENT_HELLO:
        raise ValueError("it did not begin with a TLS hello")
    return _name_in(_vector(bytes(message[1:]), 3)[0])


def _name_in(hello: bytes) -> str:
    rest = hello[_VERSION_AND_RANDOM_BYTES:]
    for length_bytes in (1, 2, 1):  # The session id, cipher suites and compression methods.
        _, rest = _vector(rest, length_bytes)
    extensions, found = _vector(rest, 2)[0] if rest else b"", []
    while extensions:
        kind, (content, extensions) = extensions[:2], _vector(extensions[2:], 2)
        if kind == _SERVER_NAME:
            found.append(content)
    if not found:
        raise ValueError("its TLS hello names no server")
    # With more than one name, the server might read another than the one that is checked here.
    entries, after_list = _vector(found[0], 2)
    name, after_name = _vector(entries[1:], 2)
    if len(found) > 1 or after_list or after_name or entries[0] or not _HOST_NAME.fullmatch(name):
        raise ValueError("its TLS hello does not hold exactly one host name")
    return name.decode().lower().removesuffix(".")


def _vector(data: bytes, length_bytes: int) -> tuple[bytes, bytes]:
    """The content of a field that starts with its length, and what follows the field."""
    end = length_bytes + int.from_bytes(data[:length_bytes])
    if end > len(data):
        raise ValueError("its TLS hello is malformed")
    return data[length_bytes:end], data[end:]
