import pytest

pytest.register_assert_rewrite("tests.container.harness")

from tests.container import harness  # noqa: E402
from tests.support.lab import Lab  # noqa: E402


@pytest.fixture(scope="session")
def six_hosts(tmp_path_factory):
    with Lab.running(tmp_path_factory.mktemp("six") / "lab", kind="container", hosts=6) as lab:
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
