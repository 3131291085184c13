"""Fixtures for a real MinIO, and the `backup` section that names it."""

import pytest

from tests.support.stores import Minio


@pytest.fixture(scope="module")
def server():
    with Minio() as minio:
        yield minio


@pytest.fixture
def minio(server):
    yield server
    if server.process.poll() is not None:
        server.start()
    for name in server.objects():
        server.client.delete(name)


def section(minio):
    keys = {"access_key": {"env": "ID"}, "secret_key": {"env": "KEY"}}
    return {"url": "s3://vault/some/where", "endpoint": minio.url, **keys}
