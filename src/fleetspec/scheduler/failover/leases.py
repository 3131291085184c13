"""The bucket's objects for failover: a lease for each host, and one list of claims.

Hosts and units appear there only as digests of their names.
"""

from typing import TypeVar

import msgspec

from fleetspec.contract.record import Record
from fleetspec.scheduler.backup import records
from fleetspec.scheduler.backup.bucket import Bucket
from fleetspec.scheduler.system.errors import OperationError

FORMAT = 1
LEASES = "leases"
CLAIMS = "claims"


class HostLease(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    nonce: str  # so that each renewal is another version
    after: float  # how long its witnesses must wait
    witnesses: frozenset[str]
    units: frozenset[str]
    followed: int  # the serial of the last claim that `units` reflects
    is_lost: bool = False


class Claim(Record, frozen=True, kw_only=True):
    serial: int
    source: str
    owner: str


class Claims(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    serial: int = 0
    nonce: str = ""
    by_unit: dict[str, Claim] = msgspec.field(default_factory=dict)  # the latest of each

    def since(self, serial: int) -> list[tuple[str, Claim]]:
        later = (entry for entry in self.by_unit.items() if entry[1].serial > serial)
        return sorted(later, key=lambda entry: (entry[1].serial, entry[0]))


_Stored = TypeVar("_Stored", HostLease, Claims)


def lease_of(host: str) -> str:
    return records.of_host(LEASES, host)


async def read(bucket: Bucket, name: str, kind: type[_Stored]) -> tuple[_Stored | None, str | None]:
    """Return an object and its version."""
    if (stored := await bucket.get(name)) is None:
        return None, None
    try:
        found = msgspec.msgpack.decode(stored.content, type=kind)
    except ValueError:
        raise OperationError("damaged", f"{name} in the bucket is damaged; put it back") from None
    records.require_known_format(found.format, FORMAT)
    return found, stored.version


async def read_claims(bucket: Bucket) -> tuple[Claims, str | None]:
    claims, version = await read(bucket, CLAIMS, Claims)
    return claims or Claims(), version


async def swap(bucket: Bucket, name: str, new: HostLease | Claims, version: str | None) -> bool:
    return await bucket.swap(name, msgspec.msgpack.encode(new, order="deterministic"), version)
