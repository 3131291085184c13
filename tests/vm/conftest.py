"""Each of these tests runs on one host. Under `-n 2 --dist loadgroup`, each worker has its own.

A test takes its instances from `agents`, which erases them afterwards, and undoes whatever else it
changes. One that cannot undo a change calls `site.discard()`.
"""

import contextlib
import os
from pathlib import Path

import pytest

from tests.support import lab_host, lab_ingress, shared_lab
from tests.support.lab import Lab
from tests.vm import parts

HERE = Path(__file__).parent
# These files run on the second host, so that both hosts take about as long.
SECOND_HOST = {
    f"test_{name}.py"
    for name in (
        "actions",
        "changes",
        "chroma",
        "container_image",
        "encrypted_storage",
        "faults",
        "groups",
        "hooks",
        "isolation",
        "obvious_spec",
        "tutorial",
    )
}
SHARED_LAB = pytest.StashKey()
GROUP = pytest.StashKey()


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*parts): the modules of tests/vm/parts that it uses")


def group_of(item):
    return "second" if item.path.name in SECOND_HOST else "first"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == HERE:
            item.add_marker(pytest.mark.xdist_group(group_of(item)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    item.config.stash[GROUP] = group_of(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (lab := item.funcargs.get("lab")):
        shared_lab.attach_logs(report, lab)
    return report


def pytest_configure_node(node):
    config = node.config
    if SHARED_LAB not in config.stash:
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        config.stash[SHARED_LAB] = stack.enter_context(
            shared_lab.running(config.option.numprocesses)
        )
    shared = config.stash[SHARED_LAB]
    host = shared.hosts[int(node.gateway.id.removeprefix("gw"))]
    node.workerinput["lab"] = (str(shared.origin), str(shared.program), host)


class Site(contextlib.ExitStack):
    """One host of the lab, with a fleet of the named parts. Its stack holds their servers."""

    def __init__(self, shared, host, names):
        super().__init__()
        self._shared, self._host, self._names = shared, host, names
        self._lab = self._failure = None
        self.first_apply = ""

    def provisioned(self):
        if self._failure:
            raise self._failure  # Each test file would spend minutes on the same failure.
        if self._lab is None:
            try:
                self._lab = self._provision()
            except Exception as error:
                self._failure = error
                raise
        return self._lab

    def discard(self):
        """Have the next test file start on a host that was reset and provisioned again."""
        self._lab = None

    def bare(self):
        """Reset the host, for a test that applies a fleet of its own."""
        self.discard()
        self.close()
        return self._shared.only(self._host, reset=True)

    def _provision(self):
        self.close()
        applying = not os.environ.get("FLEETSPEC_TEST_NO_APPLY")
        lab = self._shared.only(self._host, reset=applying)
        parts.declare_all(lab, self, self._names)
        if applying:
            self.first_apply = lab.run("apply", "--yes", timeout=1800).stdout
        return lab


@pytest.fixture(scope="package")
def site(request):
    items = [item for item in request.session.items if item.path.parent == HERE]
    with contextlib.ExitStack() as stack:
        if hasattr(request.config, "workerinput"):
            items = [item for item in items if group_of(item) == request.config.stash[GROUP]]
            directory, program, host = request.config.workerinput["lab"]
            shared = Lab(directory, program)
        else:
            shared = stack.enter_context(shared_lab.running(1))
            host = shared.hosts[0]
        marks = [mark for item in items for mark in item.iter_markers("needs")]
        yield stack.enter_context(Site(shared, host, {name for m in marks for name in m.args}))


@pytest.fixture(scope="module")
def lab(site):
    return site.provisioned()


@pytest.fixture(scope="module")
def host(lab):
    host = lab_host.Host(lab)
    yield host
    host.disconnect()


@pytest.fixture(scope="module")
def faulty(host):
    with host.faulty_scheduler():
        yield


@pytest.fixture(scope="module")
def app(lab):
    with lab_ingress.connected(lab) as app:
        yield app


@pytest.fixture
def agents(host):
    """Hand out agents by name. They have no instance or history yet, and are erased afterwards."""
    used, began = [], float(host.sh("echo $EPOCHREALTIME"))

    def agent(name):
        used.append(lab_host.Agent(host, name, since=began))
        return used[-1]

    yield agent
    with contextlib.ExitStack() as erasures:
        for each in used:
            erasures.callback(each.erase)


@pytest.fixture
def subject(agents):
    return agents("demo/subject")
