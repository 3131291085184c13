"""A host keeps its earlier lifetimes and its previous secrets until its soak has passed."""

from types import SimpleNamespace

import pytest

from fleetspec.contract.lifetimes import Lifetime
from fleetspec.engine import runner
from fleetspec.placement.waves import Wave
from fleetspec.planning.hostplan import HostPlan
from fleetspec.rollout import gate, storage_files, waves
from fleetspec.ssh.errors import HostError


class Target:
    """A host whose soak is over as soon as it is asked for the time."""

    name, switched, passed_at = "alpha", False, None
    host = SimpleNamespace(storage=SimpleNamespace(path="/srv"))
    plan = HostPlan(
        host="alpha", group="all", state="changes", earlier_lifetimes={"a/b": (Lifetime(),)}
    )
    observed = SimpleNamespace(
        applied=None,
        confirmed=True,
        previous_secrets=False,
        storage=SimpleNamespace(earlier_lifetimes=None),
    )

    def __init__(self):
        self.steps = []

    def run(self, step):
        self.steps.append(step)
        return step

    def host_time(self):
        return 1000.0

    def say(self, stage, text):
        pass


@pytest.mark.parametrize(
    ("soak", "trouble", "steps"),
    [
        (0, None, ["gate", "storage remove", "release retire"]),
        (60, None, ["gate", "soak", "storage remove", "release retire"]),
        (0, "gate", ["gate", "release revert"]),
        (60, "gate", ["gate", "release revert"]),
        (60, "soak", ["gate", "soak", "release revert"]),
        (60, "interrupt", ["gate"]),
    ],
)
def test_only_a_passed_soak_ends_the_way_back(monkeypatch, soak, trouble, steps):
    target = Target()

    def check(step):
        target.run(step)
        if trouble == step:
            raise HostError(target.name, "it is unhealthy")

    def deploy(_):
        target.switched = True
        check("gate")
        target.passed_at = 0.0

    monkeypatch.setattr(runner, "deploy", deploy)
    monkeypatch.setattr(gate, "check_after_soak", lambda _: check("soak"))
    for module in (gate, storage_files, waves):
        monkeypatch.setattr(module, "script", lambda name, function, *_: f"{name} {function}")
    wave = Wave(number=1, group="all", hosts=(target.name,), soak=soak, max_failures=1)
    waves.Rollout({target.name: target}, [wave], print, lambda: trouble == "interrupt").run()
    assert target.steps == steps
