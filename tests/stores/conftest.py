import asyncio
import os

import pytest

from fleetspec.scheduler.stores.client import Stores
from tests.stores.harness import Blocking
from tests.support.stores import Postgres, Redis


@pytest.fixture(scope="session")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="session")
def shared_client(run):
    client = Stores()
    yield client
    run(client.close())


@pytest.fixture
def client(run, shared_client, tmp_path):
    return Blocking(run, shared_client, tmp_path)


@pytest.fixture(scope="session")
def postgres():
    """FLEETSPEC_TEST_POSTGRES names the bin directory of another version."""
    with Postgres(os.environ.get("FLEETSPEC_TEST_POSTGRES")) as server:
        yield server


@pytest.fixture(scope="session", params=["redis", "valkey"])
def redis(request):
    with Redis(request.param, os.environ.get(f"FLEETSPEC_TEST_{request.param.upper()}")) as server:
        yield server
