from types import SimpleNamespace

import pytest

from fleetspec.engine import runner
from tests.support.fake_ssh import FakeConnection


@pytest.fixture
def connector():
    """A connector whose lock is held, on a fake connection."""
    host = SimpleNamespace(name="one")
    made = runner.start([host])["one"]
    made.connection, made.host.connected = FakeConnection(host), True
    made.lock = SimpleNamespace(fenced=lambda argv: argv)
    return made
