"""An instance's write log: its settings, its places, and the guest's requests to it.

Entries are numbered from 1, and a restore takes a number too, so no number is used twice.
"""

from typing import Annotated, Literal

import msgspec

from fleetspec.contract.record import Record

# An agent with a write log has this variable, so adding one restarts it on a guest that has it.
VARIABLE = "FLEETSPEC_WRITE_LOG"
# The id of the message in which a guest sends a Request. It repeats that until it has the Reply.
MESSAGE = "log"
MAX_ENTRY_BYTES = 2**18
MAX_BATCH_BYTES = 2**20

Index = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


class LogPolicy(Record, frozen=True, kw_only=True):
    durable: Literal["host", "bucket"]
    max: int


class Mark(Record, frozen=True, kw_only=True):
    """A snapshot's place in the log."""

    index: int = 0  # The agent had been given, or had appended, all entries up to this one.
    last: int = 0  # the log's end at that time, which is later if a replay was owed


class Jump(Record, frozen=True, kw_only=True):
    """A restore, after which the history goes on from the entry `to`."""

    index: int
    to: int
    at: float


class Request(Record, frozen=True, kw_only=True):
    """Append entries, or without any, read the next of those that are to be replayed."""

    id: Annotated[str, msgspec.Meta(max_length=32)]
    after: Index | None  # the last entry that the agent's process has; None if that is new
    entries: tuple[str, ...] = ()  # each in JSON


class Entry(Record, frozen=True, kw_only=True):
    index: int
    time: float
    entry: str


class Reply(Record, frozen=True, kw_only=True):
    id: str
    index: int = 0  # The next request's `after`. After an append, it is the last entry's.
    entries: tuple[Entry, ...] = ()
    error: str | None = None
