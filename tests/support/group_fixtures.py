"""Fixtures for hosts whose agent has real stores of every type."""

import contextlib

import pytest

from fleetspec.client import RefusedError
from tests.native.grouped import Clerk, Site
from tests.support.stores import Postgres, Redis
from tests.support.tools import Crm

ONE, TWO = "sales/clerk/1", "sales/clerk/2"


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def redis():
    with Redis() as server:
        yield server


@pytest.fixture
def sites(tmp_path, postgres, redis):
    with contextlib.ExitStack() as stack:
        crm = stack.enter_context(Crm().running())
        yield lambda *hosts: stack.enter_context(
            contextlib.closing(Site(tmp_path, postgres, redis, crm, hosts))
        )


@pytest.fixture
def site(sites):
    return sites("alpha")


@pytest.fixture
def clerk(site):
    return Clerk(site, ONE).with_a_past()


def refused(match):
    return pytest.raises(RefusedError, match=match)
