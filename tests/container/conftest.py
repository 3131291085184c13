"""Under `-n 2 --dist loadgroup`, one worker has the six hosts and the other all the rest."""

import contextlib

import pytest

pytest.register_assert_rewrite("tests.container.harness")

from tests.container import harness  # noqa: E402
from tests.support.lab import Lab  # noqa: E402

# It builds what the six hosts' first apply needs, while their own system is being built.
FIRST = "test_images.py"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path != harness.HERE / FIRST)
    for item in items:
        if item.path.parent == harness.HERE:
            group = "six" if "six_hosts" in item.fixturenames else "rest"
            item.add_marker(pytest.mark.xdist_group(group))


@contextlib.contextmanager
def six_bare_hosts(directory):
    stack = contextlib.ExitStack()
    try:
        with harness.alone_with_the_labs():
            lab = stack.enter_context(Lab.running(directory, kind="container", hosts=6))
        yield lab
    finally:
        with harness.alone_with_the_labs():
            stack.close()


@pytest.fixture(scope="session")
def six_hosts(tmp_path_factory):
    with six_bare_hosts(tmp_path_factory.mktemp("six") / "lab") as lab:
        harness.divide_into_groups(lab)
        with lab.restoring_fleet():
            with lab.edit() as fleet:
                del fleet["rollout"], fleet["groups"]  # One wave is quicker.
                for host in fleet["hosts"].values():
                    del host["group"]
            harness.apply(lab)
        yield lab


@pytest.fixture
def lab(six_hosts):
    """Six provisioned hosts in three groups. They have whatever the last test applied."""
    with six_hosts.restoring_fleet():
        yield six_hosts


@pytest.fixture
def settled(lab):
    """The same, with the canary as the spec says."""
    harness.apply(lab, *harness.ONLY_CANARY)
    return lab
