"""An erasure of given-up backups outlasts a bucket that fails to serve one record."""

import asyncio
from types import SimpleNamespace

import pytest

from fleetspec.scheduler.backup.erasures import Erasures
from fleetspec.scheduler.system.errors import OperationError

ROW = SimpleNamespace(
    id="0123456789abcdef",
    tenant="sales",
    agent="clerk",
    key="ann",
    former_agents=(),
    forked_from=None,
    tenure=0,
    created=100.0,
)


class Bucket:
    """Lists one record of another instance. Reading it fails while `failure` is set."""

    identity = "bucket"

    def __init__(self, failure):
        self.failure, self.reads = failure, 0

    async def list(self, prefix):
        return {"other"} if prefix == "records" else set()

    async def get(self, name):
        if name == "records/other":
            self.reads += 1
            if self.failure:
                raise OperationError(self.failure, "it cannot be read")

    async def delete(self, name):
        pass


@pytest.fixture
def erasures(tmp_path):
    host = SimpleNamespace(
        storage=SimpleNamespace(root=tmp_path),
        database=SimpleNamespace(lacking=iter, instance=lambda _: None),
        registry=SimpleNamespace(keyrings={}),
        reload_lock=asyncio.Lock(),
    )
    return Erasures(host)


def test_the_search_is_repeated_after_an_outage_and_then_ends(erasures):
    bucket = Bucket("unavailable")
    erasures.add(ROW, bucket)
    with pytest.raises(OperationError, match="cannot be read"):
        asyncio.run(erasures.finish(bucket))
    bucket.failure = None
    for _ in range(2):
        asyncio.run(erasures.finish(bucket))
    assert bucket.reads == 2


def test_a_damaged_record_stops_no_round(erasures):
    bucket = Bucket("damaged")
    erasures.add(ROW, bucket)
    for _ in range(2):
        asyncio.run(erasures.finish(bucket))
    assert bucket.reads == 1
