import os

import pytest

from tests.support import command, wheel
from tests.support.lab import REUSE, Lab


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    """One vm host, bare at first. Its commands come from the wheel, not from the checkout."""
    reused = os.environ.get(REUSE)
    program = command.PROGRAM if reused else wheel.install(tmp_path_factory.mktemp("wheel"))
    with Lab.running(tmp_path_factory.mktemp("lab"), kind="vm", program=program) as running:
        yield running
