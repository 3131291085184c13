import pytest

from tests.support import gateway


@pytest.fixture
def gate(tmp_path):
    with gateway.running(tmp_path) as site:
        yield site
