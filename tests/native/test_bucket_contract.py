"""The simulator's object store and a real MinIO keep the same contract."""

import asyncio
from types import SimpleNamespace

import pytest

from fleetspec.contract.host import BackupConfig
from fleetspec.scheduler.backup import bucket as module
from fleetspec.scheduler.system.errors import OperationError
from tests.sim import bucket as fake
from tests.support.buckets import minio, server  # noqa: F401 (fixtures)
from tests.support.stores import OPERATOR_PASSWORD, Minio


@pytest.fixture(params=["simulated", "real"])
def bucket(request, minio, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(module, "PAGE", 2)
    config = BackupConfig(url="s3://vault/under", endpoint=minio.url, region="us-east-1", every=1)
    host = SimpleNamespace(backup=config, fleet="shop", artifacts=SimpleNamespace(bucket="none"))
    release = SimpleNamespace(host=host, backup_keys=(Minio.ACCESS_KEY, OPERATOR_PASSWORD))
    made, store = module.Bucket(release, tmp_path), fake.Store(lambda: 1.0)

    async def send(method, *arguments):
        return getattr(store, method)(*arguments)

    if request.param == "simulated":
        made._store = fake.Client(send)
    return made


def test_one_of_several_conditional_writes_wins(bucket):
    async def scenario():
        await bucket.require_conditional_writes()
        for turn in range(2):
            found = await bucket.get("lease")
            rivals = (
                bucket.swap("lease", bytes([turn, n]), found and found.version) for n in range(4)
            )
            won = await asyncio.gather(*rivals)
            assert sorted(won) == [False, False, False, True]
            assert (await bucket.get("lease")).content == bytes([turn, won.index(True)])
        await bucket.delete("lease")
        assert await bucket.get("lease") is None

    asyncio.run(scenario())


def test_a_listing_is_ordered_resumes_and_shows_each_change(bucket):
    async def listed(directory, after=""):
        return [each async for page in bucket.pages(directory, after) for each in page]

    async def scenario():
        for name in ("a/3", "a/1", "ab/0", "a/2/deep"):
            await bucket.put(name, name.encode())
        before = await listed("a")
        assert [(each.name, each.size) for each in before] == [("1", 3), ("2/deep", 8), ("3", 3)]
        assert [each.name for each in await listed("a", "1")] == ["2/deep", "3"]
        assert [each.name for each in await listed("", "a/3")] == ["ab/0"]
        await bucket.put("a/1", b"other")
        same = [
            was.version == now.version for was, now in zip(before, await listed("a"), strict=True)
        ]
        assert (same, await listed("none")) == ([False, True, True], [])

    asyncio.run(scenario())


def test_a_file_comes_back_whole_and_a_missing_one_is_damage(bucket, tmp_path):
    async def scenario():
        (tmp_path / "sent").write_bytes(b"content" * 2**18)
        await bucket.upload("file", tmp_path / "sent")
        await bucket.download_all({"file": tmp_path / "back"})
        assert (tmp_path / "back").read_bytes() == (tmp_path / "sent").read_bytes()
        with pytest.raises(OperationError, match="is missing from the bucket"):
            await bucket.download("none", tmp_path / "none")

    asyncio.run(scenario())
