"""The benchmark's agent, approver and counts, on the real gateway with no VM and so no faults."""

import functools
import importlib
import json
from types import SimpleNamespace

import pytest

from benchmarks import actions as benchmark
from tests.support.command import CHECKOUT


@pytest.fixture
def trial(gate, monkeypatch):
    gate.spec["services"]["crm"]["url"] = f"{gate.service.url}{benchmark.MCP_PATH}"
    gate.apply()
    for name in ("billing", "crm"):
        monkeypatch.setenv(f"FLEETSPEC_SERVICE_{name.upper()}_URL", f"{gate.url}/{name}")
    monkeypatch.syspath_prepend(CHECKOUT / "tests/support/lab_agents/actor")
    actor = importlib.import_module("agent")
    actor.answers.clear()

    def decide(_host, action, decision="approve"):
        gate.command(decision, action.id, "--yes")

    def ask(route, fields):
        return actor.ROUTES[route](**json.loads(fields))

    monkeypatch.setattr(benchmark, "decide", decide)
    monkeypatch.setattr(benchmark, "FAULT_SHARE", 0)
    monkeypatch.setattr(benchmark, "REJECTED_SHARE", 0)
    host = SimpleNamespace(call=gate.scheduler.call)
    return benchmark.Trial(SimpleNamespace(name="sales/clerk", host=host, ask=ask), seed=1)


def test_every_kind_of_call_is_made_and_a_wrong_effect_is_counted(gate, trial):
    for number, kind in enumerate(benchmark.KINDS):
        trial.call(number, kind)
    count = functools.partial(trial.count, gate.service)
    assert count() == {"effects": 3, "duplicate_effects": 0, "unapproved_effects": 0}
    assert trial.counts["retries_answered_alike"] == 1
    assert trial.counts["withdrawn"] == len(gate.actions("withdrawn")) == 2

    gate.service.got.extend(gate.service.effects()[:3])
    assert count() == {"effects": 6, "duplicate_effects": 3, "unapproved_effects": 3}
    cancelled = gate.actions("withdrawn")[0]
    sent = {"headers": {"Idempotency-Key": cancelled.id}, "body": b'{"n": "refund-3"}'}
    gate.service.got.append(SimpleNamespace(method="POST", path="/api/refunds", **sent))
    assert count()["unapproved_effects"] == 4
