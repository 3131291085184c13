"""Calls from a guest's supervisor to the gateway: one vsock connection for each attempt.

The guest sends an Attempt as a line of JSON, and then the body. The host sends frames, each after
its length: a Head, the pieces of the body, and an empty one. The guest ends with one byte.
A sleeping guest keeps its supervisor, so this only gains optional fields.
"""

import struct
from typing import Annotated

from msgspec import Meta

from fleetspec.contract.record import Record

MAX_BODY_BYTES = 8 * 2**20
MAX_LINE_BYTES = 2**18

LENGTH = struct.Struct("<I")
BROKEN = 2**32 - 1  # in place of a length: the rest of the reply is lost
RECEIVED, ABANDONED = b"k", b"x"


class Attempt(Record, frozen=True, kw_only=True):
    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}-[0-9]{1,18}-[0-9]{1,18}\Z")]
    generation: int
    began: float
    repeat: bool
    offset: Annotated[int, Meta(ge=0)] | None  # None until the guest has the Head
    method: str
    target: str
    headers: list[tuple[str, str]]
    length: Annotated[int, Meta(ge=0, le=MAX_BODY_BYTES)]

    @property
    def origin(self) -> str:
        """The instance in which it began. A fork inherits its parent's open calls."""
        return self.id.partition("-")[0]


class Head(Record, frozen=True, kw_only=True):
    status: int
    headers: tuple[tuple[str, str], ...] = ()
