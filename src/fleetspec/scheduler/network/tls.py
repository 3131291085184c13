"""Reads the unencrypted parts of a TLS stream (RFC 8446). Nothing is decrypted or changed."""

from collections.abc import Iterator

HANDSHAKE, APPLICATION_DATA = 22, 23

_HEADER_BYTES = 5
_RECORD_TYPES = range(20, 25)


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
