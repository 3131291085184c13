"""Each of these tests has a fleet of its own, on hosts that were reset for it."""

import pytest

from tests.support import shared_lab


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (lab := item.funcargs.get("lab")):
        shared_lab.attach_logs(report, lab)
    return report


@pytest.fixture(scope="package")
def two_hosts():
    with shared_lab.running(2) as lab:
        yield lab


@pytest.fixture
def lab(two_hosts):
    return two_hosts.only("lab-1", "lab-2", reset=True)
