"""A plan gives the lab's Firecracker archive to lab hosts only."""

from dataclasses import replace

import pytest

from fleetspec.images import fallback
from fleetspec.planning import observed
from fleetspec.spec.fleet import Firecracker
from tests.support.plans import FIT, intent_in, plan_for


@pytest.mark.parametrize(("said", "errors"), [([], (fallback.REFUSAL,)), (["lab yes"], ())])
def test_a_host_that_no_lab_made_is_refused(tmp_path, said, errors):
    intent = intent_in(tmp_path)
    release = Firecracker(fallback.VERSION, tmp_path / "any.tgz", fallback.USUAL_SHA256)
    intent = replace(intent, fleet=replace(intent.fleet, firecracker=release))
    machine = replace(FIT, lab=observed.parse([*said, "end yes"]).machine.lab)
    assert plan_for(intent, machine=machine).errors == errors
