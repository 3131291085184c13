"""The JSON-lines protocol between the daemon and its worker. Both run the same release."""

from typing import Any, Literal

import msgspec

from fleetspec.contract.control import RefusalCode
from fleetspec.contract.record import Record
from fleetspec.scheduler.stores.records import Store

MAX_LINE_BYTES = 16 << 20

_Upkeep = Literal["grant", "marks", "erase", "fingerprints", "vectors", "diff"]
_CaptureStep = Literal["connect", "fix", "copy"]
_RestoreStep = Literal["stage", "switch", "discard"]
Operation = Literal[_Upkeep, _CaptureStep, _RestoreStep, "cancel"]


class Request(Record, frozen=True, kw_only=True):
    id: int
    operation: Operation
    seconds: float = 0
    stores: tuple[Store, ...] = ()
    arguments: dict[str, Any] = msgspec.field(default_factory=dict)
    parent_id: int = 0  # an earlier request: the `connect` of a capture, or the one to cancel


class Failure(Record, frozen=True, kw_only=True):
    code: RefusalCode
    store: str
    message: str


class Reply(Record, frozen=True, kw_only=True):
    id: int
    result: Any = None
    failure: Failure | None = None
