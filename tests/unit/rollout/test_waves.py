"""Waves, failure limits and soaks, on fake hosts and a fake clock."""

from types import SimpleNamespace

import pytest

from fleetspec.contract.lifetimes import EarlierLifetimes, Lifetime
from fleetspec.placement.waves import Wave
from fleetspec.planning.hostplan import HostPlan
from fleetspec.rollout import deploy_context, health_check, waves
from fleetspec.rollout.target import Progress
from fleetspec.ssh.errors import HostError, UnreachableError


class Hosts:
    """`trouble` maps a host's name to the step at which it fails."""

    def __init__(self):
        self.now, self.steps, self.trouble, self.targets = 1000.0, [], {}, {}
        self.interrupt_at = float("inf")

    def add(self, name, state="changes", applied_at=None):
        earlier = {"a/b": (Lifetime(),)} if state == "changes" else {}
        errors = ("no route",) if state == "unreachable" else ()
        self.targets[name] = Target(
            name=name,
            intent=SimpleNamespace(commit=None),
            host=SimpleNamespace(storage=SimpleNamespace(path="/srv")),
            plan=HostPlan(
                host=name, group="all", state=state, errors=errors, earlier_lifetimes=earlier
            ),
            observed=SimpleNamespace(
                applied=applied_at and SimpleNamespace(at=applied_at),
                confirmed=True,
                previous_secrets=False,
                storage=SimpleNamespace(earlier_lifetimes=EarlierLifetimes()),
            ),
            progress=Progress(should_stop=self.interrupted),
            connector=SimpleNamespace(change=lambda step: self.do(name, step)),
            host_time=self.monotonic,
            say=lambda stage, text: None,
        )

    def roll_out(self, *batches, soak=0, max_failures=0):
        """Each batch is a string with a letter for each host."""
        for name in "".join(batches):
            if name not in self.targets:
                self.add(name)
        plan = [Wave(n, "all", tuple(b), soak, max_failures) for n, b in enumerate(batches, 1)]
        rollout = waves.Rollout(self.targets, plan, print, self.interrupted)
        rollout.run()
        return rollout

    def do(self, name, step):
        self.steps.append((name, step))
        if self.trouble.get(name) == step:
            raise HostError(name, "it is unhealthy")
        return step

    def deploy(self, target):
        target.progress.step("switch", "")
        if self.trouble.get(target.name) == "connect":
            raise UnreachableError(target.name, "the connection broke")
        target.progress.switched = True
        self.do(target.name, "check")
        target.progress.passed_at = self.now

    def steps_of(self, name):
        return [step for host, step in self.steps if host == name]

    def interrupted(self):
        return self.now >= self.interrupt_at

    def monotonic(self):
        return self.now

    def sleep(self, _seconds):
        self.now += 1


class Target(SimpleNamespace):
    __hash__ = object.__hash__


@pytest.fixture
def hosts(monkeypatch):
    made = Hosts()
    monkeypatch.setattr(waves, "time", made)
    monkeypatch.setattr(deploy_context, "deploy", made.deploy)
    monkeypatch.setattr(health_check, "check_after_soak", lambda each: made.do(each.name, "soak"))
    for module in (health_check, waves):
        monkeypatch.setattr(module, "script", lambda name, function, *_: f"{name} {function}")
    return made


@pytest.mark.parametrize(
    ("soak", "trouble", "steps"),
    [
        (0, None, ["check", "storage remove", "release retire"]),
        (60, None, ["check", "soak", "storage remove", "release retire"]),
        (0, "check", ["check", "release revert"]),
        (60, "check", ["check", "release revert"]),
        (60, "soak", ["check", "soak", "release revert"]),
    ],
)
def test_only_a_passed_soak_deletes_what_a_revert_needs(hosts, soak, trouble, steps):
    hosts.trouble["a"] = trouble
    hosts.roll_out("a", soak=soak, max_failures=1)
    assert hosts.steps_of("a") == steps


def test_a_wave_starts_when_the_one_before_has_soaked(hosts):
    rollout = hosts.roll_out("a", "bc", soak=60)
    assert set(rollout.outcomes.values()) == {"changed"}
    assert [hosts.targets[name].progress.passed_at for name in "abc"] == [1000, 1060, 1060]


@pytest.mark.parametrize("step", ["check", "soak"])
def test_a_failed_canary_leaves_the_later_waves_untouched(hosts, step):
    hosts.trouble["a"] = step
    rollout = hosts.roll_out("a", "b", soak=60)
    assert rollout.outcomes == {"a": "failed", "b": "not attempted"}
    assert rollout.stopped_because == "1 failed in group all, and its max_failures is 0"
    assert hosts.steps_of("b") == []


def test_failures_of_every_kind_add_up_over_a_groups_waves(hosts):
    hosts.add("a", "unreachable")
    hosts.trouble |= {"c": "connect", "d": "check"}
    outcomes = hosts.roll_out("a", "b", "c", "d", "e", max_failures=2).outcomes
    assert [*outcomes.values()] == [
        "unreachable",
        "changed",
        "unreachable",
        "failed",
        "not attempted",
    ]


def test_a_wave_over_its_limit_neither_soaks_nor_cleans_up(hosts):
    hosts.trouble["a"] = "check"
    hosts.roll_out("ab", soak=60)
    assert (hosts.steps_of("b"), hosts.now) == (["check"], 1000)


def test_an_interrupt_ends_the_soak_and_keeps_what_a_revert_needs(hosts):
    hosts.interrupt_at = 1010
    rollout = hosts.roll_out("a", "b", soak=60)
    assert (rollout.stopped_because, hosts.now) == ("interrupted", 1010)
    assert hosts.steps == [("a", "check")]


def test_an_interrupt_before_the_switch_leaves_the_host_alone(hosts):
    hosts.interrupt_at = 0
    assert hosts.roll_out("a").outcomes == {"a": "not attempted"}
    assert hosts.steps == []


@pytest.mark.parametrize(
    ("applied_at", "starts", "steps"), [(980, 1040, ["soak"]), (900, 1000, [])]
)
def test_a_rerun_waits_for_what_is_left_of_a_soak(hosts, applied_at, starts, steps):
    hosts.add("a", "unchanged", applied_at)
    hosts.roll_out("a", "b", soak=60)
    assert (hosts.targets["b"].progress.passed_at, hosts.steps_of("a")) == (starts, steps)
