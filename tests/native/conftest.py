import contextlib

import pytest

from fleetspec.contract import layout
from tests.native.hosts import Site
from tests.support import gateway


@pytest.fixture
def gate(tmp_path):
    with gateway.running(tmp_path) as site:
        yield site


@pytest.fixture
def sites(tmp_path, monkeypatch):
    """Makes a fleet of two hosts, with everything on alpha."""
    monkeypatch.setattr(layout, "APPLY_LOCK", str(tmp_path / "apply.lock"))
    with contextlib.ExitStack() as stack:

        def site(*args, secrets=(), **sections):
            made = Site(tmp_path, *args, **sections)
            made.secrets.update(secrets)
            return stack.enter_context(contextlib.closing(made.begin()))

        yield site
