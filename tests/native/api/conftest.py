import contextlib

import pytest

from tests.support import workspaces
from tests.support.live_fleet import LiveFleet
from tests.support.services import Service
from tests.support.shop import document


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda spec=None, **options: stack.enter_context(
            LiveFleet(spec or document(), **options)
        )


@pytest.fixture
def fleet(start):
    """Two hosts."""
    return start()


@pytest.fixture
def single(start):
    return start(document(hosts=("alpha",)))


@pytest.fixture
def service():
    with Service() as own:
        yield own


@pytest.fixture
def guest_of(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda fleet: stack.enter_context(workspaces.Guest(tmp_path, fleet))


@pytest.fixture
def guest(fleet, guest_of):
    """The real workspace of every instance."""
    return guest_of(fleet)
