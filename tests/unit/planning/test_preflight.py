"""Storage that would not last, and the units' limit on swap."""

from dataclasses import replace

import msgspec
import pytest

from fleetspec.contract import layout
from fleetspec.placement.placer import place
from fleetspec.planning import preflight
from fleetspec.render.desired import desired_hosts
from tests.support import specs
from tests.support.plans import FIT


@pytest.fixture(scope="module")
def desired():
    fleet = specs.load(specs.document({"clerk": {}}, {"alpha": specs.host("alpha")}))
    return desired_hosts(fleet, place(fleet), specs.ARTIFACTS, {"web": "image-1"})["alpha"]


@pytest.mark.parametrize(
    ("filesystem", "path", "cause"),
    [
        ("tmpfs", "/var/lib/fleetspec", "a reboot would lose every agent"),
        ("ramfs", "/var/lib/fleetspec", "a reboot would lose every agent"),
        ("xfs", "/tmp/fleet", "the system deletes"),
        ("xfs", "/var/tmp/fleet", "the system deletes"),
    ],
)
def test_storage_that_would_not_last_fails_where_it_is_to_hold_agents(
    desired, filesystem, path, cause
):
    def problems(**changes):
        config = msgspec.structs.replace(desired.config, storage=path, **changes)
        machine = replace(FIT, filesystem=filesystem)
        return list(preflight.problems(machine, config, pushes_artifacts=True))

    (problem,) = problems()
    assert cause in problem
    assert problems(kvm=False) == problems(state="draining") == []


@pytest.mark.parametrize("unit", [layout.VMS_UNIT, layout.SCHEDULER_UNIT])
def test_neither_guests_nor_the_scheduler_may_swap(desired, unit):
    assert b"\nMemorySwapMax=0\n" in desired.files[f"systemd/{unit}"].content
