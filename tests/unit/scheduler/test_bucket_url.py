"""Where in a bucket a fleet's objects are."""

import sys
from types import SimpleNamespace

import pytest

from fleetspec.contract.host import fingerprint
from fleetspec.scheduler.backup.bucket import Bucket


@pytest.mark.parametrize(
    ("url", "folder", "same_as"),
    [
        ("s3://acme/fleet/", "fleet/", "s3://acme/fleet"),
        ("s3://acme/fleet", "fleet/", "s3://acme/fleet"),
        ("s3://acme/", "", "s3://acme/"),
        ("s3://acme", "", "s3://acme"),
    ],
)
def test_a_trailing_slash_moves_nothing(tmp_path, monkeypatch, url, folder, same_as):
    monkeypatch.setattr("sys.path", list(sys.path))
    backup = SimpleNamespace(
        url=url, endpoint="http://127.0.0.1:1", region="here", instance_role=False
    )
    host = SimpleNamespace(backup=backup, fleet="shop", artifacts=SimpleNamespace(bucket="0" * 64))
    bucket = Bucket(SimpleNamespace(host=host, backup_keys=("id", "secret")), tmp_path)
    assert bucket._store.prefix == folder + fingerprint("shop")
    assert bucket.identity == fingerprint((same_as, backup.endpoint))
