"""One vm lab serves all these tests. Under `-n 2 --dist loadgroup`, each worker has a host."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from tests.support import command, wheel
from tests.support.lab import REUSE, Lab
from tests.vm import application, harness

# Two halves of about equal length. The last of each changes its host for good: a reboot empties
# its caches, and after a new Firecracker release every template would be baked again.
LAST = ["test_power_cut.py", "test_reboot.py", "test_changes.py"]
# It reads the first apply's audit trail, which other tests delete.
FIRST = "test_main_job.py"
SECOND_HALF = [
    f"test_{name}.py"
    for name in (
        "hooks",
        "interruptions",
        "faults",
        "reboot",
        "changes",
        "ingress",
        "tenants",
        "container_image",
        "obvious_spec",
    )
]
SHARED_LAB = pytest.StashKey()
HALF = pytest.StashKey()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    ranks = {FIRST: -1} | {name: rank for rank, name in enumerate(LAST, 1)}
    items.sort(key=lambda item: ranks.get(item.path.name, 0))
    for item in items:
        if item.path.parent == harness.HERE:
            item.add_marker(pytest.mark.xdist_group(half_of(item)))


def half_of(item):
    return "second" if item.path.name in SECOND_HALF else "first"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    item.config.stash[HALF] = half_of(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """The lab is gone by the time anyone reads a failure, so its evidence goes in the report."""
    report = yield
    if report.failed and (lab := item.funcargs.get("lab")):
        line = "journalctl -u fleetspec-scheduler -n 40 -o short-precise; dmesg | tail -n 15"
        with contextlib.suppress(Exception):
            report.sections.append(("the host", lab.ssh(lab.hosts[0], line).stdout))
    return report


@contextlib.contextmanager
def bare_lab(hosts):
    """Its commands come from the wheel, not from the checkout."""
    with tempfile.TemporaryDirectory(prefix="fleetspec-test-") as work:
        program = command.PROGRAM if os.environ.get(REUSE) else wheel.install(Path(work))
        with Lab.running(Path(work, "lab"), kind="vm", hosts=hosts, program=program) as running:
            yield running


def pytest_configure_node(node):
    config = node.config
    if SHARED_LAB not in config.stash:
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        config.stash[SHARED_LAB] = stack.enter_context(bare_lab(config.option.numprocesses))
    shared = config.stash[SHARED_LAB]
    host = shared.hosts[int(node.gateway.id.removeprefix("gw")) % len(shared.hosts)]
    node.workerinput["lab"] = (str(shared.directory), str(shared.program), host)


@pytest.fixture(scope="package")
def lab(request, tmp_path_factory):
    """One vm host, provisioned from bare."""
    with contextlib.ExitStack() as stack:
        items = request.session.items
        if hasattr(request.config, "workerinput"):
            items = [item for item in items if half_of(item) == request.config.stash[HALF]]
            directory, program, host = request.config.workerinput["lab"]
            ours = Lab(directory, program).only(host, tmp_path_factory.mktemp("fleet"))
        else:
            ours = stack.enter_context(bare_lab(1))
        harness.declare(ours, stack, {item.path.name for item in items})
        if not os.environ.get("FLEETSPEC_TEST_NO_APPLY"):
            ours.run("apply", "--yes")
        yield ours


@pytest.fixture(scope="package")
def host(lab):
    host = harness.Host(lab)
    yield host
    host.disconnect()


@pytest.fixture(scope="module")
def faulty(host):
    with host.faulty_scheduler():
        yield


@pytest.fixture(scope="module")
def app(lab):
    with application.connected(lab) as app:
        yield app


@pytest.fixture
def agents(host):
    """Hands out agents by name, and erases them after the test."""
    used = []

    def agent(name):
        used.append(host.agent(name))
        return used[-1]

    yield agent
    for each in used:
        each.erase()


@pytest.fixture
def subject(agents):
    return agents("demo/subject")
